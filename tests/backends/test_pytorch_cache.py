"""Memory in PyTorch's cache counts as free, and allocations can obtain it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends import dispatch
from gpumetrics.backends.cuda import session
from tests.device import needs_emulator
from tests.emulator import memory, record

pytestmark = needs_emulator

GIB = 2**30
rng = np.random.default_rng(0)
Y_TRUE, Y_SCORE = rng.random(20_000) < 0.3, rng.random(20_000, np.float32)
EXPECTED_AUC = gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cpu")


class FakePytorchCuda:
    """Replaces `torch.cuda`. Until its cache is emptied, the GPU has no free memory."""

    class OutOfMemoryError(RuntimeError):
        pass

    def __init__(self):
        self.backend_name, self.has_context, self.is_cache_empty = "native", True, False
        self.private_pools = {}

    def is_initialized(self):
        return self.has_context

    def get_allocator_backend(self):
        return self.backend_name

    def memory_stats_as_nested_dict(self, device):
        assert (device, self.backend_name) == (0, "native")
        sizes = {"reserved_bytes": 8, "active_bytes": 2, "inactive_split_bytes": 1}
        statistics = {key: {"all": {"current": size * GIB}} for key, size in sizes.items()}
        return statistics | {"reserved_bytes_by_private_pools": self.private_pools}

    def empty_cache(self):
        self.is_cache_empty = True


@pytest.fixture
def pytorch_cuda(cupy, monkeypatch):
    def allocate(size):
        if not fake_cuda.is_cache_empty:
            raise MemoryError(f"Out of memory allocating {size} bytes")

    assert gm.backend_info().cuda_available
    fake_cuda = FakePytorchCuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=fake_cuda))
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (0, 8 * GIB))
    monkeypatch.setattr(memory.DEFAULT_POOL, "malloc", allocate)
    return fake_cuda


def get_free_bytes(*inputs):
    with dispatch.select_backend("cuda", *inputs) as backend:
        return backend.free_bytes()


def test_full_gpu_empties_pytorch_cache_and_sorts_once(pytorch_cuda):
    with record() as activity:
        assert gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cuda") == EXPECTED_AUC
    assert (pytorch_cuda.is_cache_empty, activity.sorts) == (True, 1)


def test_pytorch_cache_is_kept_if_allocations_succeed(pytorch_cuda, monkeypatch):
    monkeypatch.setattr(memory.DEFAULT_POOL, "malloc", lambda size: None)
    assert gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cuda") == EXPECTED_AUC
    assert not pytorch_cuda.is_cache_empty


@pytest.mark.parametrize(
    ("attributes", "expected_gib"),
    [
        ({}, 5),
        ({"private_pools": {(0, 1): {"all": {"current": 3 * GIB}}}}, 2),
        ({"has_context": False}, 0),
        ({"backend_name": "pluggable"}, 0),
    ],
)
def test_free_memory_includes_releasable_cache(pytorch_cuda, attributes, expected_gib):
    vars(pytorch_cuda).update(attributes)
    assert get_free_bytes() == expected_gib * GIB


def test_free_memory_depends_on_allocator(cupy, pytorch_cuda):
    with cupy.cuda.using_allocator(session.allocate_from_pytorch):
        assert get_free_bytes() == 6 * GIB
    with cupy.cuda.using_allocator(lambda size: None):
        assert get_free_bytes() == 0


def test_pytorch_allocation_is_retried_after_emptying_cupy_pool(pytorch_cuda, monkeypatch):
    calls = []

    def fail_allocation(size, **options):
        calls.append("allocate")
        raise pytorch_cuda.OutOfMemoryError

    vars(sys.modules["torch"]).update(empty=fail_allocation, uint8=None)
    monkeypatch.setattr(memory.DEFAULT_POOL, "free_all_blocks", lambda: calls.append("free"))
    with pytest.raises(MemoryError, match="1,073,741,824 bytes"):
        session.allocate_from_pytorch(GIB)
    assert calls == ["allocate", "free", "allocate"]
