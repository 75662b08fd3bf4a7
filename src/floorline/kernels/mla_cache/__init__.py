"""Writing new tokens into the paged caches of DeepSeek-V4 and V4.1."""
