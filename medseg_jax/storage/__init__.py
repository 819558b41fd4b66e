"""Files, hashes and the cache."""
