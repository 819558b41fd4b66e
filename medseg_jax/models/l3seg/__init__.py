"""L³Seg in the application."""
