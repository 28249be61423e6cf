"""Seeded input for the benchmarks, in the memory of NumPy or of CuPy."""

import functools

import numpy as np


@functools.lru_cache(maxsize=1)
def generate_binary(rows, dtype="float32", scale="probabilities", xp=np):
    """Bool labels with 30% positive, the scores of a fair model, and uniform weights."""
    rng = xp.random.default_rng(0)
    y_true = rng.random(rows) < 0.3
    logits = rng.standard_normal(rows) + y_true - 0.5
    y_score = logits if scale == "logits" else 1 / (1 + xp.exp(-logits))
    return y_true, y_score.astype(dtype), rng.random(rows)


@functools.lru_cache(maxsize=1)
def generate_predictions(rows, classes, dtype="int64", crowded=False, xp=np):
    """True and predicted labels, 80% of them right. If crowded, 99% of rows are in one cell."""
    rng = xp.random.default_rng(0)
    y_true, guesses = rng.integers(0, classes, rows), rng.integers(0, classes, rows)
    y_pred = xp.where(rng.random(rows) < 0.8, y_true, guesses)
    kept = rng.random(rows) < 0.01 if crowded else 1
    return (y_true * kept).astype(dtype), (y_pred * kept).astype(dtype)


def format_size(rows):
    return f"{rows // 10**6}M" if rows >= 10**6 else f"{rows:,}"


@functools.lru_cache(maxsize=1)
def generate_multiclass(rows, classes, xp=np):
    """Integer labels, and row-major float32 probabilities."""
    rng = xp.random.default_rng(0)
    y_true = rng.integers(0, classes, rows)
    powers = xp.exp(
        rng.standard_normal((rows, classes)) + 2 * (y_true[:, None] == xp.arange(classes))
    )
    return y_true, (powers / powers.sum(axis=1, keepdims=True)).astype("float32")


@functools.lru_cache(maxsize=1)
def generate_models(rows, count, xp=np):
    """Bool labels, and a row-major float32 matrix of related models' probabilities."""
    rng = xp.random.default_rng(0)
    y_true = rng.random(rows) < 0.3
    logits = rng.standard_normal((rows, count), dtype="float32")
    logits += (rng.standard_normal(rows) + 1.5 * y_true - 1).astype("float32")[:, None]
    return y_true, 1 / (1 + xp.exp(-logits))
