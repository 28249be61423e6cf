"""The CUDA backend. This package, and so CuPy, is imported only when the backend is selected."""
