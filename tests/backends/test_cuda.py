"""The CUDA backend's guarantees besides values: result devices, launches and synchronizations."""

import re

import numpy as np
import pytest

import gpumetrics as gm
from tests.backends.specializations import list_specializations
from tests.device import needs_emulator, needs_gpu
from tests.emulator import record
from tests.samples import softmax

rng = np.random.default_rng(0)
ROW_COUNT = 50_000
Y_TRUE, Y_SCORE, WEIGHTS = (
    rng.random(ROW_COUNT) < 0.3,
    rng.random(ROW_COUNT, np.float32),
    rng.random(ROW_COUNT),
)


@needs_emulator
@pytest.mark.parametrize(
    ("function", "weighted", "max_launches", "max_sorts", "max_synchronizations"),
    [
        (gm.roc_auc_score, False, 3, 1, 2),
        (gm.roc_auc_score, True, 14, 0, 2),
        (gm.average_precision_score, False, 6, 1, 2),
        (gm.roc_curve, False, 6, 1, 5),
        (gm.confusion_matrix, False, 1, 0, 1),
        (gm.confusion_matrix, True, 2, 0, 2),
        (gm.f1_score, False, 1, 0, 1),
    ],
)
def test_work_per_call_is_bounded(
    cupy, function, weighted, max_launches, max_sorts, max_synchronizations
):
    """`max_sorts` counts CuPy's sorts. Each pass of the radix sort is two launches."""
    is_ranking_metric = function not in (gm.confusion_matrix, gm.f1_score)
    predictions = Y_SCORE if is_ranking_metric else Y_SCORE > 0.5
    arguments = cupy.asarray(Y_TRUE), cupy.asarray(predictions)
    weights = cupy.asarray(WEIGHTS) if weighted else None
    function(*arguments, sample_weight=weights)  # The first call also probes the device.
    with record() as activity:
        function(*arguments, sample_weight=weights)
    assert 0 < len(activity.launches) <= max_launches
    assert activity.sorts <= max_sorts
    assert activity.synchronizations <= max_synchronizations
    assert activity.bytes_to_host <= (200 if is_ranking_metric else 100 * 100 * 8 + 8)


@needs_emulator
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (gm.roc_auc_score, {"multi_class": "ovr"}),
        (gm.roc_auc_score, {"multi_class": "ovo"}),
        (gm.average_precision_score, {}),
        (gm.roc_curve, {}),
        (gm.evaluate, {}),
    ],
)
def test_sorts_and_synchronizations_do_not_grow_with_class_count(cupy, function, options):
    def count_operations(class_count):
        y_true = cupy.asarray(np.arange(120) % class_count)
        y_score = cupy.asarray(softmax(rng.normal(size=(120, class_count))).astype(np.float32))
        with record() as activity:
            function(y_true, y_score, **options)
        assert activity.sorts + activity.launches.count("scatter_keys") <= 5
        return activity.launches.count("pack_keys"), activity.synchronizations

    count_operations(6)  # The first call also probes the device.
    assert count_operations(6) == count_operations(120)


def test_results_are_on_input_device(cupy):
    y_true, y_score = Y_TRUE[:99], Y_SCORE[:99]
    for results in (
        [*gm.roc_curve(y_true, cupy.asarray(y_score))],
        [*gm.precision_recall_curve(cupy.asarray(y_true), y_score)],
        [gm.confusion_matrix(y_true, cupy.asarray(y_true))],
        [gm.f1_score(y_true, cupy.asarray(y_true), average=None)],
    ):
        assert {type(result) for result in results} == {cupy.ndarray}
    assert type(gm.roc_curve(y_true, y_score, backend="cuda")[0]) is np.ndarray
    assert type(gm.roc_curve(y_true, cupy.asarray(y_score), backend="cpu")[0]) is np.ndarray
    assert type(gm.roc_auc_score(y_true, cupy.asarray(y_score))) is float


def test_device_input_is_not_modified(cupy):
    arrays = [Y_TRUE[:999], Y_SCORE[:999].view(np.uint32), WEIGHTS[:999]]
    y_true, y_score, weights = on_device = [cupy.asarray(array) for array in arrays]
    gm.roc_auc_score(y_true, y_score)
    gm.roc_curve(y_true, y_score, sample_weight=weights)
    for before, after in zip(arrays, on_device, strict=True):
        np.testing.assert_array_equal(after.get(), before)


def test_dlpack_device_input_gives_device_results(cupy):
    class ForeignArray:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    fpr, _, _ = gm.roc_curve([0, 1], ForeignArray(cupy.asarray(np.float32([1, 2]))))
    assert fpr.get().tolist() == [0, 0, 1]


@needs_gpu
def test_every_variant_loads_on_this_gpu(cupy):
    for specialization in list_specializations():
        module = cupy.RawModule(code=specialization.build_source(), options=("--std=c++17",))
        for name in re.findall(r"__launch_bounds__\(.*?\)\s+(\w+)", specialization.build_source()):
            assert module.get_function(name).local_size_bytes == 0


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_kernels_wait_for_pytorch_side_stream(cupy, dtype):
    torch = pytest.importorskip("torch")
    y_score = torch.from_numpy(Y_SCORE).to(getattr(torch, dtype))
    expected = gm.roc_auc_score(Y_TRUE, y_score, backend="cpu")
    y_true, source = torch.from_numpy(Y_TRUE).cuda(), y_score.cuda().requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delayed_scores = torch.zeros_like(source)
        torch.cuda._sleep(200_000_000)  # A kernel that did not wait would read the zeros.
        delayed_scores += source
        assert gm.roc_auc_score(y_true, delayed_scores) == expected


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_jax_arrays_match_cpu_result(cupy, monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    y_score = jnp.asarray(Y_SCORE, dtype)
    expected = gm.roc_auc_score(Y_TRUE, np.asarray(y_score).astype(float), backend="cpu")
    assert gm.roc_auc_score(jnp.asarray(Y_TRUE), y_score) == expected
    assert gm.roc_auc_score(Y_TRUE, y_score, backend="cpu") == expected


@needs_gpu
@pytest.mark.parametrize("weight", [None, 0.1])
def test_backends_agree_on_millions_of_rows(cupy, weight):
    rng = np.random.default_rng(1)
    y_true, y_score = rng.random(20_000_003) < 0.3, rng.normal(size=20_000_003).astype("f4")
    weights = None if weight is None else np.full(len(y_true), weight)
    for function, predictions in [
        (gm.roc_auc_score, y_score),
        (gm.average_precision_score, y_score.round(1)),
        (gm.break_even_point, y_score),
        (gm.roc_curve, y_score),
        (gm.confusion_matrix, y_score > 0),
    ]:
        on_cuda, on_cpu = (
            function(y_true, predictions, sample_weight=weights, backend=name)
            for name in ("cuda", "cpu")
        )
        np.testing.assert_allclose(on_cuda, on_cpu, rtol=1e-12, atol=1e-12)
