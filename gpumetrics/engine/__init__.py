"""Evaluation of models on in-memory arrays, on a stream of batches or on Dask collections."""
