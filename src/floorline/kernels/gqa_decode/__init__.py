"""Decode attention with grouped heads, over 16-bit, INT8 and FP8 caches."""
