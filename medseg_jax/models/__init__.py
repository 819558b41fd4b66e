"""What the application needs of a model, and each built-in one."""
