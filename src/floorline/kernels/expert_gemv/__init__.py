"""Products of a few tokens with their 16-bit experts, stored [experts, K, N] as transformers holds gpt-oss's."""
