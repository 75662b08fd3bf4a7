"""Per-channel INT8 quantisation of keys and values, after Taneja and Shingvi (arXiv 2601.04719)."""
