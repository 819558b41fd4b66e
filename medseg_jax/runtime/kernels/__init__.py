"""Which form of each operation a job takes, found by trying them on its device."""
