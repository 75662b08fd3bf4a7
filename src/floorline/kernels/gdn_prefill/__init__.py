"""Gated DeltaNet over packed sequences, a chunk of tokens at a time."""
