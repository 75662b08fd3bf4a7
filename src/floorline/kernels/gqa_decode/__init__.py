"""Decode attention with grouped heads, over 16-bit and INT8 caches."""
