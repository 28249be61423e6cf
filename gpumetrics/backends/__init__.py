"""The primitives that process rows, with one implementation in NumPy and one in CUDA."""
