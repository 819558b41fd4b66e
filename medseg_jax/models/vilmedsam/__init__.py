"""Simple-ViLMedSAM in the application."""
