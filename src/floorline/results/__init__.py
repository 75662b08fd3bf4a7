"""The records of a run: their format, their store and their summaries. Nothing here imports torch."""
