"""Functions that compute one metric, most with scikit-learn's names and arguments."""
