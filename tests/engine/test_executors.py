"""Every metric has the same value on arrays, on batches and on Dask collections."""

import functools
import itertools

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.engine.streaming import buffers
from gpumetrics.metrics.name_parser import parse_metric
from gpumetrics.metrics.registry import METRIC_REGISTRY, OPTION_SPECS, MetricDefinition
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic, TopKHitsStatistic
from gpumetrics.statistics.retrieval import QueryMeanStatistic
from tests.agreement import assert_same
from tests.samples import softmax

ROWS = 150
rng = np.random.default_rng(0)
_CLASSES = rng.integers(0, 4, ROWS)
_LOGITS = rng.normal(np.eye(4)[_CLASSES]).round(1)
INPUTS = {
    "binary": (_CLASSES == 0, softmax(_LOGITS)[:, 0].round(2)),
    "two logits": (_CLASSES == 1, _LOGITS[:, :2]),
    "multiclass": (_CLASSES, softmax(_LOGITS)),
    "labels": (_CLASSES, _LOGITS.argmax(axis=1)),
    "multilabel": (_LOGITS + rng.normal(size=_LOGITS.shape) > 0.5, softmax(_LOGITS)),
}
GROUPS = np.array(["north", "south", "west"])[np.sort(rng.integers(0, 3, ROWS))]


def every_name():
    """Yield every metric name with each average and option, except those that need queries."""
    for name in [*METRIC_REGISTRY, "f2", "top_1_accuracy", "top_2_accuracy"]:
        metric = METRIC_REGISTRY.get(name) or parse_metric(name)
        if isinstance(metric.statistics[0], QueryMeanStatistic):
            continue
        options = [f"@{variant.example}" for variant in OPTION_SPECS if variant.applies_to(metric)]
        averages = ["", "_micro", "_macro", "_weighted"][: 1 + 3 * metric.per_class]
        for average, suffix in itertools.product(
            averages, [""] * (not metric.needs_options) + options
        ):
            if not (average == "_micro" and name.startswith("calibration")):
                yield name + average + suffix


def compute_on_cpu(kind, name, weights):
    """Return the values of one metric, or None if it does not apply.

    It is computed alone, so that it cannot rely on another metric's statistics.
    """
    y_true, y_score = INPUTS[kind]
    options = {"sample_weight": weights, "by": GROUPS, "confidence": None, "curves": False}
    options["weight_type"] = "sampling"
    try:
        return gm.compare(y_true, {"m": y_score}, name, backend="cpu", **options).metrics["value"]
    except ValueError as error:
        if "does not apply" not in str(error) and "is ambiguous" not in str(error):
            raise
        return None


def evaluate_in_batches(y_true, y_score, names, weights, flushes):
    with pytest.MonkeyPatch.context() as patch:
        if flushes:
            patch.setattr(buffers, "MIN_CAPACITY", 1)
            patch.setattr(buffers.BatchBuffer, "adjust_capacity", lambda self, *_, **__: self)
        evaluator = gm.Evaluator(names, curves=False, weight_type="sampling")
        for rows in np.split(np.arange(ROWS), [60, 61]):
            evaluator.update(
                y_true[rows], y_score[rows], None if weights is None else weights[rows]
            )
        return evaluator.compute()


WEIGHTS = {"unweighted": None, "weighted": rng.random(ROWS)}


@functools.cache
def compute_expected_values(kind, weighting):
    values_by_name = {name: compute_on_cpu(kind, name, WEIGHTS[weighting]) for name in every_name()}
    return {name: values for name, values in values_by_name.items() if values is not None}


@pytest.mark.parametrize("weighting", WEIGHTS)
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("executor", ["arrays", "buffered batches", "reduced batches", "Dask"])
def test_every_metric_matches_across_executors(backend, executor, kind, weighting):
    (y_true, y_score), weights = INPUTS[kind], WEIGHTS[weighting]
    expected = dict(compute_expected_values(kind, weighting))
    assert len(expected) > 30
    if "batches" in executor:
        expected.pop("group_roc_auc", None)  # An Evaluator takes no groups.
        result = evaluate_in_batches(
            y_true, y_score, list(expected), weights, "reduced" in executor
        )
        assert_same(dict(result), {name: values[0] for name, values in expected.items()})
        return
    if executor == "Dask":
        y_score = pytest.importorskip("dask.array").from_array(y_score, {0: 70})
    options = {
        "sample_weight": weights,
        "by": GROUPS,
        "confidence": None,
        "weight_type": "sampling",
    }
    table = gm.compare(y_true, {"m": y_score}, list(expected), **options).metrics
    assert_same({name: table["value"][table["metric"] == name] for name in expected}, expected)
    assert table["group"][-3:].tolist() == ["north", "south", "west"]


def test_every_declared_metric_applies_to_some_input():
    for name in every_name():
        assert any(compute_on_cpu(kind, name, None) is not None for kind in INPUTS), name


def test_declared_metric_works_on_every_executor(backend, monkeypatch):
    """Follow the recipe in docs/architecture.md."""

    def second_guess(top_2_hits, counts):
        return (top_2_hits - counts.tp.sum(axis=-1)) / counts.weighted_count

    declared = MetricDefinition(
        "second_guess", "2nd", (TopKHitsStatistic(2), ConfusionCountsStatistic()), second_guess
    )
    monkeypatch.setitem(METRIC_REGISTRY, "second_guess", declared)
    y_true, y_score = INPUTS["multiclass"]
    expected = (np.argsort(-y_score, axis=1, kind="stable")[:, 1] == y_true).mean()
    lazy = pytest.importorskip("dask.array").from_array(y_score, {0: 70})
    results = [gm.evaluate(y_true, scores, "second_guess") for scores in (y_score, lazy)]
    results.append(evaluate_in_batches(y_true, y_score, "second_guess", None, flushes=True))
    assert [result["second_guess"] for result in results] == pytest.approx([expected] * 3)
