"""A batch of any dtype or tensor layout gives the expected value, or an error that names it."""

import ml_dtypes
import numpy as np
import pytest

import gpumetrics as gm
from tests.device import needs_gpu

Y_TRUE, Y_SCORE = np.array([0, 1, 0, 1]), np.array([0, 4, 2, 1])
EXPECTED_AUC = 0.75
SUPPORTED_DTYPES = [
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
]

parametrize_mode = pytest.mark.parametrize("defer_checks", [False, True])
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_gpu)]
)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_batch_is_rejected(y_score, dtype_name, defer_checks):
    """The error comes from `update`, and leaves the evaluator usable."""
    evaluator = gm.Evaluator("roc_auc", defer_checks=defer_checks)
    with pytest.raises(ValueError, match=rf"y_score .*{dtype_name}"):
        evaluator.update(Y_TRUE, y_score)
    evaluator.update(Y_TRUE, Y_SCORE / 4)
    assert evaluator.compute()["roc_auc"] == EXPECTED_AUC


@parametrize_mode
@pytest.mark.parametrize(
    "dtype", [np.complex64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_unsupported_array_dtype_is_rejected(backend, dtype, defer_checks):
    assert_batch_is_rejected(Y_SCORE.astype(dtype), np.dtype(dtype).name, defer_checks)


@parametrize_mode
def test_complex_device_array_is_rejected(cupy, defer_checks):
    assert_batch_is_rejected(cupy.asarray(Y_SCORE.astype(np.complex64)), "complex64", defer_checks)


@parametrize_mode
@parametrize_device
@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch warns about some of these dtypes.
@pytest.mark.parametrize(
    "dtype_name",
    ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "complex32", "complex64", "quint8"],
)
def test_unsupported_tensor_dtype_is_rejected(backend, torch, device, dtype_name, defer_checks):
    y_score, dtype = torch.tensor(Y_SCORE, device=device).float(), getattr(torch, dtype_name)
    if dtype_name == "quint8":
        y_score = torch.quantize_per_tensor(y_score, 1.0, 0, dtype)
    else:
        y_score = y_score.to(dtype)
    assert_batch_is_rejected(y_score, dtype_name, defer_checks)


@parametrize_mode
@parametrize_device
@pytest.mark.parametrize("dtype_name", SUPPORTED_DTYPES)
def test_supported_tensor_dtype_gives_expected_value(
    backend, torch, device, dtype_name, defer_checks
):
    dtype = getattr(torch, dtype_name)
    evaluator = gm.Evaluator("roc_auc", task="binary", defer_checks=defer_checks)
    evaluator.update(*(torch.tensor(values).to(dtype).to(device) for values in (Y_TRUE, Y_SCORE)))
    assert evaluator.compute()["roc_auc"] == EXPECTED_AUC


@parametrize_mode
@parametrize_device
@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
@pytest.mark.parametrize("layout_name", ["sparse_coo", "sparse_csr"])
def test_sparse_tensor_gives_expected_value(backend, torch, device, layout_name, defer_checks):
    evaluator = gm.Evaluator("roc_auc", defer_checks=defer_checks)
    tensors = (torch.tensor(values[:, None], device=device) for values in (Y_TRUE, Y_SCORE / 4))
    evaluator.update(*(tensor.to_sparse(layout=getattr(torch, layout_name)) for tensor in tensors))
    assert evaluator.compute()["roc_auc"] == EXPECTED_AUC
