"""The keys of a recipe, and when each may change."""
