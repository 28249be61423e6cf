"""Adapters that evaluate the same rows through each entry point, and return values by metric."""

import functools
import pickle

import numpy as np
import pytest

import gpumetrics as gm


def in_partitions(value, partition_size):
    if hasattr(value, "iloc"):
        return pytest.importorskip("dask.dataframe").from_pandas(value, chunksize=partition_size)
    return pytest.importorskip("dask.array").from_array(np.asarray(value), partition_size)


def _iterate_batches(*arguments):
    size = len(arguments[0]) // 3 + 1
    for start in range(0, len(arguments[0]), size):
        yield [argument[start : start + size] for argument in arguments]


def _evaluate_with_compare(y_true, y_score, metrics=None, **options):
    table = gm.compare(y_true, {"model": y_score}, metrics, **options).metrics
    return dict(zip(table["metric"], table["value"], strict=True))


def _evaluate_in_batches(y_true, y_score, **options):
    evaluator = gm.Evaluator(**options)
    for batch in _iterate_batches(y_true, y_score):
        evaluator.update(*batch)
    return evaluator.compute()


def _evaluate_with_merge(y_true, y_score, **options):
    """Merge one evaluator per batch. `max_thresholds` forces even a few rows to be reduced."""
    evaluators = []
    for batch in _iterate_batches(y_true, y_score):
        evaluator = gm.Evaluator(max_thresholds=10**6, **options)
        evaluator.update(*batch)
        evaluators.append(pickle.loads(pickle.dumps(evaluator)))
    return functools.reduce(gm.Evaluator.merge, evaluators).compute()


def _evaluate_with_dask(y_true, y_score, **options):
    size = len(y_true) // 3 + 1
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        return gm.evaluate(in_partitions(y_true, size), in_partitions(y_score, size), **options)


SOURCES = {
    "arrays": gm.evaluate,
    "compare": _evaluate_with_compare,
    "batches": _evaluate_in_batches,
    "merged": _evaluate_with_merge,
    "Dask": _evaluate_with_dask,
}
every_source = pytest.mark.parametrize("evaluate", SOURCES.values(), ids=SOURCES)
