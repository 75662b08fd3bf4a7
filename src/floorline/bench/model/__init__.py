"""`floorline bench --model`: a whole model with random weights, beside its library's own code and the floor."""
