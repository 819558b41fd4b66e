"""Converting and exporting whole models."""
