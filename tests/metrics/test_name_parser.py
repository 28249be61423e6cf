"""The syntax of metric names, with values checked against scikit-learn."""

import numpy as np
import pytest
import sklearn.metrics as sk

import gpumetrics as gm
from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.metrics.name_parser import METRIC_ALIASES
from tests.engine.test_executors import INPUTS, ROWS

WEIGHTS = np.random.default_rng(1).random(ROWS)


def compute_metric(task_name, name, **options):
    return gm.evaluate(*INPUTS[task_name], name, sample_weight=WEIGHTS, **options)[name]


@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
@pytest.mark.parametrize("task_name", ["binary", "multiclass", "multilabel"])
def test_average_suffixes_match_scikit_learn(backend, task_name, average):
    y_true, y_score = INPUTS[task_name]
    options = {"average": average, "sample_weight": WEIGHTS}
    y_pred = y_score.argmax(axis=1) if task_name == "multiclass" else y_score >= 0.5
    one_hot = np.eye(4)[y_true] if task_name == "multiclass" else y_true
    expected = {
        "precision": sk.precision_score(y_true, y_pred, **options),
        "recall": sk.recall_score(y_true, y_pred, **options),
        "f0.5": sk.fbeta_score(y_true, y_pred, beta=0.5, **options),
        "jaccard": sk.jaccard_score(y_true, y_pred, **options),
        "roc_auc": sk.roc_auc_score(one_hot, y_score, **options),
        "gini": 2 * sk.roc_auc_score(one_hot, y_score, **options) - 1,
        "ap": sk.average_precision_score(one_hot, y_score, **options),
    }
    actual = {name: compute_metric(task_name, f"{name}_{average}") for name in expected}
    assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("task_name", ["binary", "multilabel"])
@pytest.mark.parametrize("name", ["f2", "accuracy", "mcc", "recall_weighted"])
def test_threshold_option_overrides_threshold_argument(backend, task_name, name):
    name_with_threshold = f"{name}@threshold=0.2"
    assert compute_metric(task_name, name_with_threshold, threshold=0.7) == pytest.approx(
        compute_metric(task_name, name, threshold=0.2)
    )
    assert compute_metric(task_name, name_with_threshold) != pytest.approx(
        compute_metric(task_name, name, threshold=0.7)
    )


def test_threshold_option_applies_to_logits():
    result = gm.compare([0, 1, 1], {"a": [-2.0, 1, 3], "b": [2.0, 1, 3]}, "accuracy@threshold=0")
    assert result.metrics["value"].tolist() == [1, 2 / 3]
    assert result.tests["method"].tolist() == ["mcnemar"]


def test_top_k_accuracy_matches_scikit_learn(backend):
    y_true, y_score = INPUTS["multiclass"]
    distinct = y_score + np.random.default_rng(0).random(y_score.shape) * 1e-9
    for k in (1, 2, 3):
        result = gm.evaluate(y_true, distinct, f"top_{k}_accuracy")
        assert result[f"top_{k}_accuracy"] == sk.top_k_accuracy_score(y_true, distinct, k=k)
    for task_name in INPUTS:
        assert compute_metric(task_name, "top_1_accuracy") == compute_metric(task_name, "accuracy")


def test_aliases_keep_their_spelling_in_results():
    result = gm.evaluate(*INPUTS["binary"], [*METRIC_ALIASES, "AUC"])
    canonical = gm.evaluate(*INPUTS["binary"], set(METRIC_ALIASES.values()))
    assert dict(result) == {
        name: canonical[METRIC_ALIASES[name.lower()]] for name in [*METRIC_ALIASES, "AUC"]
    }


def test_iou_excludes_class_without_rows():
    result = gm.evaluate([0, 0, 2, 2], [0, 2, 2, 2], "iou", labels=[0, 1, 2])
    assert result["iou"] == pytest.approx(7 / 12)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aurocc", "Did you mean 'auroc'"),
        ("roc", "Did you mean 'roc_auc'"),
        ("f1_score", r"Did you mean 'f1'\?"),
        ("neg_log_loss", r"Did you mean 'log_loss'\?"),
        ("brier_score_loss", r"Did you mean 'brier'\?"),
        ("top5_accuracy", "Did you mean 'top_5_accuracy'"),
        ("top5", "Did you mean 'top_5_accuracy'"),
        ("macro_f1", "as in 'f1_macro'"),
        ("top_0_accuracy", "Unknown metric"),
        ("perplexity", "The metrics are"),
        ("mcc_macro", "takes no average"),
        ("log_loss@threshold=0.3", "takes nothing after an @"),
        ("f1@0.3", "such as f1@threshold=0.3"),
        ("f1@threshold=nan", "such as f1@threshold=0.3"),
        ([len], "Give a name"),
    ],
)
def test_invalid_name_raises_before_input_is_read(name, message):
    for call in (lambda: gm.evaluate(None, None, name), lambda: gm.Evaluator(name)):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("task_name", "name", "reason"),
    [
        ("multiclass", "f1@threshold=0.3", "the task is multiclass"),
        ("multiclass", "top_4_accuracy", "only 4 classes"),
        ("labels", "top_2_accuracy", "are labels"),
        ("binary", "top_2_accuracy", "the task is binary"),
    ],
)
def test_inapplicable_metric_raises_with_reason(task_name, name, reason):
    with pytest.raises(ValueError, match=f"does not apply.*{reason}"):
        compute_metric(task_name, name)


@pytest.mark.parametrize("clusters", [None, np.arange(ROWS) // 3])
def test_micro_average_resamples_rows_and_not_elements(backend, clusters):
    """With identical columns, the micro average has the standard error of one column."""
    y_true, y_score = (np.tile(array[:, None], 3) for array in INPUTS["binary"])
    options = {"n_resamples": 20, "clusters": clusters, "sample_weight": WEIGHTS}
    micro = gm.compare(y_true, {"m": y_score}, ["ap_micro", "f1_micro"], **options)
    single_column = gm.compare(y_true[:, 0], y_score[:, 0], ["ap", "f1"], **options)
    np.testing.assert_allclose(micro.metrics["value"], single_column.metrics["value"], rtol=1e-12)
    errors = micro.metrics["standard_error"], single_column.metrics["standard_error"]
    np.testing.assert_allclose(*errors, rtol=0.1)


def test_many_columns_are_sorted_in_batches(monkeypatch):
    sort_sizes, rank = [], CpuBackend.build_ranking

    def record_sort(self, binary_scores, **options):
        sort_sizes.append(binary_scores.scores.size)
        return rank(self, binary_scores, **options)

    y_true, y_score = INPUTS["multiclass"]
    arguments = y_true, {"m": y_score}, "roc_auc"
    expected = gm.compare(*arguments, n_resamples=9, backend="cpu").to_dict()
    monkeypatch.setattr(CpuBackend, "sort_batch_elements", ROWS)
    monkeypatch.setattr(CpuBackend, "build_ranking", record_sort)
    assert gm.compare(*arguments, n_resamples=9, backend="cpu").to_dict() == expected
    assert sort_sizes == [ROWS] * 8
