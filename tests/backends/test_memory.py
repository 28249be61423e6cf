"""Input that is larger than the GPU's free memory."""

import inspect

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends import dispatch
from tests.agreement import assert_same
from tests.device import needs_gpu
from tests.samples import softmax

ROW_COUNT, FREE_BYTES = 60_000, 4096 * dispatch.DEVICE_BYTES_PER_ELEMENT
rng = np.random.default_rng(0)
Y_TRUE, Y_SCORE, WEIGHTS = (
    rng.random(ROW_COUNT) < 0.3,
    rng.random(ROW_COUNT, np.float32).round(4),
    rng.random(ROW_COUNT),
)
CALLS = {
    "AUC": lambda **options: gm.roc_auc_score(Y_TRUE, Y_SCORE, **options),
    "curve": lambda **options: gm.roc_curve(Y_TRUE, Y_SCORE, **options),
    "weights": lambda **options: dict(
        gm.evaluate(Y_TRUE, Y_SCORE, sample_weight=WEIGHTS, **options)
    ),
    "classes": lambda **options: gm.average_precision_score(
        np.arange(ROW_COUNT // 3) % 3, softmax(Y_SCORE.reshape(-1, 3)), average=None, **options
    ),
    "compare": lambda **options: gm.compare(
        Y_TRUE, {"a": Y_SCORE}, "ks", confidence=None, **options
    ).metrics["value"],
}


@pytest.fixture
def limit_allocations(cupy, monkeypatch):
    """Return a function that sets the maximum allocation. The GPU still reports `FREE_BYTES`."""
    assert gm.backend_info().cuda_available
    monkeypatch.setattr(dispatch, "MIN_UPLOAD_ELEMENTS", 1000)
    monkeypatch.setattr(dispatch, "MIN_EFFICIENT_CHUNK_ELEMENTS", 4096)
    monkeypatch.setattr(
        "gpumetrics.backends.cuda.backend.CudaBackend.free_bytes", lambda _: FREE_BYTES
    )
    empty, sizes = cupy.empty, []

    def set_limit(max_bytes):
        def allocate(shape, dtype=float):
            sizes.append(np.prod(shape) * np.dtype(dtype).itemsize)
            if sizes[-1] > max_bytes:
                raise MemoryError(f"Out of memory allocating {sizes[-1]} bytes")
            return empty(shape, dtype)

        monkeypatch.setattr(cupy, "empty", allocate)
        return sizes

    return set_limit


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_large_host_input_is_sorted_in_chunks(limit_allocations, call, name):
    allocations = limit_allocations(4096 * 8)
    assert_same(call(backend=name), call(backend="cpu"))
    assert len(allocations) > ROW_COUNT // 4096


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_exhausted_gpu_falls_back_only_in_auto_mode(limit_allocations, call):
    limit_allocations(100)
    with pytest.warns(RuntimeWarning, match="finishes on the CPU"):
        assert_same(call(), call(backend="cpu"))
    with pytest.raises(gm.DeviceMemoryError, match=r"ran out of memory.*backend='cpu'"):
        call(backend="cuda")


def test_auto_uses_chunks_only_if_they_are_efficient(limit_allocations, monkeypatch):
    assert gm.evaluate(Y_TRUE, Y_SCORE).backend == "cuda"
    assert gm.evaluate(Y_TRUE, Y_SCORE.astype(float)).backend == "cpu"
    monkeypatch.setattr(dispatch, "MIN_EFFICIENT_CHUNK_ELEMENTS", 4097)
    assert gm.evaluate(Y_TRUE, Y_SCORE).backend == "cpu"


def test_device_input_falls_back_to_cpu(cupy, limit_allocations):
    y_true, y_score = cupy.asarray(Y_TRUE), cupy.asarray(Y_SCORE)
    evaluator = gm.Evaluator()
    evaluator.update(y_true, y_score)
    limit_allocations(1000)
    for call in (evaluator.compute, lambda: gm.evaluate(y_true, y_score)):
        with pytest.warns(RuntimeWarning, match="finishes on the CPU"):
            assert call()["roc_auc"] == gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cpu")


def test_functions_with_backend_parameter_have_fallback():
    functions = [value for value in map(vars(gm).get, gm.__all__) if inspect.isfunction(value)]
    unwrapped = [f for f in functions if not hasattr(f, "__wrapped__")]
    assert not [f for f in unwrapped if "backend" in inspect.signature(f).parameters]


@needs_gpu
@pytest.mark.parametrize("megabytes", [1, 24, 44])
def test_memory_pool_limit_triggers_fallback(cupy, megabytes):
    """The limits are exceeded by the upload, by the keys and inside the sort."""
    y_true, y_score = np.resize(Y_TRUE, 4_000_000), rng.random(4_000_000, np.float32)
    expected, pool = gm.roc_auc_score(y_true, y_score, backend="cpu"), cupy.cuda.MemoryPool()
    pool.set_limit(megabytes * 2**20)
    with cupy.cuda.using_allocator(pool.malloc):
        with pytest.warns(RuntimeWarning, match="finishes on the CPU"):
            assert gm.roc_auc_score(y_true, y_score) == expected
        with pytest.raises(gm.DeviceMemoryError):
            gm.roc_auc_score(y_true, y_score, backend="cuda")
    assert gm.roc_auc_score(y_true, y_score, backend="cuda") == expected
