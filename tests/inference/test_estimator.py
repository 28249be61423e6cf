"""Standard errors against the recipe, with each row's influence from a difference quotient."""

import functools
import re

import numpy as np
import pytest
from scipy import special, stats

import gpumetrics as gm
from gpumetrics.backends.cpu import ranking
from gpumetrics.backends.cpu.backend import CpuBackend
from tests.device import needs_emulator
from tests.emulator import record
from tests.engine.test_executors import every_name
from tests.samples import softmax

ROWS = 120
TASKS = ["binary", "ties", "two columns", "multiclass", "labels", "multilabel"]
WEIGHTS = np.random.default_rng(1).uniform(1, 2, ROWS)
CLUSTERS = np.random.default_rng(2).permutation(ROWS) // 2
# The influence of their thresholds is smoothed, so only the simulation checks these.
SMOOTHED = r"break_even|@[\d]|@(recall|precision|specificity)=|recall\w*@fpr"
OWN = [
    gm.Metric.from_counts("mean", lambda tp, fp, fn, tn: np.sqrt(tp / (tp + fn) * tn / (tn + fp))),
    gm.Metric.from_rows("absolute", lambda y, p: abs(y - p)),
]


@functools.cache
def create_problem(task):
    rng = np.random.default_rng(0)
    classes = np.arange(ROWS) % 3
    logits = [rng.normal(np.eye(3)[classes] * skill) for skill in (1.5, 1)]
    if task == "multiclass":
        return classes, [softmax(array) for array in logits]
    if task == "labels":
        return classes, [array.argmax(axis=1) for array in logits]
    if task == "multilabel":
        return rng.random((ROWS, 3)) < special.expit(2 * logits[0] - 1), special.expit(logits)
    if task == "two columns":
        return classes == 1, [softmax(array[:, :2]) for array in logits]
    return classes == 1, [
        softmax(array)[:, 1].round(1 if task == "ties" else 9) for array in logits
    ]


@functools.cache
def list_metric_names(task):
    def applies(name):
        try:
            gm.evaluate(create_problem(task)[0], create_problem(task)[1][0], name, backend="cpu")
        except ValueError:
            return False
        return not re.search(SMOOTHED, name)

    return [*filter(applies, every_name()), *OWN[: 1 + (task != "labels")]]


@functools.cache
def compute_reference_influences(task):
    """By (model, row, metric)."""
    y_true, models = create_problem(task)

    def values(scores, row, step):
        weights = WEIGHTS * (1 + step * (np.arange(ROWS) == row))
        options = {"sample_weight": weights, "curves": False, "backend": "cpu"}
        return np.array(
            list(gm.evaluate(y_true, scores, list_metric_names(task), **options).values())
        )

    rows = range(ROWS)
    return (
        np.array([[values(m, r, 1e-5) - values(m, r, -1e-5) for r in rows] for m in models]) / 2e-5
    )


def compute_reference_deviations(task, units):
    """Give the influences by (model, unit, metric), and each class's effective units."""
    y_true = create_problem(task)[0]
    classes = np.zeros(ROWS, int) if y_true.ndim == 2 else y_true.astype(int)
    leverages = np.zeros((units.max() + 1, classes.max() + 1))
    np.add.at(leverages, (units, classes), WEIGHTS)
    leverages /= leverages.sum(axis=0)
    corrections = 1 / np.sqrt(1 - leverages[units, classes])
    members = np.arange(len(leverages))[:, None] == units
    return members @ (compute_reference_influences(task) * corrections[:, None]), 1 / (
        leverages**2
    ).sum(axis=0)


