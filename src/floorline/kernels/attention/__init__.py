"""Dense, causal and block-causal attention."""
