"""Random input for property tests. Hypothesis draws the kind and a seed, NumPy the data."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
SCORE_DTYPES = ["bool", *INTEGERS, *FLOATS]
LABEL_DTYPES = SCORE_DTYPES
FLOAT_SHAPES = ["probabilities", "logits", "negative", "ties", "constant", "tiny", "any", "close"]
WEIGHT_KINDS = ["uniform", "zeros", "counts", "float32", "skewed"]
LAYOUTS = ["contiguous", "strided", "reversed", "offset"]
# Sizes around a thread's items, a warp, a warp's items, a tile and one stride of the emulated grid.
EDGE_SIZES = [size + step for size in (2, 8, 32, 256, 512, 2048, 4096) for step in (-1, 0, 1)]

sizes = st.sampled_from(EDGE_SIZES) | st.integers(1, 6000)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def make_scores(rng, size, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(size) < 0.5
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if shape == "any" else (max(limits.min, -4), 5)
        return rng.integers(low, high, size, dtype, endpoint=True)
    limits = np.finfo(dtype)
    if shape == "any":
        scores = rng.integers(0, 256, np.prod(size) * dtype.itemsize, np.uint8).view(dtype)
        edges = np.array([limits.max, limits.min, limits.smallest_subnormal, -0.0], dtype)
        usable = np.isfinite(scores) & (rng.random(len(scores)) < 0.9)
        return np.where(usable, scores, rng.choice(edges, len(scores))).reshape(size)
    signs = rng.choice([-1.0, 1.0], size)
    return {
        "probabilities": lambda: rng.random(size),
        "logits": lambda: rng.normal(0, 4, size),
        "negative": lambda: -rng.exponential(size=size).round(2),
        "ties": lambda: rng.integers(0, 4, size) / 4 * signs,
        "constant": lambda: np.full(size, rng.choice([0.0, 0.25, -3.0])),
        "tiny": lambda: rng.integers(0, 50, size) * float(limits.smallest_subnormal) * signs,
        # Neighbours that differ only in their last bits, across a wide range.
        "close": lambda: (
            (1 + rng.integers(0, 9, size) * float(limits.eps))
            * rng.choice([1e-4, 1.0, -900.0], size)
        ),
    }[shape]().astype(dtype)


def make_weights(rng, size, kind):
    if kind is None:
        return None
    weights = {
        "uniform": lambda: rng.random(size),
        "zeros": lambda: rng.random(size) * (rng.random(size) < 0.5),
        "counts": lambda: rng.integers(0, 4, size),
        "float32": lambda: rng.random(size, np.float32),
        "skewed": lambda: rng.lognormal(0, 2, size),
    }[kind]()
    weights[rng.integers(size)] = 1
    return weights


def apply_layout(array, layout, xp=np):
    """Return an `xp` array with the values of `array` in the memory layout `layout`."""
    if array is None:
        return None
    if layout == "strided":
        return xp.asarray(np.repeat(array, 3, axis=0))[::3]
    if layout == "reversed":
        return xp.asarray(array[::-1].copy())[::-1]
    if layout == "offset":
        return xp.asarray(np.concatenate([array[:1], array]))[1:]
    return xp.asarray(array)


class Sample(NamedTuple):
    y_true: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray | None
    layout: str

    def call(self, function, xp=np, **options):
        y_true, predictions, weights = (apply_layout(array, self.layout, xp) for array in self[:3])
        return function(y_true, predictions, sample_weight=weights, **options)

    def call_reference(self, function, **options):
        """Call `function` with float64 weights, as scikit-learn sums float32 ones in float32."""
        weights = self.weights
        if weights is not None and weights.dtype.kind == "f":
            weights = weights.astype(float)
        return function(self.y_true, self.predictions, sample_weight=weights, **options)


weight_kinds = st.none() | st.sampled_from(WEIGHT_KINDS)


@st.composite
def binary_samples(draw, dtype=None):
    rng, size = draw(generators), draw(sizes)
    y_true = rng.random(size) < draw(st.sampled_from([0.3, 0.5, 0.001, 0.999]))
    y_true[rng.integers(size)] ^= True
    dtype = dtype or draw(st.sampled_from(SCORE_DTYPES))
    return Sample(
        y_true.astype(draw(st.sampled_from(LABEL_DTYPES))),
        make_scores(rng, size, dtype, draw(st.sampled_from(FLOAT_SHAPES))),
        make_weights(rng, size, draw(weight_kinds)),
        draw(st.sampled_from(LAYOUTS)),
    )


@st.composite
def label_samples(draw, class_counts=(2, 3, 10, 101, 300)):
    rng, size = draw(generators), draw(sizes)
    dtypes = [np.dtype(draw(st.sampled_from(LABEL_DTYPES))) for _ in range(2)]
    if draw(st.booleans()) or "uint64" in dtypes:  # scikit-learn mixes uint64 and int64 as floats.
        dtypes[1] = dtypes[0]
    limits = [
        (0, 1) if d.kind == "b" else (-2000, 2000) if d.kind == "f" else _get_label_limits(d)
        for d in dtypes
    ]
    low, high = max(low for low, _ in limits), min(high for _, high in limits)
    class_count = draw(st.sampled_from(class_counts))
    if draw(st.booleans()):
        classes = np.arange(min(class_count, high + 1))
    else:
        classes = rng.integers(low, high, class_count, endpoint=True)
    class_frequencies = rng.dirichlet(np.full(len(classes), draw(st.sampled_from([0.01, 1.0]))))
    y_true = rng.choice(classes, size, p=class_frequencies)
    y_pred = np.where(rng.random(size) < 0.7, y_true, rng.choice(classes, size))
    weights = make_weights(rng, size, draw(weight_kinds))
    layout = draw(st.sampled_from(LAYOUTS))
    return Sample(y_true.astype(dtypes[0]), y_pred.astype(dtypes[1]), weights, layout)


def softmax(logits):
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@st.composite
def multiclass_samples(draw, class_counts=(3, 4, 7)):
    """Draw a sample in which every class occurs and the predictions are probabilities."""
    rng, class_count = draw(generators), draw(st.sampled_from(class_counts))
    size = class_count + draw(st.integers(0, 300))
    classes = draw(st.sampled_from([np.arange(class_count), np.arange(class_count) * 10**6 - 5]))
    logits = rng.normal(0, 2, (size, class_count)).round(draw(st.sampled_from([0, 9])))
    scores = np.asarray(softmax(logits), order=draw(st.sampled_from("CF")))
    y_true = rng.permutation(np.append(classes, rng.choice(classes, size - class_count)))
    weights = make_weights(rng, size, draw(weight_kinds))
    return Sample(y_true, scores, weights, draw(st.sampled_from(LAYOUTS)))


@st.composite
def multilabel_samples(draw, scored=False):
    rng = draw(generators)
    shape = draw(st.integers(1, 60)), draw(st.integers(2, 6))
    y_true, y_pred = rng.random((2, *shape)) < draw(st.sampled_from([0.05, 0.5]))
    dtype = draw(st.sampled_from(["bool", "int8", "int64", "float32"]))
    predictions = (
        rng.random(shape).round(draw(st.sampled_from([1, 9]))) if scored else y_pred.astype(dtype)
    )
    weights = make_weights(rng, shape[0], draw(weight_kinds))
    return Sample(y_true.astype(dtype), predictions, weights, draw(st.sampled_from(LAYOUTS)))


@st.composite
def probability_samples(draw):
    """Draw a binary sample of probabilities, some of which are exactly 0 and 1."""
    sample, rng = draw(binary_samples()), draw(generators)
    scores = rng.uniform(-0.05, 1.05, len(sample.y_true)).clip(0, 1)
    return sample._replace(predictions=scores.round(draw(st.sampled_from([1, 12]))))


@st.composite
def score_matrices(draw):
    """Draw a matrix of rounded normal scores, and optional weights for its rows."""
    rng, shape = draw(generators), (draw(st.integers(6, 60)), draw(st.integers(3, 6)))
    weights = rng.random(shape[0]) if draw(st.booleans()) else None
    return rng.normal(size=shape).round(draw(st.integers(0, 3))), weights


def choose_labels(rng, sample):
    """Return a shuffled subset of the classes or columns. It may include an absent class."""
    if sample.y_true.ndim == 2:
        classes = np.arange(sample.y_true.shape[1])
    else:
        classes = np.union1d(sample.y_true.astype(int), [7])
    return rng.permutation(classes)[: rng.integers(1, len(classes) + 1)].tolist()


def make_imbalanced_sample(rng, size):
    """Return labels that are 20% positive, and probabilities that are concentrated near 0."""
    y_true = rng.random(size) < 0.2
    return y_true, rng.beta(1 + 2 * y_true, 9)


def _get_label_limits(dtype):
    return max(np.iinfo(dtype).min, -(2**62)), min(np.iinfo(dtype).max, 2**62)
