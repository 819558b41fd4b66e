"""Decoding one file: an image, a mask or a table."""
