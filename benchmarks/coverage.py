"""How often 95% intervals cover the truth, and how often equal models are called different.

Usage: python -m benchmarks.coverage [--samples N] [--resamples N] [--each-metric] [DESIGN ...]

Each design draws rows, and two equally good models for them. The truth is the first model's value
on a very large draw. The exit status is 1 if a figure misses its limit by more than the
simulation's own error.
"""

import argparse
import functools
import math
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import special

import gpumetrics as gm
from gpumetrics.backends.cpu.threads import single_threaded

MIN_COVERAGE, MAX_FALSE_ALARMS = 0.92, 0.075

DECISIONS = ["accuracy", "balanced_accuracy", "precision", "recall", "f1", "mcc", "kappa"]
OF_SCORES = ["roc_auc", "average_precision", "ks", "break_even"]
OF_PROBABILITIES = ["log_loss", "normalized_entropy", "brier", "calibration_error"]
USUAL = [*OF_SCORES, *OF_PROBABILITIES, *DECISIONS, "specificity", "npv", "jaccard"]
OF_CLASSES = [*USUAL, "top_2_accuracy", "f1_weighted", "roc_auc_micro", "calibration_ratio"]
OPERATING_POINTS = [
    *("recall@fpr=0.05", "recall@precision=0.5", "precision@recall=0.6", "fpr@recall=0.8"),
    *("precision@10%", "recall@20%", "lift@10%", "roc_auc@fpr=0.1"),
]
AT_A_CUT = [
    *(*OPERATING_POINTS, "ks", "break_even"),
    *("recall@fpr=0.1", "recall@precision=0.7", "precision@recall=0.8", "fpr@recall=0.9"),
]
TO_DECIDE_WITH = [
    *OPERATING_POINTS,
    *("cost@fp=1,fn=5", "net_benefit@threshold=0.1"),
    *("calibration_ratio", "calibration_slope", "calibration_intercept"),
    gm.Metric.from_counts("profit", lambda tp, fp, fn, tn: (5 * tp - fp) / (tp + fp + fn + tn)),
    gm.Metric.from_rows("absolute_error", lambda y, p: abs(y - p), lower_is_better=True),
]
BINARY = [*USUAL, *TO_DECIDE_WITH]
OF_QUERIES = [
    "ndcg",
    "ndcg@5",
    "mrr",
    "hit_rate@3",
    "map",
    "precision@3",
    "recall@3",
    "group_roc_auc",
]
MACRO = ["roc_auc", "average_precision", "balanced_accuracy", "recall"]


class Design(NamedTuple):
    draw: functools.partial  # of a generator, and of how many times the usual size to draw
    metrics: list
    rows: int = 1000  # about how many one draw has
    threshold: float | None = 0.25


def draw_binary(
    rng, scale, rows, positive_rate=0.1, area=0.85, spread=0.0, positives=None, clusters=None
):
    """Calibrated probabilities of two models whose errors have a correlation of 0.64."""
    options, shift, rows = {}, 0, rows * scale
    odds = np.full(rows, special.logit(positive_rate))
    if clusters:
        count, inequality = clusters
        sizes = rng.lognormal(0, inequality, count * scale)
        codes = options["clusters"] = rng.choice(len(sizes), rows, p=sizes / sizes.sum())
        odds += rng.normal(0, 0.5, len(sizes))[codes]
        shift = rng.normal(0, 0.25, (len(sizes), 2))[codes]
    if spread:
        options["sample_weight"] = rng.lognormal(0, spread, rows)
        options["weight_type"] = "sampling"
    y_true = rng.random(rows) < special.expit(odds)
    if positives:
        y_true = np.arange(rows) < positives * scale
    gap = math.sqrt(2) * special.ndtri(area)
    noise = 0.8 * rng.normal(size=(rows, 1)) + 0.6 * rng.normal(size=(rows, 2))
    logits = gap * (gap * (y_true[:, None] - 0.5) + noise + shift) + special.logit(positive_rate)
    return y_true, special.expit(logits).T, options


def draw_tied(rng, scale, rows, steps):
    """Whole scores, with this many steps to a standard deviation."""
    y_true = rng.random(rows * scale) < 0.3
    return y_true, (steps * (1.3 * y_true + rng.normal(size=(2, len(y_true))))).round(), {}


def draw_multiclass(rng, scale, sizes, clusters=0, are_fixed=False):
    fractions, rows, options = np.divide(sizes, sum(sizes)), sum(sizes) * scale, {}
    y_true = rng.choice(len(sizes), rows, p=fractions)
    if are_fixed:
        y_true = np.arange(len(sizes)).repeat(np.multiply(sizes, scale))
    noise = 0.8 * rng.normal(size=(rows, len(sizes))) + 0.6 * rng.normal(size=(2, rows, len(sizes)))
    if clusters:
        codes = options["clusters"] = rng.integers(0, clusters * scale, rows)
        noise += rng.normal(0, 0.25, (2, clusters * scale, len(sizes)))[:, codes]
    logits = 2 * (2 * np.eye(len(sizes))[y_true] + noise) + (0 if are_fixed else np.log(fractions))
    return y_true, special.softmax(logits, axis=-1), options


