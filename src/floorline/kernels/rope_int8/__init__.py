"""A decode step's `rope` and its append to an `Int8KVCache`, together."""
