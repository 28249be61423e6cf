"""The state of an `Evaluator`."""
