"""Decode attention over the blocks of four tokens that an indexer chose."""
