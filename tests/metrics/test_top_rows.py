"""Metrics of the top-scored rows, whose selection is ambiguous with weights or several labels."""

import numpy as np
import pytest

import gpumetrics as gm
from tests.samples import softmax

rng = np.random.default_rng(0)
FOUR_ROWS = [1, 0, 0, 1], [0.9, 0.8, 0.7, 0.6]
FOUR_WEIGHTS = [100, 100, 1, 1]


def compute_top_by_count(y_true, scores, weights, top_size):
    """Return precision, recall and lift. A tie at the boundary is included in proportion."""
    higher_counts = (scores > scores[:, None]).sum(axis=1)
    tie_sizes = (scores == scores[:, None]).sum(axis=1)
    included = weights * np.clip((top_size - higher_counts) / tie_sizes, 0, 1)
    precision = included[y_true].sum() / included.sum()
    recall = included[y_true].sum() / weights[y_true].sum()
    return [precision, recall, precision * weights.sum() / weights[y_true].sum()]


@pytest.mark.parametrize("metric", ["precision@2", "recall@50%", "lift_macro@2"])
@pytest.mark.parametrize("function", [gm.evaluate, gm.compare])
def test_top_of_weighted_rows_requires_weight_type(function, metric):
    with pytest.raises(ValueError, match=r"weight_type='sampling'.*weight_type='value'"):
        function(*FOUR_ROWS, metric, sample_weight=FOUR_WEIGHTS)


@pytest.mark.parametrize(("weight_type", "expected"), [("sampling", 1.0), ("value", 0.5)])
def test_weight_type_determines_top_selection(backend, weight_type, expected):
    result = gm.evaluate(
        *FOUR_ROWS, "precision@2", sample_weight=FOUR_WEIGHTS, weight_type=weight_type
    )
    assert result["precision@2"] == expected


def test_gains_table_and_evaluator_require_weight_type():
    with pytest.raises(ValueError, match="weight_type"):
        gm.gains_table(*FOUR_ROWS, sample_weight=FOUR_WEIGHTS)
    with pytest.raises(ValueError, match="weight_type"):
        gm.Evaluator("precision@2").update(*FOUR_ROWS, FOUR_WEIGHTS)


def test_gains_table_by_count_matches_reference(backend):
    y_true, scores = rng.random(90) < 0.4, rng.integers(0, 40, 90) / 40
    weights = rng.exponential(50, 90) * (rng.random(90) < 0.6)
    table = gm.gains_table(y_true, scores, n_bins=4, sample_weight=weights, weight_type="value")
    expected = [compute_top_by_count(y_true, scores, weights, 22.5 * step) for step in range(1, 5)]
    actual = np.transpose([table[name].tolist() for name in ("precision", "recall", "lift")])
    assert actual == pytest.approx(np.array(expected))


def test_unknown_weight_type_raises():
    with pytest.raises(ValueError, match=r"weight_type.*'frequency'"):
        gm.evaluate(*FOUR_ROWS, sample_weight=FOUR_WEIGHTS, weight_type="frequency")


@pytest.mark.parametrize("metric", ["precision@3", "precision@9", "recall@9", "lift@30%"])
def test_top_by_count_equals_the_unweighted_top_for_equal_weights(metric):
    expected = gm.evaluate(*FOUR_ROWS, metric)[metric]
    for weights in None, [7] * 4:
        result = gm.evaluate(*FOUR_ROWS, metric, sample_weight=weights, weight_type="value")
        assert result[metric] == pytest.approx(expected)


@pytest.mark.parametrize("source", ["arrays", "batches", "dask"])
@pytest.mark.parametrize("score_scale", [0.1, 1], ids=["fractions", "integers"])
def test_top_by_count_with_ties_and_zero_weights(backend, source, score_scale):
    y_true, scores = rng.random(300) < 0.4, rng.integers(0, 10, 300) * score_scale
    weights = rng.exponential(50, 300) * (rng.random(300) < 0.8)
    metrics = ["precision@45", "recall@15%", "lift@45"]
    if source == "batches":
        evaluator = gm.Evaluator(metrics, weight_type="value")
        for rows in np.array_split(np.arange(300), 4):
            evaluator.update(y_true[rows], scores[rows], weights[rows])
        result = evaluator.compute()
    else:
        y_score = scores
        if source == "dask":
            y_score = pytest.importorskip("dask.array").from_array(scores, 70)
        result = gm.evaluate(y_true, y_score, metrics, sample_weight=weights, weight_type="value")
    assert list(result.values()) == pytest.approx(compute_top_by_count(y_true, scores, weights, 45))


@pytest.mark.parametrize("source", ["arrays", "dask"])
def test_top_by_count_of_classes_in_groups(backend, source):
    y_true, scores = rng.integers(0, 3, 200), softmax(rng.normal(size=(200, 3)))
    weights, groups = rng.exponential(1, 200), np.arange(200) % 2
    y_score = scores
    if source == "dask":
        y_score = pytest.importorskip("dask.array").from_array(scores, (70, 3))
    options = {"sample_weight": weights, "by": groups, "weight_type": "value"}
    table = gm.compare(y_true, {"a": y_score}, ["recall@20", "recall_micro@20"], **options).metrics
    one_hot, scores, weights = np.eye(3, dtype=bool)[y_true[1::2]], scores[1::2], weights[1::2]
    by_class = [compute_top_by_count(one_hot[:, c], scores[:, c], weights, 20)[1] for c in range(3)]
    micro = compute_top_by_count(one_hot.ravel(), scores.ravel(), weights.repeat(3), 20)[1]
    assert table["value"][table["group"] == 1] == pytest.approx([np.mean(by_class), micro])


def test_standard_error_of_a_top_by_count_matches_the_sampling_spread():
    metrics, tables = ["precision@200", "recall@10%"], []
    for _ in range(100):
        scores = rng.random(2000)
        y_true, weights = rng.random(2000) < scores**2, rng.exponential(1 + 5 * scores)
        options = {"sample_weight": weights, "weight_type": "value", "curves": False}
        tables.append(gm.compare(y_true, scores, metrics, **options).metrics)
    spread = np.std([table["value"] for table in tables], axis=0)
    standard_errors = np.mean([table["standard_error"] for table in tables], axis=0)
    assert standard_errors == pytest.approx(spread, rel=0.2)


def test_top_by_count_keeps_influence_values_beside_the_bootstrap():
    y_true, scores = rng.random(200) < 0.4, rng.random((200, 2))
    options = {"sample_weight": rng.random(200), "weight_type": "value", "n_resamples": 10}
    result = gm.compare(y_true, scores, ["precision@50", "f1"], **options)
    assert result.tests["method"].tolist() == ["influence", "bootstrap"]


def test_top_of_multilabel_scores_requires_average_or_queries(backend):
    y_true, scores = np.array([[1, 0], [0, 1]]), np.array([[0.9, 0.2], [0.8, 0.7]])
    with pytest.raises(ValueError, match=r"precision_macro@1.*queries"):
        gm.evaluate(y_true, scores, "precision@1")
    assert gm.evaluate(y_true, scores, "precision_macro@1")["precision_macro@1"] == 1
    by_row = gm.evaluate(y_true.ravel(), scores.ravel(), "precision@1", queries=[0, 0, 1, 1])
    assert by_row["precision@1"] == 0.5
