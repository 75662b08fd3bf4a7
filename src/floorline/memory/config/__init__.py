"""Memory facts from a Hugging Face config.json."""
