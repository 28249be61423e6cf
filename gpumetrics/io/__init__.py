"""Reads files as tables of columns."""
