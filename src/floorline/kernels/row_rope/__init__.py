"""A norm across all of a token's heads and a rotary embedding, in one pass, for video transformers."""
