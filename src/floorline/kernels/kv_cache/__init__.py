"""The INT8 cache that `gqa_decode` reads, and the kernel that appends to it."""
