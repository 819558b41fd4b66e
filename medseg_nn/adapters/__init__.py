"""Adapters on other people's models, whose code stays as it is."""
