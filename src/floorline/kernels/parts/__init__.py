"""Device code that several families share."""
