"""A gate on activations: SwiGLU's product, an attention output gate, and the gated RMSNorm of Gated DeltaNet."""
