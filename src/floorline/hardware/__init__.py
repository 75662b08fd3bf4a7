"""Device facts and the floor model. Nothing here imports torch."""
