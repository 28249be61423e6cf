"""Conversion of arguments to validated backend arrays, and inference of the task from them."""