def draw_multilabel(rng, scale, rows, positives):
    y_true = rng.permuted(np.arange(rows * scale)[:, None] < np.multiply(positives, scale), axis=0)
    noise = 0.8 * rng.normal(size=y_true.shape) + 0.6 * rng.normal(size=(2, *y_true.shape))
    return y_true, special.expit(2 * (2 * (y_true - 0.5) + noise) - 1), {}


def draw_users(rng, scale, count, size):
    y_true, models, _ = draw_binary(rng, scale, count * size, positive_rate=0.25)
    return y_true, models, {"by": np.arange(len(y_true)) // size}


def draw_queries(rng, scale, count, per_user=0):
    """Queries of 2 to 20 rows with grades of 0 to 3. Some are harder, and each suits one model."""
    sizes = rng.integers(2, 21, count * scale)
    queries = np.arange(len(sizes)).repeat(sizes)
    grades = rng.choice(4, len(queries), p=[0.75, 0.12, 0.08, 0.05])
    options, owners = {"queries": queries}, queries // (per_user or 1)
    if per_user:
        options["clusters"] = owners
    skills = rng.lognormal(-0.5, 0.4, (2, owners[-1] + 1))[:, owners]
    noise = 0.8 * rng.normal(size=len(queries)) + 0.6 * rng.normal(size=skills.shape)
    return grades, special.expit(skills * grades + noise).round(2), options


def draw_runs(rng, scale, rows, runs):
    """Each run's own quality varies more than the rows make it."""
    y_true = rng.random(rows * min(scale, 20)) < 0.3
    shared = 0.8 * rng.normal(size=len(y_true))

    def run():
        gap = 1.5 + rng.normal(0, 0.15)
        return special.expit(gap * y_true + shared + 0.6 * rng.normal(size=len(y_true)) - 1.5)

    counts = [runs, runs] if scale == 1 else [2000, 1]
    return y_true, [gm.Runs([run() for _ in range(count)]) for count in counts], {}


def draw_cross_validation(rng, scale, rows, folds):
    """Least squares on either of two equally useful sets of features, fitted for each fold."""
    y_true, codes = rng.random(rows * scale) < 0.5, np.arange(rows * scale) % (folds * scale)
    features = rng.normal(size=(2, len(y_true), 10)) + 0.35 * (y_true[:, None] - 0.5)
    scores = np.empty((2, len(y_true)))
    for fold in range(folds * scale):
        study = np.arange(fold // folds, len(y_true), scale)
        is_held = np.arange(rows) % folds == fold % folds
        codes[study[is_held]] = fold
        for model_scores, table in zip(scores, features[:, study], strict=True):
            fit = np.linalg.lstsq(table[~is_held], y_true[study[~is_held]] - 0.5)[0]
            model_scores[study[is_held]] = special.expit(4 * table[is_held] @ fit)
    return y_true, scores, {"folds": codes}


def create_design(draw, metrics=BINARY, threshold=0.25, **options):
    rows = options.get("rows") or sum(options.get("sizes", [1000]))
    return Design(functools.partial(draw, **options), metrics, rows, threshold)


DESIGNS = {
    "200 rows": create_design(draw_binary, rows=200),
    "10,000 rows": create_design(draw_binary, rows=10_000),
    "1,000 rows, lognormal weights": create_design(draw_binary, rows=1000, spread=1),
    "20 equal clusters": create_design(draw_binary, rows=2000, clusters=(20, 0)),
    "20 unequal clusters": create_design(draw_binary, rows=2000, clusters=(20, 1)),
    "200 clusters": create_design(draw_binary, rows=4000, clusters=(200, 0.5)),
    "6 clusters": create_design(draw_binary, rows=1200, clusters=(6, 0)),
    "5 positives": create_design(draw_binary, rows=100, positive_rate=0.05, positives=5),
    "AUC 0.99, 20 positives": create_design(draw_binary, rows=200, area=0.99, positives=20),
    "8 distinct scores": create_design(draw_tied, AT_A_CUT, rows=600, steps=1),
    "15 distinct scores": create_design(draw_tied, AT_A_CUT, rows=600, steps=2),
    "40 distinct scores": create_design(draw_tied, AT_A_CUT, rows=6000, steps=5),
    "few rows flagged": create_design(draw_binary, DECISIONS, threshold=0.8, rows=1000, spread=0.5),
    "5 classes": create_design(draw_multiclass, OF_CLASSES, None, sizes=[200, 120, 80, 60, 40]),
    "5 classes, 20 clusters": create_design(
        draw_multiclass, OF_CLASSES, None, sizes=[200] * 5, clusters=20
    ),
    **{
        f"a class of {rows}": create_design(
            draw_multiclass, MACRO, None, sizes=[200] * 3 + [rows], are_fixed=True
        )
        for rows in (1, 2, 5)
    },
    "6 labels, some rare": create_design(
        draw_multilabel,
        [*MACRO, "f1_micro", "accuracy", "log_loss"],
        rows=400,
        positives=[150, 80, 40, 10, 4, 2],
    ),
    "group AUC of 200 users": create_design(draw_users, ["group_roc_auc"], count=200, size=5),
    "group AUC of 4 markets": create_design(draw_users, ["group_roc_auc"], count=4, size=250),
    "50 queries": create_design(draw_queries, OF_QUERIES, count=50),
    "200 queries of 20 users": create_design(draw_queries, OF_QUERIES, count=200, per_user=10),
    "5 runs each": create_design(draw_runs, ["roc_auc", "f1", "log_loss"], rows=2000, runs=5),
    "10 folds": create_design(
        draw_cross_validation, ["roc_auc", "accuracy", "log_loss"], 0.5, rows=400, folds=10
    ),
}


def run_comparison(name, seed, scale=1, **options):
    simulation = DESIGNS[name]
    y_true, (a, b), drawn = simulation.draw(np.random.default_rng(seed), scale)
    models = {"a": a, "b": b} if scale == 1 else {"a": a}
    options |= {"threshold": simulation.threshold, "curves": False, "seed": seed, "backend": "cpu"}
    return gm.compare(y_true, models, simulation.metrics, **drawn, **options)


def get_first_model_column(result, column):
    table = result.metrics
    return table[column][(table["model"] == "a") & np.equal(table["by"], None)]


def run_samples(name, resamples, seeds):
    with single_threaded():
        results = [
            run_comparison(name, seed, baseline="b", n_resamples=resamples) for seed in seeds
        ]
    ends = [[get_first_model_column(result, end) for result in results] for end in ("low", "high")]
    return np.array([*ends, [result.tests["p_value"] for result in results]])


class Rates(NamedTuple):
    """Each is by metric, and of the samples that gave an answer."""

    coverage: np.ndarray
    false_alarms: np.ndarray
    withheld: np.ndarray  # the share of samples with no interval


def simulate_design(name, samples, resamples=0, rows_of_truth=2_000_000, map_function=map):
    scale = rows_of_truth // DESIGNS[name].rows // (10 if "folds" in name else 1)
    truth = get_first_model_column(run_comparison(name, 10**9, scale, confidence=None), "value")
    batches = np.array_split(np.arange(samples), 8)
    samples_by_batch = map_function(
        functools.partial(run_samples, name, resamples), [array.tolist() for array in batches]
    )
    low, high, p_values = np.concatenate(list(samples_by_batch), axis=1)
    interval_counts, tested = (
        np.maximum((~np.isnan(array)).sum(axis=0), 1) for array in (low, p_values)
    )
    missed = ((truth < low) | (truth > high)).sum(axis=0)
    return Rates(
        1 - missed / interval_counts,
        (p_values < 0.05).sum(axis=0) / tested,
        1 - interval_counts / samples,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help="a part of its name")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--resamples", type=int, default=0, help="to try the bootstrap")
    parser.add_argument("--each-metric", action="store_true")
    options = parser.parse_args()
    slack, is_honest = 2 * math.sqrt(0.075 * 0.925 / options.samples), True
    print("| Design | Metrics | Coverage | False alarms, at most |\n|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for name, simulation in DESIGNS.items():
            is_chosen = not options.designs or any(fragment in name for fragment in options.designs)
            if not is_chosen or (options.resamples and "folds" in name):
                continue
            rates = simulate_design(name, options.samples, options.resamples, map_function=pool.map)
            low, high, alarms = rates.coverage.min(), rates.coverage.max(), rates.false_alarms.max()
            print(
                f"| {name} | {len(simulation.metrics)} | {low:.1%} to {high:.1%} | {alarms:.1%} |",
                flush=True,
            )
            is_honest &= low >= MIN_COVERAGE - slack and alarms <= MAX_FALSE_ALARMS + slack
            for metric, *fractions in zip(simulation.metrics, *rates, strict=True):
                if (
                    options.each_metric
                    or fractions[0] < MIN_COVERAGE
                    or fractions[1] > MAX_FALSE_ALARMS
                ):
                    print(
                        "    {}: covers {:.1%}, alarms {:.1%}, withheld {:.1%}".format(
                            metric, *fractions
                        )
                    )
    raise SystemExit(not is_honest)


if __name__ == "__main__":
    main()
