"""The FlashInfer Trace format: models, reading and writing. Nothing here imports torch or runs a file's code."""
