"""Tests that need all of a GPU: input beyond 2^31 rows, and memory that PyTorch's cache fills."""

from fractions import Fraction

import numpy as np
import pytest

import gpumetrics as gm
from tests.backends.test_pytorch_cache import get_free_bytes
from tests.device import needs_gpu

pytestmark = [pytest.mark.huge, needs_gpu]

PERIOD = 1_000_003
REPEATS = 2**31 // PERIOD + 50

rng = np.random.default_rng(0)
Y_TRUE = rng.random(PERIOD) < 0.3
Y_SCORE = (rng.normal(size=PERIOD) + Y_TRUE).astype(np.float32)


@pytest.fixture
def repeat_on_device(cupy):
    """Repeating every row changes no rate, so the CPU's result on one period is expected."""
    yield lambda array: cupy.tile(cupy.asarray(array), REPEATS)
    cupy.get_default_memory_pool().free_all_blocks()


def test_ranking_metrics_match_cpu_beyond_int32_rows(repeat_on_device):
    y_true, y_score = repeat_on_device(Y_TRUE), repeat_on_device(Y_SCORE)
    assert gm.roc_auc_score(y_true, y_score) == gm.roc_auc_score(Y_TRUE, Y_SCORE, backend="cpu")
    expected = gm.average_precision_score(Y_TRUE, Y_SCORE, backend="cpu")
    assert gm.average_precision_score(y_true, y_score) == pytest.approx(expected, abs=1e-12)
    curves = zip(gm.roc_curve(y_true, y_score), gm.roc_curve(Y_TRUE, Y_SCORE), strict=True)
    for actual, expected in curves:
        np.testing.assert_array_equal(actual.get(), expected)


def test_roc_auc_is_exact_with_tie_beyond_int32_rows(repeat_on_device):
    y_true, y_score = repeat_on_device(Y_TRUE), repeat_on_device(np.zeros(PERIOD, np.float16))
    y_true[-1], y_score[-1] = True, 1
    positives = int(Y_TRUE.sum()) * REPEATS + (not Y_TRUE[-1])
    assert gm.roc_auc_score(y_true, y_score) == float(Fraction(positives + 1, 2 * positives))


@pytest.mark.parametrize("class_count", [2, 1000])
def test_confusion_counts_exceed_int32(repeat_on_device, class_count):
    y_true, y_pred = (rng.integers(0, class_count, (2, PERIOD)) * (Y_SCORE > 3)).astype(np.int16)
    expected = gm.confusion_matrix(y_true, y_pred) * REPEATS
    assert expected[0, 0] > 2**31
    np.testing.assert_array_equal(
        gm.confusion_matrix(repeat_on_device(y_true), repeat_on_device(y_pred)).get(), expected
    )


def test_nan_in_last_row_is_rejected(repeat_on_device):
    y_score = repeat_on_device(Y_SCORE)
    y_score[-1] = np.nan
    with pytest.raises(ValueError, match=f"at row {PERIOD * REPEATS - 1}"):
        gm.roc_auc_score(repeat_on_device(Y_TRUE), y_score)


@pytest.fixture
def torch(cupy):
    torch = pytest.importorskip("torch")
    yield torch
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("source", ["host", "cupy", "torch", "torch_side_stream"])
def test_evaluation_uses_memory_that_pytorch_caches(cupy, torch, source):
    y_score = torch.rand(100_000_000, device="cuda")
    inputs = [torch.rand_like(y_score) < y_score, y_score]
    if source == "host":
        inputs = [tensor.cpu().numpy() for tensor in inputs]
    elif source == "cupy":
        inputs = [cupy.from_dlpack(tensor) for tensor in inputs]
    expected = gm.average_precision_score(*inputs, backend="cuda")  # This loads the kernels.
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()

    # The sort needs 800 MB. The driver is left with 256 MiB, and PyTorch's cache has the rest.
    cached_bytes = torch.cuda.mem_get_info()[0] - 2**28
    torch.empty(cached_bytes, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] <= 2**28
    with torch.cuda.stream(torch.cuda.Stream() if source == "torch_side_stream" else None):
        assert get_free_bytes(inputs[1]) >= cached_bytes
        actual = gm.average_precision_score(*inputs, backend="cuda")
    assert actual == pytest.approx(expected, rel=1e-12)
    assert (torch.cuda.memory_reserved() >= cached_bytes) == (source == "torch")
