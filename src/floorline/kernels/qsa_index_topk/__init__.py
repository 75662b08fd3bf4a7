"""Choosing the 512 blocks that sparse attention will read."""
