"""Mergeable sufficient statistics of the rows (counts, sums and rankings), and their influences."""
