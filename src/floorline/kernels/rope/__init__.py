"""Rotary position embedding, with the norm of queries and keys before it and the cache write after it."""
