"""Packed number formats and the caches made of them, in plain torch."""
