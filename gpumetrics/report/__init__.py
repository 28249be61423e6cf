"""Rendering of result tables as text, plots and HTML."""
