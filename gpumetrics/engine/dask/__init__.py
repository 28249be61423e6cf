"""Evaluation of Dask collections by map-reduce over their partitions."""
