"""Query metrics, checked against the mean over all permutations of tied scores."""

import itertools
import pickle

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from gpumetrics.backends.cpu import ranking

METRICS = ["ndcg", "ndcg@2", "mrr", "mrr@2", "hit_rate@2", "precision@3", "recall@2", "map"]
rng = np.random.default_rng(0)
QUERIES = rng.permutation(np.arange(60).repeat(rng.integers(1, 6, 60)))
GRADES = rng.choice([0, 0, 0, 1, 2.5], len(QUERIES))
SCORES = rng.normal(GRADES / 3).round()
WEIGHTS = rng.random(len(QUERIES))


def compute_query_reference(grades, scores):
    def compute_for_order(order):
        gains, ranks = grades[order], np.arange(1, len(order) + 1)
        hits, first_hit_rank, ideal_gains = (
            gains > 0,
            (gains > 0).argmax() + 1,
            np.sort(grades)[::-1],
        )
        ndcg = [
            (gains / np.log2(ranks + 1))[:k].sum() / (ideal_gains / np.log2(ranks + 1))[:k].sum()
            for k in (9, 2)
        ]
        return [
            *ndcg,
            1 / first_hit_rank,
            (first_hit_rank <= 2) / first_hit_rank,
            first_hit_rank <= 2,
            hits[:3].sum() / 3,
            hits[:2].sum() / hits.sum(),
        ]

    orders = map(list, itertools.permutations(range(len(grades))))
    values = np.mean(
        [compute_for_order(order) for order in orders if (np.diff(scores[order]) <= 0).all()],
        axis=0,
    )
    return [*values, sklearn.metrics.average_precision_score(grades > 0, scores)]


def compute_reference_by_query(grades, scores, weights, rows=slice(None)):
    query_masks = [
        mask for mask in (QUERIES[rows] == q for q in range(60)) if grades[rows][mask].any()
    ]
    values = [
        compute_query_reference(grades[rows][mask], scores[rows][mask]) for mask in query_masks
    ]
    return np.array(values), np.array([weights[rows][mask].mean() for mask in query_masks])


def approximate_reference(grades, weights=None, rows=slice(None)):
    values, query_weights = compute_reference_by_query(
        grades, SCORES, 0 * SCORES + 1 if weights is None else weights, rows
    )
    return pytest.approx(np.average(values, axis=0, weights=query_weights), abs=1e-12)


@pytest.mark.parametrize("grades", [GRADES, GRADES > 0, GRADES.astype(np.int8)])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("source", ["arrays", "batches", "Dask"])
def test_query_metrics_match_reference_on_every_executor(
    backend, monkeypatch, source, grades, weights
):
    names, scores = np.char.add("q", QUERIES.astype(str)), SCORES
    if source == "batches":
        first, second = gm.Evaluator(METRICS), gm.Evaluator(METRICS)
        for batch_index, rows in enumerate(np.split(np.arange(len(names)), [1, 70, 90])):
            batch_weights = None if weights is None else weights[rows]
            (first, second)[batch_index % 2].update(
                grades[rows], scores[rows], batch_weights, queries=names[rows]
            )
        result = (
            gm.Evaluator(METRICS).merge(first).merge(pickle.loads(pickle.dumps(second))).compute()
        )
    else:
        if source == "Dask":
            scores = pytest.importorskip("dask.array").from_array(SCORES, 70)
            monkeypatch.setattr("gpumetrics.engine.dask.executor.ELEMENTS_PER_TASK", 50)
        result = gm.evaluate(grades, scores, METRICS, sample_weight=weights, queries=names)
    assert list(result.values()) == approximate_reference(1.0 * grades, weights)
    excluded_count = 60 - len(np.unique(QUERIES[grades > 0]))
    assert result.notes[0].startswith(f"Means over queries leave out {excluded_count} of 60,")


def test_tied_scores_are_averaged_over_orders(backend):
    result = gm.evaluate([3, 0, 1], [0.5] * 3, ["ndcg", "mrr", "hit_rate@1"], queries=[7] * 3)
    assert list(result.values()) == pytest.approx([0.78251, 5 / 6, 2 / 3], abs=1e-5)


