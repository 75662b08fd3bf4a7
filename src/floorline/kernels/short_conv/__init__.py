"""The short causal convolution, with its SiLU, that Gated DeltaNet applies to its queries, keys and values."""
