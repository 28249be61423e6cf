"""Evaluators merge only if their custom metrics of one name have the same function."""

import copy
import functools
import pickle

import numpy as np
import pytest

import gpumetrics as gm


def compute_cost(*arrays, scale=1):
    return scale * arrays[0]


class ScaledCost:
    def __init__(self, scale):
        self.scales = np.array([scale])

    def __call__(self, *arrays):
        return self.scales[0] * arrays[0]


FUNCTION_FACTORIES = {
    "closure": lambda scale: lambda *arrays: scale * arrays[0],
    "default": lambda scale: lambda *arrays, scale=scale: scale * arrays[0],
    "partial": lambda scale: functools.partial(compute_cost, scale=scale),
    "instance": ScaledCost,
    "method": lambda scale: ScaledCost(scale).__call__,
}
parametrize_constructors = pytest.mark.parametrize(
    "create_metric", [gm.Metric.from_counts, gm.Metric.from_rows], ids=["counts", "rows"]
)


def create_evaluator(metric):
    evaluator = gm.Evaluator(metric, backend="cpu")
    evaluator.update([0, 1, 1], [0.2, 0.9, 0.4])
    return evaluator


@parametrize_constructors
def test_merge_rejects_same_name_with_different_code(create_metric):
    first = create_evaluator(create_metric("cost", lambda *arrays: arrays[0]))
    second = create_evaluator(create_metric("cost", lambda *arrays: arrays[1]))
    with pytest.raises(ValueError, match=r"differ in the function .* 'cost'"):
        first.merge(second)
    assert first.compute().rows == 3


@parametrize_constructors
@pytest.mark.parametrize("create_function", FUNCTION_FACTORIES.values(), ids=FUNCTION_FACTORIES)
def test_merge_compares_values_bound_to_function(create_metric, create_function):
    first, equal, different = (
        create_evaluator(create_metric("cost", create_function(scale))) for scale in (2, 2, 3)
    )
    assert first.merge(equal).merge(copy.deepcopy(equal)).compute().rows == 9
    with pytest.raises(ValueError, match="differ in the function"):
        first.merge(different)


def test_merge_rejects_same_function_with_different_threshold():
    first, second = (
        create_evaluator(gm.Metric.from_counts("cost", compute_cost, threshold=threshold))
        for threshold in (0.3, 0.6)
    )
    with pytest.raises(ValueError, match="the threshold of the custom metric"):
        first.merge(second)


@parametrize_constructors
@pytest.mark.parametrize("function", [compute_cost, ScaledCost(2)], ids=["function", "instance"])
def test_pickled_copy_merges(create_metric, function):
    evaluator = create_evaluator(create_metric("cost", function))
    assert evaluator.merge(pickle.loads(pickle.dumps(evaluator))).compute().rows == 6


@parametrize_constructors
def test_copy_with_lambda_pickled_by_value_merges(create_metric):
    cloudpickle = pytest.importorskip("cloudpickle")
    scales = np.array([2.0, np.nan])
    metric = create_metric("cost", lambda *arrays: compute_cost(np.abs(arrays[0]), scale=scales[0]))
    evaluator = create_evaluator(metric)
    assert evaluator.merge(pickle.loads(cloudpickle.dumps(evaluator))).compute().rows == 6
