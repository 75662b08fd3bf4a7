"""One decode step of Gated DeltaNet."""
