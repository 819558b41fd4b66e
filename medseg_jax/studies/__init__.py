"""Experiments over rows, data sets and seeds, from a YAML file to a table. docs/studies.md has more."""
