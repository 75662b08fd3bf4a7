"""A decode step's projections, fused with the RMSNorm before them or the SwiGLU after them."""
