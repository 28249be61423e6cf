"""Model comparison on the NumPy backend, beside what one would use instead."""

import timeit

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import data, peers

WITH_CURVES = "with curves"


def compare(contender, *arguments, **options):
    return gm.compare(*arguments, curves=contender == WITH_CURVES, backend="cpu", **options)


def fast_delong(y_true, matrix):
    """Sun and Xu's algorithm: each pair's |z|, from three rankings of each model."""
    rankdata = pytest.importorskip("scipy.stats").rankdata
    positives, negatives = matrix[y_true].T, matrix[~y_true].T
    m, n = positives.shape[1], negatives.shape[1]
    together = rankdata(np.hstack([positives, negatives]), axis=1)
    wins = (together[:, :m] - rankdata(positives, axis=1)) / n
    losses = (together[:, m:] - rankdata(negatives, axis=1)) / m
    covariance, areas = np.cov(wins) / m + np.cov(losses) / n, wins.mean(axis=1)
    a, b = np.triu_indices(len(areas), 1)
    variances = covariance[a, a] + covariance[b, b] - 2 * covariance[a, b]
    return abs(areas[a] - areas[b]) / np.sqrt(variances)


@pytest.mark.parametrize("contender", ["gpumetrics", WITH_CURVES, "scors"])
def test_many_models(race, contender):
    y_true, matrix = data.generate_models(10**5, 300)

    def areas():
        if contender == "scors":
            return sorted(
                peers.import_scors().roc_auc(y_true, column.copy()) for column in matrix.T
            )
        return sorted(
            compare(contender, y_true, matrix, "roc_auc", confidence=None).metrics["value"]
        )

    race("AUC of 300 models x 100,000 rows", contender, areas)


@pytest.mark.parametrize("contender", ["gpumetrics", WITH_CURVES, "SciPy rankdata"])
def test_delong(race, contender):
    y_true, matrix = data.generate_models(10**6, 12)

    def statistics():
        if contender == "SciPy rankdata":
            return np.sort(fast_delong(y_true, matrix.astype(float)))
        return np.sort(abs(compare(contender, y_true, matrix, "roc_auc").tests["statistic"]))

    race("DeLong, 12 models x 1M rows", contender, statistics, tolerance=1e-5)


@pytest.mark.parametrize("contender", ["gpumetrics", WITH_CURVES, "rapidstats"])
def test_bootstrap(race, contender):
    y_true, y_score, _ = data.generate_binary(10**5)

    def interval():
        if contender == "rapidstats":
            rapidstats = peers.import_compiled_peer("rapidstats")
            bootstrap = rapidstats.Bootstrap(400, method="percentile", sampling_method="poisson")
            return bootstrap.average_precision(*peers.to_series(y_true, y_score))[::2]
        table = compare(contender, y_true, y_score, "average_precision", n_resamples=400).metrics
        return table["low"][0], table["high"][0]

    race("400 resamples of average precision, 100,000 rows", contender, interval, tolerance=1e-2)


@pytest.mark.parametrize("contender", ["gpumetrics", "Polars"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_groups(race, dtype, contender):
    y_true, y_score, _ = data.generate_binary(4 * 10**6, dtype)
    groups = np.random.default_rng(1).integers(0, 40_000, len(y_true))
    if contender == "gpumetrics":
        areas = lambda: gm.grouped_roc_auc_score(y_true, y_score, groups, average=None)[1]  # noqa: E731
    else:
        pl = pytest.importorskip("polars")
        frame, y = pl.DataFrame({"y": y_true, "s": y_score, "g": groups}), pl.col("y")
        p = y.sum().cast(pl.Float64)
        area = (pl.col("s").rank().filter(y).sum() - p * (p + 1) / 2) / (p * (pl.len() - p))
        areas = lambda: frame.group_by("g").agg(area).sort("g")["s"].to_numpy()  # noqa: E731
    race(f"AUC of 40,000 groups, 4M {dtype}", contender, areas)


def _with_clusters(rng, rows):
    return {"sample_weight": rng.random(rows), "clusters": rng.integers(0, 50_000, rows)}


IN_SORTS = {
    "12 models x 1M rows": (10**6, 12, lambda rng, rows: {}),
    "12 models x 1M rows, weights and 50,000 clusters": (10**6, 12, _with_clusters),
    "12 models x 1M rows, 20 groups and a baseline": (
        *(10**6, 12),
        lambda rng, rows: {"by": rng.integers(0, 20, rows), "baseline": 0},
    ),
    "300 models x 100,000 rows": (10**5, 300, lambda rng, rows: {}),
    "300 models x 100,000 rows, roc_auc": (10**5, 300, lambda rng, rows: {"metrics": "roc_auc"}),
}


@pytest.mark.parametrize("work", IN_SORTS)
def test_defaults_beside_one_sort(race, remark, work):
    rows, count, make_options = IN_SORTS[work]
    y_true, matrix = data.generate_models(rows, count)
    options, columns = make_options(np.random.default_rng(1), rows), matrix.T.copy()
    sort = np.median(timeit.repeat(lambda: np.sort(columns), number=1, repeat=9))
    seconds = race(work, "gpumetrics", lambda: gm.compare(y_true, matrix, **options) and None)
    remark(work, f"in {seconds / sort:.1f} sorts")
