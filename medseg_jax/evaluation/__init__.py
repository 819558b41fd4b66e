"""Scoring a model, or any tool's masks."""
