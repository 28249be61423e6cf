"""`Evaluator(defer_checks=True)`, and the launches and transfers of streaming on the GPU."""

import functools
import pickle

import ml_dtypes
import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.engine.streaming import buffers
from tests.device import needs_emulator
from tests.emulator import record

rng = np.random.default_rng(2)
Y, SCORES = rng.random((6, 50)) < 0.4, rng.random((6, 50), np.float32)
CLASSES, LOGITS = rng.integers(0, 40, (6, 50)), rng.standard_normal((6, 50, 40), np.float32)
CASES = {
    "binary": (Y, SCORES, ["roc_auc"], {}),
    "logit summaries": (
        CLASSES,
        LOGITS,
        ["f1", "top_5_accuracy", "log_loss"],
        {"from_logits": True},
    ),
    "ranked": (CLASSES, LOGITS, ["roc_auc"], {"from_logits": True, "ignore_index": -100}),
}
parametrize_cases = pytest.mark.parametrize(
    ("y", "scores", "metrics", "options"), CASES.values(), ids=CASES
)


def evaluate_concatenated(y, scores, metrics, options):
    return dict(gm.evaluate(np.concatenate(y), np.concatenate(scores), metrics, **options))


@parametrize_cases
def test_invalid_batch_is_reported_later_and_only_it_is_dropped(
    backend, y, scores, metrics, options
):
    evaluator, corrupted = gm.Evaluator(metrics, **options, defer_checks=True), scores.copy()
    corrupted[2, 7] = np.nan
    for batch in zip(y, corrupted, strict=True):
        evaluator.update(*batch)
    with pytest.raises(ValueError, match=r"batch 2\b.*NaN.* row 7\b"):
        evaluator.compute()
    valid_indices = [0, 1, 3, 4, 5]
    expected = evaluate_concatenated(y[valid_indices], scores[valid_indices], metrics, options)
    assert dict(evaluator.compute()) == pytest.approx(expected)


def test_out_of_range_label_is_reported_with_batch_and_row(backend):
    evaluator = gm.Evaluator("accuracy", from_logits=True, defer_checks=True)
    evaluator.update(CLASSES[0], LOGITS[0])
    evaluator.update(np.where(np.arange(50) == 3, -100, CLASSES[1]), LOGITS[1])
    with pytest.raises(ValueError, match=r"batch 1\b.*row 3\b.*ignore_index"):
        evaluator.compute()


@parametrize_cases
def test_update_copies_arrays_that_caller_reuses(backend, monkeypatch, y, scores, metrics, options):
    monkeypatch.setattr(buffers, "MAX_PENDING_BYTES", 2 * scores[0].nbytes)
    evaluator = gm.Evaluator(metrics, **options, defer_checks=True)
    y_buffer, score_buffer = y[0].copy(), scores[0].copy()
    for y_buffer[:], score_buffer[:] in zip(y, scores, strict=True):
        evaluator.update(y_buffer, score_buffer)
    result = pickle.loads(pickle.dumps(evaluator)).compute()
    assert dict(result) == pytest.approx(evaluate_concatenated(y, scores, metrics, options))


@needs_emulator
@parametrize_cases
def test_update_never_synchronizes_and_launches_at_most_twice(cupy, y, scores, metrics, options):
    evaluator = gm.Evaluator(metrics, **options, defer_checks=True)
    gm.roc_auc_score(cupy.asarray(Y[0]), cupy.asarray(SCORES[0]))  # This probes the device.
    for batch in zip(y, scores, strict=True):
        on_device = list(map(cupy.asarray, batch))
        with record() as activity:
            evaluator.update(*on_device)
        assert (activity.synchronizations, activity.sorts) == (0, 0)
        assert 1 <= len(activity.launches) <= 2
    assert dict(evaluator.compute()) == pytest.approx(
        evaluate_concatenated(y, scores, metrics, options)
    )


@needs_emulator
@pytest.mark.slow
def test_scores_of_many_classes_stay_on_gpu(cupy):
    metrics = ["accuracy", "top_5_accuracy", "f1", "roc_auc"]
    evaluator = gm.Evaluator(metrics, from_logits=True, defer_checks=True, curves=False)
    with record() as activity:
        for _ in range(8):
            logits = rng.standard_normal((256, 1000), np.float32)
            evaluator.update(cupy.asarray(rng.integers(0, 1000, 256)), cupy.asarray(logits))
        evaluator.compute()
    # Sums by class, and the confusion matrix's nonzero elements: 0.7 MB at most for 50,000 rows.
    assert activity.bytes_to_host < 100 * 1000 + 12 * 8 * 256


@needs_emulator
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("weights", [None, rng.random(99_999)], ids=["unweighted", "weighted"])
def test_16_bit_scores_are_counted_and_not_sorted(cupy, dtype, weights):
    y, scores = rng.random(99_999) < 0.3, rng.uniform(0.2, 1, 99_999).astype(dtype)
    compute_auc = functools.partial(gm.roc_auc_score, y, sample_weight=weights)
    expected = pytest.approx(
        compute_auc(scores.astype(np.float64) + 1e-3, backend="cpu"), abs=1e-12
    )
    assert compute_auc(scores, backend="cpu") == expected
    with record() as activity:
        assert compute_auc(scores, backend="cuda") == expected
    assert (activity.launches[-1], activity.sorts) == ("count_keys", 0)


@needs_emulator
def test_billion_float32_scores_are_not_chunked_on_80_gb_gpu(cupy, monkeypatch):
    cuda = "gpumetrics.backends.cuda.backend.CudaBackend"
    monkeypatch.setattr(f"{cuda}.free_bytes", lambda _: 79 * 10**9)
    rows = [np.broadcast_to(np.zeros(1, dtype), 10**9) for dtype in (np.float32, np.int64)]
    assert type(select_backend("auto", *rows, needs_sort=True)).__name__ == "CudaBackend"


def test_state_of_16_bit_scores_stops_growing(backend):
    evaluator, sizes = gm.Evaluator("roc_auc"), []
    for _ in range(4):
        evaluator.update(rng.random(300_000) < 0.3, (1 + rng.random(300_000)).astype(np.float16))
        sizes.append(len(pickle.dumps(evaluator)))
    assert sizes[-1] < 1.5 * sizes[1] < 100_000
