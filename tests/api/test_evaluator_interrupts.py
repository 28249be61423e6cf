"""A KeyboardInterrupt at any line leaves an evaluator in its state before or after the call."""

import contextlib
import itertools
import pickle
import sys

import numpy as np
import pytest

import gpumetrics as gm

rng = np.random.default_rng(0)


def run_with_interrupt(call, at_line):
    """Raise KeyboardInterrupt after `at_line` lines of the library. Return whether it fired."""
    line_counter = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("gpumetrics"):
            return None
        if event == "line" and next(line_counter) == at_line:
            raise KeyboardInterrupt
        return trace

    previous_trace = sys.gettrace()
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(previous_trace)
    return next(line_counter) > at_line


def create_batch(row_count, *, scores):
    y_true = rng.random(row_count) < 0.4
    return y_true, rng.integers(0, 9, row_count) / 10 if scores else rng.random(row_count) < 0.5


def summarize_state(evaluator):
    result = evaluator.compute()
    return result.rows, dict(result), result.confusion_matrix.tolist()


@pytest.mark.parametrize("method", ["update", "compute", "merge"])
@pytest.mark.parametrize(
    ("scores", "max_thresholds"),
    [(True, None), (True, 4), (False, None)],
    ids=["scores", "quantized", "labels"],
)
@pytest.mark.slow
def test_interrupted_call_is_atomic(method, scores, max_thresholds):
    first, pending = create_batch(50, scores=scores), create_batch(20, scores=scores)
    last = create_batch(
        2**18 if method == "update" else 30, scores=scores
    )  # Enough to fill the buffer.
    evaluator = gm.Evaluator("roc_auc", max_thresholds=max_thresholds, curves=False, backend="cpu")
    evaluator.update(*first)
    pickled = pickle.dumps(evaluator)

    def prepare_call():
        evaluator, other = pickle.loads(pickled), pickle.loads(pickled)
        evaluator.update(*pending)
        other.update(*last if method == "merge" else pending)
        arguments = {"update": last, "compute": (), "merge": (other,)}[method]
        return evaluator, lambda: getattr(evaluator, method)(*arguments)

    before, (evaluator, call) = summarize_state(prepare_call()[0]), prepare_call()
    call()
    after = summarize_state(evaluator)
    for line in itertools.count(0, 7 if method == "update" else 3):
        evaluator, call = prepare_call()
        if not run_with_interrupt(call, line):
            break
        assert summarize_state(evaluator) in (before, after), line
    assert line > 30
