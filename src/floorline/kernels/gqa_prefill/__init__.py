"""Causal attention of packed new tokens over a KV cache: chunked prefill, and prefill after a cached prefix."""
