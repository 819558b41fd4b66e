"""Overlaps, distances and intervals, from masks alone."""
