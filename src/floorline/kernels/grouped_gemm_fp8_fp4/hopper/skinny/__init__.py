"""The Gluon GEMM for a few rows an expert."""
