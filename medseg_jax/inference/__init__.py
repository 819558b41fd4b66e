"""The segmenter, and writing its results."""
