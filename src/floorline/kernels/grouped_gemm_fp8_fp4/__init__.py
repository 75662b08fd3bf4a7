"""The experts of a mixture: FP8 activations times FP4 weights, in groups of rows."""
