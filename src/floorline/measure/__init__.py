"""Timing, statistics and comparing outputs. `stats` loads without torch."""
