"""Detects which columns of a table are models."""
