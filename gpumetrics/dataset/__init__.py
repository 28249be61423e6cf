"""Loads labels, models and role columns from tables."""