def test_ndcg_of_queries_that_span_blocks_matches_scikit_learn(backend, monkeypatch):
    monkeypatch.setattr(ranking, "_MIN_LONG_SEGMENT_LENGTH", 8)
    monkeypatch.setattr(ranking, "BLOCK_SIZE", 64)
    grades, scores = rng.integers(0, 4, (3, 400)), rng.random((3, 400)).round(2)
    result = gm.evaluate(
        grades.ravel(), scores.ravel(), ["ndcg@5", "ndcg@150"], queries=np.arange(1200) // 400
    )
    assert list(result.values()) == pytest.approx(
        [sklearn.metrics.ndcg_score(grades, scores, k=k) for k in (5, 150)]
    )


def test_binary_metrics_treat_nonzero_grades_as_positive(backend):
    result = gm.evaluate(GRADES, SCORES, ["roc_auc", "group_roc_auc", "lift@10"], queries=QUERIES)
    lift = gm.evaluate(GRADES > 0, SCORES, "lift@10")["lift@10"]
    areas = (
        gm.roc_auc_score(GRADES > 0, SCORES),
        gm.grouped_roc_auc_score(GRADES > 0, SCORES, QUERIES),
    )
    assert list(result.values()) == pytest.approx([*areas, lift])


@pytest.mark.parametrize("lazy", [False, True], ids=["in memory", "Dask"])
def test_query_is_the_sampling_unit_within_groups(backend, lazy):
    other, sites = rng.normal(GRADES / 3).round(), QUERIES % 2
    convert = pytest.importorskip("dask.array").from_array if lazy else lambda scores, _: scores
    models = {"a": convert(SCORES, 99), "b": other}
    result = gm.compare(GRADES, models, METRICS, queries=QUERIES, by=sites, baseline="b")
    table = result.metrics
    assert table["value"][(table["model"] == "a") & (table["group"] == 1)] == approximate_reference(
        GRADES, rows=sites == 1
    )
    differences = np.subtract(
        *(
            compute_reference_by_query(GRADES, scores, 0 * WEIGHTS + 1)[0]
            for scores in (SCORES, other)
        )
    )
    ratios = result.tests["standard_error"] / (
        differences.std(axis=0, ddof=1) / np.sqrt(len(differences))
    )
    assert ((ratios > 0.99) & (ratios < 1.3)).all()


def test_bootstrap_resamples_queries(backend):
    influence, bootstrap = (
        gm.compare(GRADES, SCORES, METRICS, queries=QUERIES, n_resamples=n).metrics
        for n in (0, 128)
    )
    np.testing.assert_allclose(bootstrap["standard_error"], influence["standard_error"], rtol=0.2)


def test_invalid_query_input_raises():
    with pytest.raises(ValueError, match="within one cluster"):
        gm.compare(GRADES, SCORES, "ndcg", queries=QUERIES, clusters=np.arange(len(QUERIES)) % 9)
    with pytest.raises(ValueError, match=r"grades from 0 up, but has -100\S* at row 1"):
        gm.evaluate([2, -100], [0.1, 0.2], "ndcg", queries=[0, 0])
    with pytest.raises(ValueError, match="pass task='multiclass'"):
        gm.evaluate([0, 1, 2], np.eye(3), queries=[0, 0, 1])
    with pytest.raises(ValueError, match="needs queries"):
        gm.Evaluator("ndcg").update([0, 1], [0.1, 0.2])
    (evaluator := gm.Evaluator("precision@1")).update([0, 1], [0.1, 0.2])
    with pytest.raises(ValueError, match="all batches have queries"):
        evaluator.update([0, 1], [0.1, 0.2], queries=[0, 0])


def test_evaluator_with_queries_rounds_the_threshold_to_bfloat16(backend):
    scores = np.array([0.7, 0.2, 0.7, 0.1], pytest.importorskip("ml_dtypes").bfloat16)
    evaluator = gm.Evaluator(["recall", "mrr"], threshold=0.7)
    evaluator.update([1, 0, 1, 0], scores, queries=[0, 0, 1, 1])
    assert dict(evaluator.compute()) == {"recall": 1, "mrr": 1}
