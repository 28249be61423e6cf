"""Logits give the same results as their float64 probabilities."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import gpumetrics as gm
from tests.api.executors import every_source

rng = np.random.default_rng(0)
ROW_COUNT = 600
CLASSES = rng.integers(0, 7, ROW_COUNT)
LOGITS = (2 * np.eye(7)[CLASSES] + 2 * rng.normal(size=(ROW_COUNT, 7))).astype(np.float32)
MASK = rng.random((ROW_COUNT, 3)) < 0.4
MARGINS = (2 * MASK - 1 + 2 * rng.normal(size=MASK.shape)).astype(np.float32)
WEIGHTS = rng.random(ROW_COUNT)

ALL_TASK_METRICS = [
    *("accuracy", "f1", "mcc", "log_loss", "normalized_entropy", "brier", "calibration_error"),
    *("roc_auc", "average_precision", "recall@fpr=0.1", "calibration_slope", "calibration_ratio"),
    gm.Metric.from_rows("miss", lambda y, p: abs(y - p)),
]
ROW_REDUCTION_METRICS = [
    "accuracy",
    "top_3_accuracy",
    "iou",
    "log_loss",
    "brier",
    "calibration_error",
]
THRESHOLD_METRICS = ["f1@threshold=0.2", "net_benefit@threshold=0.3"]


def softmax(logits):
    return special.softmax(logits.astype(np.float64), axis=-1)


def expit(logits):
    return special.expit(logits.astype(np.float64))


TASKS = {
    "multiclass": (CLASSES, LOGITS, softmax, ALL_TASK_METRICS),
    "row reductions": (CLASSES, LOGITS, softmax, ROW_REDUCTION_METRICS),
    "bfloat16": (CLASSES, LOGITS.astype(ml_dtypes.bfloat16), softmax, ROW_REDUCTION_METRICS),
    "float16": (CLASSES, LOGITS.astype(np.float16), softmax, ALL_TASK_METRICS),
    "binary": (MASK[:, 0], MARGINS[:, 0], expit, ALL_TASK_METRICS + THRESHOLD_METRICS),
    "two columns": (MASK[:, 1], MARGINS[:, :2], softmax, ALL_TASK_METRICS + THRESHOLD_METRICS),
    "multilabel": (MASK, MARGINS, expit, ALL_TASK_METRICS + THRESHOLD_METRICS),
}
every_task = pytest.mark.parametrize(
    ("y", "logits", "convert", "metrics"), TASKS.values(), ids=TASKS
)


@every_task
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_metric_values_match_probabilities(backend, y, logits, convert, metrics, weights):
    expected = gm.evaluate(y, convert(logits), metrics, sample_weight=weights, backend="cpu")
    result = gm.evaluate(y, logits, metrics, sample_weight=weights, from_logits=True)
    assert dict(result) == pytest.approx(dict(expected), abs=1e-6)
    np.testing.assert_allclose(result.confusion_matrix, expected.confusion_matrix)


@every_task
def test_intervals_and_tests_match_probabilities(backend, y, logits, convert, metrics):
    models = {"a": logits, "b": np.roll(logits, 1, axis=0)}
    grouping = {"by": np.arange(ROW_COUNT) % 2, "clusters": np.arange(ROW_COUNT) // 5}
    probabilities = {name: convert(scores) for name, scores in models.items()}
    expected = gm.compare(y, probabilities, metrics, **grouping, backend="cpu")
    result = gm.compare(y, models, metrics, **grouping, from_logits=True)
    for table in "metrics", "tests":
        for bound in "low", "high":
            actual_bounds, expected_bounds = (
                getattr(comparison, table)[bound] for comparison in (result, expected)
            )
            np.testing.assert_allclose(actual_bounds, expected_bounds, rtol=1e-4, atol=1e-5)


@every_task
@pytest.mark.parametrize("defer_checks", [False, True], ids=["checked", "deferred"])
def test_merged_evaluators_match_probabilities(backend, y, logits, convert, metrics, defer_checks):
    evaluators = [
        gm.Evaluator(metrics, from_logits=True, defer_checks=defer_checks) for _ in range(2)
    ]
    for index, rows in enumerate(np.array_split(np.arange(ROW_COUNT), 5)):
        evaluators[index % 2].update(y[rows], logits[rows], WEIGHTS[rows])
        if index == 2:
            evaluators[0].compute()
    expected = gm.evaluate(y, convert(logits), metrics, sample_weight=WEIGHTS, backend="cpu")
    assert dict(evaluators[0].merge(evaluators[1]).compute()) == pytest.approx(
        dict(expected), abs=1e-6
    )


@every_task
def test_dask_input_matches_probabilities(y, logits, convert, metrics):
    da = pytest.importorskip("dask.array")
    y = y.astype(int)
    y[:210] = -100  # The first chunk is entirely ignored.
    lazy = [da.from_array(array, chunks=(200, *array.shape[1:])) for array in (y, logits)]
    options = {"from_logits": True, "ignore_index": -100}
    expected = gm.compare(y[210:], {"a": convert(logits[210:])}, metrics).metrics
    assert list(gm.evaluate(*lazy, metrics, **options).values()) == pytest.approx(
        expected["value"], abs=1e-6
    )
    result = gm.compare(lazy[0], {"a": lazy[1]}, metrics, **options).metrics
    np.testing.assert_allclose(result["low"], expected["low"], atol=1e-4)


def test_large_logits_do_not_saturate(backend):
    logits = np.array([40, 41, 42, 43], np.float32)
    result = gm.evaluate([0, 0, 1, 1], logits, from_logits=True)
    assert (result["roc_auc"], result["log_loss"]) == (1, pytest.approx(20.25))


def test_confident_classes_rank_as_their_float64_softmax(backend):
    logits = 6 * LOGITS
    expected = gm.evaluate(CLASSES, softmax(logits), "roc_auc")["roc_auc"]
    result = gm.evaluate(CLASSES, logits, "roc_auc", from_logits=True)
    assert result["roc_auc"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "metrics", [ROW_REDUCTION_METRICS, ALL_TASK_METRICS], ids=["row reductions", "full matrix"]
)
def test_minus_infinity_masks_a_class(backend, metrics):
    logits = np.where(np.eye(7)[(CLASSES + 1) % 7], -np.inf, LOGITS).astype(np.float32)
    result = gm.evaluate(CLASSES, logits, metrics, from_logits=True)
    assert dict(result) == pytest.approx(
        dict(gm.evaluate(CLASSES, softmax(logits), metrics)), abs=1e-6
    )


@pytest.mark.parametrize("metrics", ["accuracy", "roc_auc"])
@pytest.mark.parametrize("invalid_logit", [np.nan, np.inf])
def test_nonfinite_logit_error_names_row(backend, metrics, invalid_logit):
    logits, y = LOGITS.copy(), CLASSES.copy()
    logits[[2, 9], 3], y[2] = invalid_logit, -100
    with pytest.raises(ValueError, match=r"y_score has .* row 9\b"):
        gm.evaluate(y, logits, metrics, from_logits=True, ignore_index=-100)


def test_threshold_must_be_probability():
    with pytest.raises(ValueError, match="between 0 and 1"):
        gm.evaluate(MASK[:, 0], MARGINS[:, 0], threshold=2, from_logits=True)


def test_language_model_logits_are_not_copied():
    logits = np.zeros((2, 512, 32_000), ml_dtypes.bfloat16)
    y = rng.integers(0, 32_000, (2, 512))
    y[:, 400:] = -100
    tracemalloc.start()
    result = gm.evaluate(y, logits, ["accuracy", "log_loss"], from_logits=True, ignore_index=-100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["log_loss"] == pytest.approx(np.log(32_000))
    assert peak < logits.nbytes / 4


@every_source
def test_equal_rows_tie_across_batches(evaluate):
    rng = np.random.default_rng(0)
    y_true, logits = rng.integers(0, 3, 300), (rng.integers(-3, 4, (300, 3)) / 8).astype("f4")
    logits[0, 0], logits[150, 1] = 5, -np.inf
    expected = gm.evaluate(y_true, logits, "roc_auc", from_logits=True)["roc_auc"]
    assert evaluate(y_true, logits, metrics="roc_auc", from_logits=True)["roc_auc"] == expected


@every_source
def test_one_hot_labels_need_a_task(evaluate):
    y_true, logits = np.eye(3)[[0, 1, 2]], np.eye(3) + 1
    options = {"metrics": "accuracy", "from_logits": True}
    with pytest.raises(ValueError, match="Each row of y_true has exactly one 1"):
        evaluate(y_true, logits, **options)
    assert evaluate(y_true, logits, task="multiclass", **options)["accuracy"] == 1
    assert evaluate(y_true, logits, task="multilabel", **options)["accuracy"] == 0
    y_true[2] = 1
    assert evaluate(y_true, logits, **options)["accuracy"] == 1 / 3


@every_source
def test_threshold_need_not_be_representable_in_logit_dtype(evaluate):
    options = {"metrics": "recall", "threshold": 1e-9, "from_logits": True}
    assert evaluate([1, 1, 0], np.float16([-30, -10, 0]), **options)["recall"] == 0.5


@pytest.mark.parametrize("defer_checks", [False, True])
def test_weights_may_be_column_vector(backend, defer_checks):
    evaluator = gm.Evaluator("accuracy", from_logits=True, defer_checks=defer_checks)
    evaluator.update(np.array([0, 1, 1]), np.eye(3), np.array([[1.0], [1.0], [2.0]]))
    assert evaluator.compute()["accuracy"] == 0.5
