"""Concurrent use of one `Evaluator` from several threads."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpumetrics as gm

BATCH_SIZE, BATCH_COUNT, THREAD_COUNT = 100, 40, 4
rng = np.random.default_rng(0)
Y_TRUE, Y_SCORE = rng.random(BATCH_SIZE) < 0.4, rng.random(BATCH_SIZE)
METRICS = ["roc_auc", "f1"]


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_concurrently(*functions):
    def call_repeatedly(function):
        for _ in range(BATCH_COUNT):
            function()

    with ThreadPoolExecutor(len(functions)) as executor:
        list(executor.map(call_repeatedly, functions))


def create_evaluator(**options):
    evaluator = gm.Evaluator(METRICS, curves=False, backend="cpu", **options)
    evaluator.update(Y_TRUE, Y_SCORE)
    return evaluator


def count_batches(evaluator):
    """Assert that `evaluator` holds only complete copies of the batch, and return their count."""
    result = evaluator.compute()
    assert dict(result) == pytest.approx(dict(gm.evaluate(Y_TRUE, Y_SCORE, METRICS)))
    assert result.confusion_matrix.sum() == result.rows
    return result.rows / BATCH_SIZE


READERS = {
    "compute": lambda evaluator: evaluator,
    "copy": copy.copy,
    "pickle": lambda evaluator: pickle.loads(pickle.dumps(evaluator)),
    "merge": lambda evaluator: evaluator.emptied().merge(evaluator),
}


@pytest.mark.parametrize("defer_checks", [False, True])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_concurrent_updates_keep_all_rows(reader, defer_checks):
    evaluator = create_evaluator(defer_checks=defer_checks)
    updates = [lambda: evaluator.update(Y_TRUE, Y_SCORE)] * THREAD_COUNT
    run_concurrently(*updates, lambda: count_batches(reader(evaluator)))
    assert count_batches(evaluator) == 1 + THREAD_COUNT * BATCH_COUNT


def test_concurrent_merges_keep_all_rows():
    evaluator, other = create_evaluator(), create_evaluator(defer_checks=True)
    run_concurrently(
        *[lambda: evaluator.merge(other), lambda: evaluator.update(Y_TRUE, Y_SCORE)] * 2
    )
    assert count_batches(evaluator) == 1 + 4 * BATCH_COUNT


def test_opposite_merges_do_not_deadlock():
    first, second = gm.Evaluator(METRICS), gm.Evaluator(METRICS)
    run_concurrently(lambda: first.merge(second), lambda: second.merge(first))
    first.update(Y_TRUE, Y_SCORE)
    assert count_batches(first) == 1


@pytest.mark.parametrize("defer_checks", [False, True])
def test_reset_during_updates_discards_earlier_rows(defer_checks):
    evaluator = create_evaluator(defer_checks=defer_checks)

    def reset_and_check():
        evaluator.update(Y_TRUE, 1 - Y_SCORE)
        evaluator.reset()
        evaluator.update(Y_TRUE, Y_SCORE)
        assert count_batches(evaluator) >= 1

    run_concurrently(*[lambda: evaluator.update(Y_TRUE, Y_SCORE)] * THREAD_COUNT, reset_and_check)