def run_comparison(task, metrics=None, **options):
    y_true, models = create_problem(task)
    models = dict(zip("ab", models, strict=True))
    return gm.compare(
        y_true, models, metrics or list_metric_names(task), sample_weight=WEIGHTS, **options
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("clusters", [None, CLUSTERS], ids=["rows", "clusters"])
@pytest.mark.parametrize("baseline", [None, "b"])
@pytest.mark.slow
def test_every_metric(backend, no_rare_event_variance, task, clusters, baseline):
    result = run_comparison(task, clusters=clusters, baseline=baseline)
    (a, b), _ = compute_reference_deviations(
        task, np.arange(ROWS) if clusters is None else clusters
    )
    errors = result.metrics["standard_error"][result.metrics["model"] == "a"]
    np.testing.assert_allclose(errors, np.linalg.norm(a, axis=0), rtol=1e-5, atol=1e-9)
    has_test = result.tests["metric"] != "calibration_error"
    expected = np.where(has_test, np.linalg.norm(a - b, axis=0), np.nan)
    np.testing.assert_allclose(result.tests["standard_error"], expected, rtol=1e-5, atol=1e-9)
    assert set(result.tests["method"]) == {"influence"}


def test_scales_and_the_degrees_of_freedom(backend):
    result = run_comparison("binary", ["ap", "log_loss", "mcc"], clusters=CLUSTERS, baseline="b")
    t = stats.t(compute_reference_deviations("binary", CLUSTERS)[1].min() - 1)
    table, tests = result.metrics, result.tests
    ap, loss, mcc = table["value"][:3]
    reach = np.outer(table["standard_error"][:3], t.ppf([0.025, 0.975]))
    expected = [
        special.expit(special.logit(ap) + reach[0] / (ap * (1 - ap))),
        loss * np.exp(reach[1] / loss),
        np.tanh(np.arctanh(mcc) + reach[2] / (1 - mcc**2)),
    ]
    np.testing.assert_allclose(np.c_[table["low"], table["high"]][:3], expected)
    np.testing.assert_allclose(tests["statistic"], tests["difference"] / tests["standard_error"])
    np.testing.assert_allclose(tests["p_value"], 2 * t.sf(abs(tests["statistic"])))
    np.testing.assert_allclose(
        tests["high"] - tests["low"], 2 * t.isf(0.025) * tests["standard_error"]
    )


@pytest.mark.parametrize("task", ["ties", "multiclass", "multilabel"])
def test_blocks_and_batches_of_columns_change_nothing(monkeypatch, task):
    metrics = ["roc_auc", "ap", "ks", "break_even", "ap_micro"]
    expected = run_comparison(task, metrics, backend="cpu").tests["standard_error"]
    monkeypatch.setattr(ranking, "_MIN_LONG_SEGMENT_LENGTH", 8)
    monkeypatch.setattr(ranking, "WEIGHTED_BLOCK_SIZE", 16)
    monkeypatch.setattr(CpuBackend, "sort_batch_elements", ROWS)
    np.testing.assert_allclose(
        run_comparison(task, metrics, backend="cpu").tests["standard_error"], expected
    )


@pytest.mark.parametrize("by", [None, np.arange(ROWS) % 2])
def test_unweighted_rows_equal_rows_of_equal_weight(backend, by):
    """Their decisions are kept as bits, where those of weighted rows are not."""
    y_true, models = create_problem("binary")
    models = {"a": models[0], "b": models[1], "c": models[0] ** 0.5}
    metrics = ["f1", "mcc", "precision@threshold=0.3", "recall@threshold=2", "f2_macro", "ap"]
    unweighted, weighted = (
        gm.compare(y_true, models, metrics, by=by, sample_weight=w)
        for w in (None, np.full(ROWS, 3))
    )
    for table in ("metrics", "tests", "group_tests"):
        errors = (getattr(result, table)["standard_error"] for result in (unweighted, weighted))
        np.testing.assert_allclose(*errors, atol=1e-12)


def test_many_rows_keep_their_digits_in_float32(backend):
    rng = np.random.default_rng(0)
    y_true = rng.random(70_000) < 0.3
    scores = special.expit(rng.normal(y_true, size=(2, len(y_true))))
    (error,) = gm.compare(y_true, scores.T, "log_loss").tests["standard_error"]
    gains = np.diff(np.log(np.where(y_true, scores, 1 - scores)), axis=0)[0]
    corrections = 1 / (1 - 1 / np.bincount(y_true))
    expected = np.sqrt((gains - gains.mean()) ** 2 @ corrections[1 * y_true]) / len(gains)
    assert error == pytest.approx(expected, rel=2e-7)


def test_single_true_positive_gives_a_wide_interval(backend):
    y_true = np.arange(2000) % 2
    lucky, sound = np.arange(2000) == 1, (np.arange(2000) % 10 == 0) | (y_true == 1)
    for weights in (None, 1.0 + y_true):
        result = gm.compare(y_true, {"a": lucky, "b": sound}, "precision", sample_weight=weights)
        assert result.metrics["value"][0] == 1
        assert result.metrics["low"][0] < 0.4
        assert result.tests["verdict"].tolist() == ["too close"]


def test_proportion_of_one_uses_its_denominator_as_sample_size(backend):
    y_true = np.arange(1000) < 50
    table = gm.compare(
        y_true, y_true, ["recall", "specificity"], sample_weight=1.0 + y_true
    ).metrics
    expected = [stats.binomtest(n, n).proportion_ci(method="wilson").low for n in (50, 950)]
    assert table["low"] == pytest.approx(expected)
    assert table["high"].tolist() == [1, 1]


@needs_emulator
def test_rows_are_not_copied_to_the_host(cupy):
    rng, sent = np.random.default_rng(0), []
    for rows in (3000, 12_000):
        y_true, groups, clusters = rng.integers(0, [[2], [3], [20]], (3, rows))
        host_arrays = y_true, rng.random((rows, 3), np.float32), rng.random(rows), groups, clusters
        y_true, models, weights, groups, clusters = map(cupy.asarray, host_arrays)
        metrics = ["roc_auc", "ap", "ks", "f1", "log_loss", "ece", "group_roc_auc"]
        with record() as activity:
            gm.compare(y_true, models, metrics, sample_weight=weights, by=groups, clusters=clusters)
        sent.append(activity.bytes_to_host)
    assert sent[0] == pytest.approx(sent[1], abs=100)
