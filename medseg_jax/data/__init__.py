"""From users' folders to batches: layouts give cases, the store holds them prepared, the loader reads it."""
