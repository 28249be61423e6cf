"""Ranking within queries, operating points and scikit-learn's last functions, on the CPU."""

import functools

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from benchmarks import data


@functools.cache
def search_log(rows=4 * 10**6, queries=100_000):
    rng = np.random.default_rng(0)
    grades = rng.choice(4, rows, p=[0.7, 0.15, 0.1, 0.05])
    return grades, rng.normal(grades / 2).astype(np.float32), rng.integers(0, queries, rows)


def ndcg_by_polars(grades, scores, queries):
    pl = pytest.importorskip("polars")
    frame, grade = (
        pl.DataFrame({"grade": grades, "score": scores, "query": queries}),
        pl.col("grade"),
    )

    def dcg(gains):
        return (gains / (pl.int_range(gains.len()) + 2).log(2)).sum()

    predicted_order, best = (
        grade.sort_by("score", descending=True).head(10),
        grade.sort(descending=True).head(10),
    )
    ndcg = (dcg(predicted_order) / dcg(best)).alias("ndcg")
    return lambda: frame.group_by("query").agg(ndcg)["ndcg"].drop_nans().mean()


def ndcg_by_torchmetrics(grades, scores, queries):
    torch, retrieval = pytest.importorskip("torch"), pytest.importorskip("torchmetrics.retrieval")
    metric = retrieval.RetrievalNormalizedDCG(top_k=10, empty_target_action="skip")
    metric.update(*map(torch.from_numpy, (scores, grades, queries)))
    return lambda: setattr(metric, "_computed", None) or metric.compute().item()


def ndcg_by_ranx(grades, scores, queries):
    """Only its evaluation is timed, and not the making of its dictionaries."""
    ranx, relevant, run = pytest.importorskip("ranx"), {}, {}
    for row, (grade, score, query) in enumerate(
        zip(*(column.tolist() for column in (grades, scores, queries.astype(str))), strict=True)
    ):
        run.setdefault(query, {})[str(row)] = score
        if grade:
            relevant.setdefault(query, {})[str(row)] = grade
    qrels, run = ranx.Qrels(relevant), ranx.Run({query: run[query] for query in relevant})
    ranx.evaluate(qrels, run, "ndcg@10")  # It compiles.
    return lambda: ranx.evaluate(qrels, run, "ndcg@10")


def ndcg_by_gpumetrics(grades, scores, queries):
    return lambda: gm.evaluate(grades, scores, "ndcg@10", queries=queries)["ndcg@10"]


@pytest.mark.filterwarnings("ignore:unsafe cast")  # From compiling ranx.
@pytest.mark.parametrize("contender", ["gpumetrics", "Polars", "ranx", "torchmetrics"])
def test_ndcg(race, contender):
    call = globals()[f"ndcg_by_{contender.lower()}"](*search_log())
    race("NDCG@10 of 4M rows in 100,000 queries", contender, call)


FIVE_POINTS = [
    *("recall@fpr=0.001", "recall@fpr=0.01", "recall@precision=0.9"),
    *("precision@recall=0.8", "fpr@recall=0.95"),
]


@pytest.mark.parametrize("contender", ["gpumetrics", "roc_auc and average_precision"])
@pytest.mark.parametrize("rows", [10**5, 10**6, 10**7])
def test_operating_points(race, rows, contender):
    y_true, y_score, _ = data.generate_binary(rows)
    metrics = ["roc_auc", *(FIVE_POINTS if contender == "gpumetrics" else ["average_precision"])]
    call = lambda: gm.evaluate(y_true, y_score, metrics)["roc_auc"]  # noqa: E731
    race(f"roc_auc and five operating points, {data.format_size(rows)}", contender, call)


def of_matrices(rows):
    rng = np.random.default_rng(0)
    grades = rng.choice(3, (rows, 20), p=[0.7, 0.2, 0.1])
    return grades, rng.normal(grades).astype(np.float32)


def of_labels(rows):
    grades, scores = of_matrices(rows)
    return grades > 0, scores


INPUTS = {
    "ndcg_score": lambda _: of_matrices(50_000),
    "dcg_score": lambda _: of_matrices(50_000),
    "coverage_error": lambda _: of_labels(200_000),
    "label_ranking_average_precision_score": lambda _: of_labels(10_000),
    "label_ranking_loss": lambda _: of_labels(50_000),
    "hinge_loss": lambda _: data.generate_binary(4 * 10**6, scale="logits")[:2],
    "hinge_loss, 10 classes": lambda _: data.generate_multiclass(10**6, 10),
    "d2_log_loss_score": lambda _: data.generate_binary(4 * 10**6)[:2],
    "d2_brier_score": lambda _: data.generate_binary(4 * 10**6)[:2],
    "metric_at_thresholds": lambda library: (*data.generate_binary(1000)[:2], library.f1_score),
}


@pytest.mark.parametrize("contender", ["gpumetrics", "scikit-learn"])
@pytest.mark.parametrize("work", INPUTS)
def test_functions(race, work, contender):
    library = gm if contender == "gpumetrics" else sklearn.metrics
    arguments = INPUTS[work](library)
    call = functools.partial(getattr(library, work.partition(",")[0]), *arguments)
    race(f"{work}, {' x '.join(map(data.format_size, arguments[1].shape))}", contender, call)
