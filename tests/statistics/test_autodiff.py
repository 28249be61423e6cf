"""Reverse-mode gradients, checked against central differences."""

from typing import NamedTuple

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.metrics import registry
from gpumetrics.statistics import autodiff
from gpumetrics.statistics.autodiff import compute_gradients
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic

rng = np.random.default_rng(0)
MATRIX, VECTOR = rng.uniform(0.1, 0.9, (3, 4)), rng.uniform(0.1, 0.9, 4)

FORMULAS = {
    "where": lambda a, b: np.where(a > b, a, b**2),
    "clip": lambda a, b: np.clip(a, b, 0.7),
    "clip_keywords": lambda a, b: np.clip(a, min=0.3) * np.clip(b, None, a_max=0.5),
    "clip_method": lambda a, b: a.clip(max=b),
    "sum": lambda a, b: np.sum(a * b),
    "sum_axis": lambda a, b: np.sum(a, axis=0) * b,
    "sum_keepdims": lambda a, b: a / (a + b).sum(-1, keepdims=True),
    "sum_axes": lambda a, b: a.sum((0, 1)) * b,
    "mean": lambda a, b: np.mean(a) * b.mean(),
    "mean_axis": lambda a, b: np.mean(a * b, axis=1),
    "max": lambda a, b: np.max(a, axis=0) * b.max(),
    "min": lambda a, b: np.min(a, axis=1, keepdims=True) * b.min(),
    "cumsum": lambda a, b: np.cumsum(a * b, axis=-1) + a.cumsum()[:4],
    "stack": lambda a, b: np.stack([a[0], b, np.ones(4)], axis=-1),
    "concatenate": lambda a, b: np.concatenate([a, b[None], np.ones((2, 4))]),
    "reshape": lambda a, b: np.reshape(a, (6, 2)) * b.reshape(2, 2)[0],
    "transpose": lambda a, b: np.transpose(a) * b[:, None],
    "scalar_index": lambda a, b: a[1, 2] * b,
    "repeated_index": lambda a, b: a[[0, 0, 2]] * b,
    "mask_index": lambda a, b: a[MATRIX > 0.5] * b[0],
}


def assert_gradients_match_differences(formula, arrays):
    seed = rng.normal(size=np.shape(formula(*arrays)))
    for array_index, actual in enumerate(compute_gradients(formula, arrays, seed)):
        expected = np.empty(arrays[array_index].shape)
        for index in np.ndindex(expected.shape):
            values = []
            for step in (1e-6, -1e-6):
                shifted = [array.copy() for array in arrays]
                shifted[array_index][index] += step
                values.append(np.sum(formula(*shifted) * seed))
            expected[index] = (values[0] - values[1]) / 2e-6
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize("ufunc", autodiff._DERIVATIVES, ids=lambda ufunc: ufunc.__name__)
def test_ufunc_gradient_matches_finite_differences(ufunc):
    assert_gradients_match_differences(ufunc, [MATRIX, VECTOR][: ufunc.nin])


@pytest.mark.parametrize("name", FORMULAS)
def test_array_function_gradient_matches_finite_differences(name):
    assert_gradients_match_differences(FORMULAS[name], [MATRIX, VECTOR])


@pytest.mark.parametrize("formula", [lambda a: np.maximum(a[0], a[1]), np.max, np.min])
def test_tied_extrema_divide_the_gradient(formula):
    assert compute_gradients(formula, [np.ones(2)])[0].tolist() == [0.5, 0.5]


def test_gradient_is_zero_for_unused_fields_and_undefined_values():
    class Sums(NamedTuple):
        used: np.ndarray
        unused: np.ndarray

    (gradient,) = compute_gradients(
        lambda sums: np.sqrt(sums.used), [Sums(np.array([-1, 0, 4]), VECTOR)]
    )
    assert gradient.used.tolist() == [0, 0, 0.25]
    assert gradient.unused == 0


@pytest.mark.parametrize(
    ("formula", "operation"),
    [
        (np.floor, "numpy.floor"),
        (np.modf, "numpy.modf"),
        (np.median, "numpy.median"),
        (np.linalg.norm, "numpy.linalg.norm"),
        (np.add.reduce, "numpy.add.reduce"),
        (lambda a: np.add(a, 1, out=a), r"numpy.add with the arguments \['out'\]"),
        (lambda a: np.clip(a, 0, 1, dtype=float), "numpy.clip with the arguments"),
        (lambda a: a.astype(np.int32), r"astype\(int32\)"),
        (np.asarray, "a conversion to numpy.ndarray"),
    ],
)
def test_unsupported_operation_is_named_in_the_error(formula, operation):
    with pytest.raises(TypeError, match=f"Cannot differentiate {operation}.*sqrt"):
        compute_gradients(formula, [VECTOR])


def test_registered_metric_with_sqrt_has_a_standard_error(monkeypatch):
    def compute_fowlkes_mallows(tp, fp, fn, tn):
        return tp / np.sqrt((tp + fp) * (tp + fn))

    monkeypatch.setitem(
        registry.METRIC_REGISTRY, "fowlkes_mallows", None
    )  # Removes it after the test.
    register = registry.register_per_class_metric(
        "fowlkes_mallows", "FM", ConfusionCountsStatistic()
    )
    register(lambda counts: compute_fowlkes_mallows(counts.tp, counts.fp, counts.fn, counts.tn))
    by_differences = gm.Metric.from_counts("reference", compute_fowlkes_mallows)
    scores = rng.random(500)
    table = gm.compare(
        rng.random(500) < scores, scores, ["fowlkes_mallows", by_differences]
    ).metrics
    assert table["standard_error"][0] == pytest.approx(table["standard_error"][1], rel=1e-6)
