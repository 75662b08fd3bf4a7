"""Activations as e4m3 with a power-of-two scale for each group, as the grouped GEMM takes them."""
