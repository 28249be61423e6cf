"""The main GPU calls stay within their numbers of launches, sorts and synchronizations."""

import numpy as np
import pytest

import gpumetrics as gm
from tests.device import needs_emulator
from tests.emulator import record
from tests.samples import softmax

rng = np.random.default_rng(0)
ROW_COUNT = 9000
INPUT = {
    "y": rng.random(ROW_COUNT) < 0.3,
    "scores": rng.random(ROW_COUNT, np.float32),
    "models": rng.random((ROW_COUNT, 3), np.float32),
    "classes": rng.integers(0, 6, ROW_COUNT),
    "probabilities": softmax(rng.normal(size=(ROW_COUNT, 6))).astype(np.float32),
}


def evaluate_in_three_batches(y, scores, **_):
    evaluator = gm.Evaluator("roc_auc", curves=False)
    for start in range(0, ROW_COUNT, ROW_COUNT // 3):
        evaluator.update(y[start : start + ROW_COUNT // 3], scores[start : start + ROW_COUNT // 3])
    evaluator.compute()


# Each call, with its maximum launches, CuPy sorts and synchronizations.
CALLS = {
    "evaluate": (lambda y, scores, **_: gm.evaluate(y, scores), 8, 1, 5),
    "one-vs-rest": (
        lambda classes, probabilities, **_: gm.roc_auc_score(
            classes, probabilities, multi_class="ovr"
        ),
        *(13, 0, 4),
    ),
    "multiclass": (
        lambda classes, probabilities, **_: gm.evaluate(classes, probabilities),
        21,
        0,
        11,
    ),
    "DeLong": (lambda y, models, **_: gm.compare(y, models, "roc_auc", curves=False), 49, 0, 12),
    "compare": (lambda y, models, **_: gm.compare(y, models), 73, 0, 30),
    "groups": (lambda y, scores, classes, **_: gm.compare(y, scores, by=classes), 55, 0, 17),
    "bootstrap": (
        lambda y, scores, **_: gm.compare(y, scores, "average_precision", n_resamples=3),
        *(22, 0, 8),
    ),
    "batches": (evaluate_in_three_batches, 6, 1, 5),
}


@needs_emulator
@pytest.mark.parametrize(
    ("call", "max_launches", "max_sorts", "max_syncs"), CALLS.values(), ids=CALLS
)
def test_gpu_call_stays_within_operation_limits(cupy, call, max_launches, max_sorts, max_syncs):
    arrays = {name: cupy.asarray(array) for name, array in INPUT.items()}
    gm.roc_auc_score(arrays["y"], arrays["scores"])  # The first call also probes the device.
    with record() as activity:
        call(**arrays)
    assert 0 < len(activity.launches) <= max_launches
    assert activity.sorts <= max_sorts
    assert activity.synchronizations <= max_syncs
