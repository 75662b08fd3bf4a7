"""A whole layer of FP4 experts."""
