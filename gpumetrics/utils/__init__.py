"""Helpers that know nothing of metrics."""
