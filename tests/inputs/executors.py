"""The executors of `tests.api.executors`, plus evaluators that reduce or defer every batch."""

import functools
import pickle

import numpy as np
import pytest

import gpumetrics as gm
from tests.api.executors import SOURCES


def evaluate_in_batches(y_true, y_score, *, step, **options):
    """Pass up to eight batches, first to last if `step` is 1 and last to first if it is -1."""
    evaluator = gm.Evaluator(max_thresholds=10**6, **options)
    y_true, y_score = np.asarray(y_true), np.asarray(y_score)
    for indices in np.array_split(np.arange(len(y_true)), 8)[::step]:
        batch_evaluator = evaluator.emptied()
        batch_evaluator.update(y_true[indices], y_score[indices])
        evaluator.merge(pickle.loads(pickle.dumps(batch_evaluator)))  # Pickling reduces the rows.
    return evaluator.compute()


ALL_EXECUTORS = SOURCES | {
    "reversed batches": functools.partial(evaluate_in_batches, step=-1),
    "deferred batches": functools.partial(evaluate_in_batches, step=1, defer_checks=True),
}
all_executors = pytest.mark.parametrize("evaluate", ALL_EXECUTORS.values(), ids=ALL_EXECUTORS)
