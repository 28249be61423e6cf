"""Uploads read the caller's host memory before they return, and do not wait for the stream."""

import threading

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends import dispatch
from gpumetrics.backends.cpu.threads import single_threaded
from gpumetrics.backends.cuda import transfer, tuning
from tests.device import allocate_pinned_array, needs_emulator, needs_gpu
from tests.emulator import record

BATCH_COUNT = 4
BUSY_CYCLES = 2_000_000_000  # About one second.
LOGIT_OPTIONS = {"metrics": ["accuracy", "log_loss"], "from_logits": True}


def create_batches(task, row_count):
    """Return the labels, scores and weights of all batches, and the options that evaluate them."""
    rng, shape = np.random.default_rng(0), (BATCH_COUNT, row_count)
    if task == "binary":
        scores, options = rng.random(shape, np.float32), {"metrics": ["accuracy", "log_loss"]}
        labels = (rng.random(shape) < scores).astype(np.int64)
    else:
        scores, options = rng.standard_normal((*shape, 3), np.float32), LOGIT_OPTIONS
        labels = (scores + rng.random(scores.shape)).argmax(axis=2)
    return (labels, scores, rng.random(shape)), options


def compute_expected_values(batches, options):
    labels, scores, weights = map(np.concatenate, batches)
    evaluation = gm.evaluate(labels, scores, sample_weight=weights, backend="cpu", **options)
    return pytest.approx(dict(evaluation))


@pytest.fixture
def small_staging_buffers(monkeypatch):
    """Makes an upload of a few kilobytes use several staging buffers and threads."""
    monkeypatch.setattr(transfer, "MAX_PAGEABLE_BYTES", 0)
    monkeypatch.setattr(tuning, "MIN_PARALLEL_UPLOAD_BYTES", 1)
    monkeypatch.setattr(tuning, "STAGING_BUFFER_BYTES", 1000)


@needs_emulator
@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("row_count", [50, 9000])
@pytest.mark.parametrize("defer_checks", [True, False])
def test_pinned_arrays_may_be_overwritten_after_update(cupy, task, row_count, defer_checks):
    batches, options = create_batches(task, row_count)
    evaluator = gm.Evaluator(**options, defer_checks=defer_checks, backend="cuda")
    pinned_arrays = [allocate_pinned_array(argument[0]) for argument in batches]
    assert gm.backend_info().cuda_available  # The device probe synchronizes.
    with record() as activity:
        for batch in zip(*batches, strict=True):
            for pinned, values in zip(pinned_arrays, batch, strict=True):
                pinned[...] = values
            evaluator.update(*pinned_arrays)
    assert dict(evaluator.compute()) == compute_expected_values(batches, options)
    assert (activity.synchronizations == 0) == defer_checks


@needs_gpu
@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("row_count", [50, 100_000, 1_200_000])
@pytest.mark.parametrize("is_side_stream", [False, True])
def test_pinned_tensors_may_be_overwritten_while_stream_is_busy(
    cupy, monkeypatch, task, row_count, is_side_stream
):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(tuning, "MAX_CACHED_POOL_BYTES", 2**40)  # Trimming the pool synchronizes.
    batches, options = create_batches(task, row_count)
    labels, scores, weights = map(torch.from_numpy, batches)
    scores = scores.cuda()
    pinned_labels, pinned_weights = labels[0].pin_memory(), weights[0].pin_memory()
    # The first pass compiles kernels and fills the memory pools, either of which may synchronize.
    for _ in range(2):
        evaluator = gm.Evaluator(**options, defer_checks=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)  # On the default stream, which CuPy uses.
        with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
            for index in range(BATCH_COUNT):
                pinned_labels.copy_(labels[index])
                pinned_weights.copy_(weights[index])
                evaluator.update(pinned_labels, scores[index], pinned_weights)
        is_stream_busy = not torch.cuda.default_stream().query()
        assert dict(evaluator.compute()) == compute_expected_values(batches, options)
    assert is_stream_busy


@pytest.mark.parametrize("shape", [(1001, 3), (3, 1001), (2, 3, 301)])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-2], np.s_[:, 1], np.s_[:, ::2]])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_staged_upload_copies_any_layout(cupy, small_staging_buffers, shape, index, is_transposed):
    source = allocate_pinned_array(np.random.default_rng(0).random(shape))
    source = (source.T if is_transposed else source)[index]
    expected = source.copy()
    with dispatch.select_backend("cuda") as backend:
        uploaded = backend.to_backend_array(source)
        source[...] = 0
        np.testing.assert_array_equal(uploaded.get(), expected)


@needs_emulator
def test_staging_memory_is_bounded(cupy, small_staging_buffers, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_IN_FLIGHT_BYTES", 3000)
    source = np.arange(1250.0)  # Ten staging buffers.
    with dispatch.select_backend("cuda") as backend:
        with record() as activity, single_threaded():
            uploaded = backend.to_backend_array(source)
        np.testing.assert_array_equal(uploaded.get(), source)
    assert activity.synchronizations == 7


def test_upload_on_per_thread_stream_uses_calling_thread(cupy, small_staging_buffers, monkeypatch):
    stream, thread_ids = cupy.cuda.get_current_stream(), set()
    allocate = cupy.cuda.alloc_pinned_memory

    def allocate_and_record_thread(size):
        thread_ids.add(threading.get_ident())
        return allocate(size)

    source = np.arange(100_000.0)
    with dispatch.select_backend("cuda") as backend:
        monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", allocate_and_record_thread)
        monkeypatch.setattr(cupy.cuda.runtime, "streamPerThread", stream.ptr)
        np.testing.assert_array_equal(backend.to_backend_array(source).get(), source)
    assert thread_ids == {threading.get_ident()}
