"""Attention in which each token of a 3D grid sees the box of tokens around it."""
