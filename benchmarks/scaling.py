"""What ten times the models, classes, groups, queries or batches cost, in time and memory.

Run it as `python -m benchmarks.scaling`.
"""

import functools
import itertools

import numpy as np

import gpumetrics as gm
from benchmarks.sweep import measure_peak_bytes, measure_seconds
from benchmarks.sweep_cases import generate_binary, generate_class_scores, generate_labels

rng = np.random.default_rng(0)


def scale_models(count, runs=False, **options):
    y_true, _ = generate_binary(rng, 5000)
    scores = rng.random((count, 5000), np.float32)
    models = {
        str(n): gm.Runs([model_scores, model_scores[::-1]]) if runs else model_scores
        for n, model_scores in enumerate(scores)
    }
    return functools.partial(gm.compare, y_true, models, **options)


def scale_classes(count, function):
    y_true, scores = generate_class_scores(rng, 6000 * count, count)
    predictions = scores if function is gm.evaluate else {"a": scores, "b": scores[::-1]}
    return functools.partial(function, y_true, predictions)


def scale_units(count, name, metrics=None):
    """Each group, cluster or query has 30 rows."""
    y_true, scores = generate_binary(rng, 30 * count)
    rows = {name: rng.permutation(len(y_true)) % count}
    return functools.partial(gm.compare, y_true, {"a": scores, "b": scores[::-1]}, metrics, **rows)


def scale_batches(
    count, make=generate_binary, metrics=None, computes=False, queries=False, **options
):
    y_true, predictions = make(rng, 64 * count)

    def run():
        evaluator = gm.Evaluator(metrics, **options)
        for start in range(0, len(y_true), 64):
            rows, query_ids = slice(start, start + 64), np.full(64, start) if queries else None
            evaluator.update(y_true[rows], predictions[rows], queries=query_ids)
            if computes:
                evaluator.compute()
        evaluator.compute()

    return run


FEW, MANY = (3, 30, 300, 3000), (30, 300, 3000, 30_000)
CASES = {
    "models": (FEW, scale_models),
    "models, with a baseline": (FEW, functools.partial(scale_models, baseline="0")),
    "models of two runs": (FEW[:3], functools.partial(scale_models, runs=True)),
    "classes, evaluate": (FEW, functools.partial(scale_classes, function=gm.evaluate)),
    "classes, compare": (FEW, functools.partial(scale_classes, function=gm.compare)),
    "groups": (MANY, functools.partial(scale_units, name="by")),
    "clusters": (MANY, functools.partial(scale_units, name="clusters")),
    "folds": (FEW, functools.partial(scale_units, name="folds")),
    "queries": (MANY, functools.partial(scale_units, name="queries", metrics=["ndcg", "mrr"])),
    "batches": (MANY, scale_batches),
    "deferred batches": (MANY, functools.partial(scale_batches, defer_checks=True)),
    "batches with queries": (MANY, functools.partial(scale_batches, metrics="mrr", queries=True)),
    "batches of 1,000 classes, each computed": (
        FEW,
        functools.partial(
            scale_batches,
            make=functools.partial(generate_labels, classes=1000),
            metrics="f1",
            computes=True,
        ),
    ),
}


def main():
    with gm.use_backend("cpu"):
        for name, (counts, make) in CASES.items():
            costs = [
                (measure_seconds(call), measure_peak_bytes(call)) for call in map(make, counts)
            ]
            steps = [
                f"{b[0] / a[0]:.0f}x, {b[1] / a[1]:.0f}x" for a, b in itertools.pairwise(costs)
            ]
            last = f"{costs[-1][0]:.2f} s and {costs[-1][1] / 1e6:.0f} MB at {counts[-1]:,}"
            print(f"{name}: {'; '.join(steps)}; {last}", flush=True)


if __name__ == "__main__":
    main()
