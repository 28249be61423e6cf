"""The CUDA backend with other libraries and other GPUs: shared memory, streams and errors."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends import dispatch
from gpumetrics.backends.cuda import tuning
from tests.device import needs_emulator, needs_gpu
from tests.emulator import devices, record

rng = np.random.default_rng(0)
Y_TRUE, Y_SCORE = rng.random(999) < 0.3, rng.random(999, np.float32)
EXPECTED_AUC = gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cpu")
OUT_OF_MEMORY_MESSAGES = [
    "cudaErrorMemoryAllocation: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY: out of memory",
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUBLAS_STATUS_ALLOC_FAILED",
]


class DlpackArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class CudaInterfaceArray:
    """An array that has only `__cuda_array_interface__`, like those of Numba and cuDF."""

    def __init__(self, array, **overrides):
        self.array, interface = array, getattr(array, "__cuda_array_interface__", None)
        emulated = {"data": (array.data.ptr, False), "device_values": getattr(array, "_values", 0)}
        self.__cuda_array_interface__ = (interface or emulated) | overrides


@pytest.fixture
def torch(cupy):
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_cuda_array_interface_is_supported_without_dlpack(cupy, name):
    y_true, y_score = (CudaInterfaceArray(cupy.asarray(array)) for array in (Y_TRUE, Y_SCORE))
    result = gm.evaluate(y_true, y_score, backend=name)
    assert (result["roc_auc"], result.backend) == (EXPECTED_AUC, "cpu" if name == "cpu" else "cuda")
    with pytest.raises(ValueError, match="y_score has missing values"):
        gm.roc_auc_score(y_true, CudaInterfaceArray(y_score.array, mask=y_true), backend=name)


@needs_gpu
def test_numba_arrays_are_supported(cupy):
    cuda = pytest.importorskip("numba.cuda")
    assert gm.roc_auc_score(cuda.to_device(Y_TRUE), cuda.to_device(Y_SCORE)) == EXPECTED_AUC


@pytest.mark.parametrize("message", OUT_OF_MEMORY_MESSAGES)
@pytest.mark.parametrize("is_first_call", [True, False])
def test_each_out_of_memory_message_triggers_fallback(cupy, monkeypatch, message, is_first_call):
    def raise_error(*arguments):
        raise RuntimeError(message)

    y_score = cupy.asarray(Y_SCORE)
    assert gm.roc_auc_score(Y_TRUE, y_score) == EXPECTED_AUC
    if is_first_call:
        dispatch._diagnose_cuda.cache_clear()
    with monkeypatch.context() as patched:
        patched.setattr("gpumetrics.backends.cuda.launch.KernelSpecialization.launch", raise_error)
        with pytest.warns(RuntimeWarning, match="finishes on the CPU"):
            assert gm.roc_auc_score(Y_TRUE, y_score) == EXPECTED_AUC
        with pytest.raises(gm.DeviceMemoryError):
            gm.roc_auc_score(Y_TRUE, y_score, backend="cuda")
    assert gm.evaluate(Y_TRUE, y_score).backend == "cuda"


@needs_emulator
def test_pool_memory_is_released_unless_input_is_cupy(cupy, monkeypatch):
    freed = []
    pool = SimpleNamespace(free_bytes=lambda: 2**30, free_all_blocks=lambda: freed.append(True))
    y_score = cupy.asarray(Y_SCORE)
    gm.roc_auc_score(Y_TRUE, y_score)  # The first call also probes the device.
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    for scores, expected_count in [(y_score, 0), (DlpackArray(y_score), 1), (Y_SCORE, 2)]:
        gm.roc_auc_score(Y_TRUE, scores, backend="cuda")
        assert len(freed) == expected_count


@needs_gpu
@pytest.mark.parametrize("source", ["host", "PyTorch", "PyTorch on a side stream"])
def test_scratch_memory_remains_available_to_pytorch(cupy, torch, source):
    row_count, pool = 50_000_000, cupy.get_default_memory_pool()
    y_score, weights = torch.rand((2, row_count), device="cuda")
    y_true = weights < 0.3
    inputs = [a.cpu().numpy() if source == "host" else a for a in (y_true, y_score, weights)]
    torch.cuda.synchronize()
    pool.free_all_blocks()
    before = pool.total_bytes(), torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream() if "side" in source else None):
        for function in (gm.roc_auc_score, gm.evaluate):
            function(*inputs[:2], sample_weight=inputs[2], backend="cuda")
            assert pool.total_bytes() - before[0] <= tuning.MAX_CACHED_POOL_BYTES
            assert torch.cuda.memory_allocated() == before[1]


@needs_gpu
@pytest.mark.parametrize("megabytes", [0, 300])
def test_pytorch_memory_limit_triggers_fallback(torch, megabytes):
    """The limits are exceeded by the keys, and inside CuPy's sort."""
    y_score = torch.rand(50_000_000, device="cuda")
    y_true = torch.rand_like(y_score) < y_score
    expected = gm.average_precision_score(y_true, y_score)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + megabytes * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(RuntimeWarning, match="finishes on the CPU"):
            assert gm.average_precision_score(y_true, y_score) == pytest.approx(expected, 1e-12)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
def test_side_stream_waits_for_copy_before_overwriting_batch(cupy, torch):
    batch, stream = torch.ones(4096, device="cuda"), torch.cuda.Stream()
    with dispatch.select_backend(None, batch) as backend:
        (buffer := backend.create_row_buffer()).append(backend.from_foreign_array(batch, 0))
    torch.cuda._sleep(200_000_000)  # Delays the next copy, which uses the default stream.
    with torch.cuda.stream(stream):
        with dispatch.select_backend(None, batch) as backend:
            buffer.append(backend.from_foreign_array(batch, 0))
        batch.zero_()
    assert buffer.arrays[0].get().tolist() == [1] * 8192


@needs_gpu
def test_used_device_has_context(cupy):
    from gpumetrics.backends.cuda.transfer import has_context

    assert has_context(cupy.zeros(1).device.id)


def run_in_new_thread(function):
    """Return the result of `function` on a new thread, whose current device is GPU 0."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def upload_to_gpu_1(cupy, monkeypatch):
    def upload(array):
        return run_in_new_thread(lambda: (devices.setDevice(1), cupy.asarray(array))[1])

    monkeypatch.setattr(devices, "started", set())
    is_started = devices.started.__contains__
    monkeypatch.setattr("gpumetrics.backends.cuda.transfer.has_context", is_started)
    return upload


@needs_emulator
@pytest.mark.parametrize("started", [set(), {0}])
def test_call_does_not_initialize_other_gpus(upload_to_gpu_1, started):
    devices.started.update(started)
    y_score = DlpackArray(upload_to_gpu_1(Y_SCORE))
    after = run_in_new_thread(
        lambda: (gm.roc_auc_score(Y_TRUE, y_score, backend="auto"), devices.getDevice())
    )
    assert after == (EXPECTED_AUC, 0 if started else 1)
    assert devices.started == started | {1}


@needs_emulator
def test_peer_copy_waits_for_source_device(cupy, upload_to_gpu_1):
    devices.started.add(0)
    with record() as activity:
        assert gm.roc_auc_score(cupy.asarray(Y_TRUE), upload_to_gpu_1(Y_SCORE)) == EXPECTED_AUC
    assert activity.between_devices == ["GPU 1 waits for GPU 0", "GPU 1 copies from GPU 0"]
