"""The CUDA backend beside its peers, with the data on the device unless a name says otherwise."""

import functools
import timeit

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import data, loops, peers
from benchmarks.processes import run_python

if not gm.backend_info().cuda_available:
    pytest.skip("needs a GPU", allow_module_level=True)

import cupy

ROWS = 10**8
BOTH = ["gpumetrics", "torchmetrics"]


def synchronize_after(call):
    """Times are by the host's clock, from the call until the device is idle."""

    def run():
        answer = call()
        cupy.cuda.runtime.deviceSynchronize()
        return answer

    cupy.cuda.runtime.deviceSynchronize()
    return run


@functools.cache
def copy_bandwidth():
    """Bytes read and written each second by a device-to-device copy."""
    source, target = cupy.ones((2, 2**32), cupy.uint8)
    copy = synchronize_after(lambda: target.data.copy_from_device(source.data, source.nbytes))
    return 2 * source.nbytes / min(timeit.repeat(copy, number=1, repeat=10))


def argsort_auc(y_true, y_score):
    """ROC AUC as one would write it in plain CuPy."""
    order = y_score.argsort()[::-1]
    scores = y_score[order]
    ends = cupy.append(cupy.flatnonzero(scores[1:] != scores[:-1]), len(scores) - 1)
    tp = cupy.append(0, y_true[order].cumsum()[ends])
    fp = cupy.append(0, ends + 1) - tp
    return float(((fp[1:] - fp[:-1]) * (tp[1:] + tp[:-1])).sum() / (2 * tp[-1] * fp[-1]))


@pytest.mark.parametrize("contender", [*BOTH, "CuPy argsort"])
@pytest.mark.parametrize(
    ("rows", "dtype", "scale"),
    [
        (10**4, "float32", "probabilities"),
        (10**6, "float32", "probabilities"),
        (ROWS, "float32", "probabilities"),
        (ROWS, "float32", "logits"),
        (ROWS, "float64", "probabilities"),
    ],
)
def test_roc_auc(race, rows, dtype, scale, contender):
    y_true, y_score, _ = data.generate_binary(rows, dtype, scale, cupy)
    if contender == "CuPy argsort":
        call = functools.partial(argsort_auc, y_true, y_score)
    else:
        call = peers.ROC_AUC[contender](y_true, y_score, None)
    race(
        f"GPU ROC AUC, {data.format_size(rows)} {dtype} {scale}",
        contender,
        synchronize_after(call),
        tolerance=1e-3,
    )


@pytest.mark.parametrize("contender", BOTH)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_roc_auc_of_tensors(race, dtype, contender):
    y_true, y_score = peers.to_tensors(*data.generate_binary(ROWS, xp=cupy)[:2])
    y_score = y_score.to(getattr(pytest.importorskip("torch"), dtype))
    call = peers.ROC_AUC[contender](y_true, y_score, None)
    race(f"GPU ROC AUC, 100M {dtype} tensors", contender, synchronize_after(call), tolerance=1e-2)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("90% in one tie", "float32", lambda s, u: cupy.where(u < 0.9, 1e-3, s)),
        ("rounded to 4 digits", "float32", lambda s, u: s.round(4)),
        ("rare positives' skew", "float32", lambda s, u: s**12),
        ("sorted", "float32", lambda s, u: cupy.sort(s)),
        ("rounded to 4 digits", "float64", lambda s, u: s.round(4)),
        ("saturated", "float64", lambda s, u: 1 - (1 - s) ** 30),
    ],
)
def test_roc_auc_of_uneven_scores(race, name, dtype, shape):
    y_true, y_score, uniform = data.generate_binary(ROWS, dtype, xp=cupy)
    call = functools.partial(gm.roc_auc_score, y_true, shape(y_score, uniform).astype(dtype))
    race(f"GPU ROC AUC, 100M {dtype}, {name}", "gpumetrics", synchronize_after(call))


def test_weighted_roc_auc(race):
    call = peers.ROC_AUC["gpumetrics"](*data.generate_binary(ROWS, xp=cupy))
    race("GPU weighted ROC AUC, 100M", "gpumetrics", synchronize_after(call))


@pytest.mark.parametrize("contender", BOTH)
def test_average_precision(race, contender):
    call = peers.AVERAGE_PRECISION[contender](*data.generate_binary(ROWS, xp=cupy)[:2])
    race("GPU average precision, 100M", contender, synchronize_after(call), tolerance=1e-3)


@pytest.mark.parametrize("contender", BOTH)
def test_roc_curve(race, contender):
    y_true, y_score, _ = data.generate_binary(ROWS, xp=cupy)
    if contender == "gpumetrics":
        curve = functools.partial(gm.roc_curve, y_true, y_score, drop_intermediate=False)
    else:
        tensors = peers.to_tensors(y_score, y_true)
        curve = functools.partial(
            peers.import_torchmetrics().binary_roc, *tensors, validate_args=False
        )
    race("GPU roc_curve, 100M", contender, synchronize_after(lambda: len(curve()[0])), tolerance=0)


@pytest.mark.parametrize("contender", BOTH)
@pytest.mark.parametrize(
    ("classes", "dtype", "crowded"),
    [
        (10, "int64", False),
        (10, "int64", True),
        (10, "int32", False),
        (10, "uint8", False),
        (1000, "int64", False),
        (1000, "int64", True),
    ],
)
def test_confusion_matrix(race, remark, classes, dtype, crowded, contender):
    y_true, y_pred = data.generate_predictions(ROWS, classes, dtype, crowded, cupy)
    work = f"GPU confusion matrix, 100M {dtype}, {classes:,} classes" + ", crowded" * crowded
    call = peers.CONFUSION_MATRIX[contender](y_true, y_pred, classes)
    seconds = race(work, contender, synchronize_after(call), tolerance=0)
    if contender == "gpumetrics":
        fraction = 2 * y_true.nbytes / seconds / copy_bandwidth()
        remark(work, f"{fraction:.0%} of copy bandwidth ({copy_bandwidth() / 1e12:.2f} TB/s)")


@pytest.mark.parametrize("contender", BOTH)
def test_one_vs_rest(race, contender):
    call = peers.ONE_VS_REST[contender](*data.generate_multiclass(50_000, 1000, cupy))
    race("GPU one-vs-rest AUC, 50,000 x 1,000", contender, synchronize_after(call))


def test_evaluate(race):
    y_true, y_score, _ = data.generate_binary(ROWS, xp=cupy)
    race(
        "GPU evaluate, all binary metrics, 100M",
        "gpumetrics",
        lambda: gm.evaluate(y_true, y_score)["f1"],
    )


def test_delong(race):
    y_true, matrix = data.generate_models(10**7, 100, cupy)
    call = functools.partial(gm.compare, y_true, matrix, "roc_auc", curves=False)
    race("GPU DeLong, 100 models x 10M rows", "gpumetrics", lambda: call().tests["statistic"])


def test_default_comparison(race):
    y_true, matrix = data.generate_models(10**7, 100, cupy)
    work = "GPU default metrics and all tests, 100 models x 10M rows"
    race(work, "gpumetrics", lambda: gm.compare(y_true, matrix).tests["statistic"])


def test_bootstrap(race):
    y_true, y_score, _ = data.generate_binary(10**6, xp=cupy)
    call = functools.partial(gm.compare, y_true, y_score, "average_precision", n_resamples=1000)
    race("GPU 1,000 resamples of AP, 1M rows", "gpumetrics", lambda: call().metrics["low"])


@pytest.mark.parametrize("contender", ["gpumetrics", "CPU backend"])
@pytest.mark.parametrize("rows", [10**4, 10**5, 10**6, 10**7])
def test_host_input(race, rows, contender):
    y_true, y_score, _ = data.generate_binary(rows)
    backend = "cuda" if contender == "gpumetrics" else "cpu"
    call = functools.partial(gm.roc_auc_score, y_true, y_score, backend=backend)
    race(f"GPU ROC AUC, {data.format_size(rows)} from host memory", contender, call, tolerance=0)


@pytest.mark.parametrize("contender", BOTH)
def test_streaming(race, contender):
    y_true, y_score, _ = data.generate_binary(10**7, xp=cupy)
    call = peers.STREAMING[contender](y_true, y_score, 4096)
    race("GPU streaming, 10M in batches of 4,096", contender, synchronize_after(call))


@pytest.mark.parametrize("contender", BOTH)
def test_deferred_streaming(race, contender):
    y_true, y_score = peers.to_tensors(*data.generate_binary(10**7, xp=cupy)[:2])
    batches = list(zip(y_score.split(4096), y_true.split(4096), strict=True))
    if contender == "gpumetrics":
        metric = pytest.importorskip("gpumetrics.pytorch").Metrics("roc_auc")
    else:
        torchmetrics = pytest.importorskip("torchmetrics")
        peer = torchmetrics.AUROC("binary", validate_args=False)
        metric = torchmetrics.MetricCollection({"roc_auc": peer})
    call = functools.partial(loops.run_epoch, metric.cuda(), batches, ["roc_auc"])
    race(
        "GPU streaming, 10M in batches of 4,096, checks deferred",
        contender,
        synchronize_after(call),
    )


@pytest.mark.parametrize("contender", BOTH)
@pytest.mark.parametrize("work", loops.LOOPS)
def test_loops(race, work, contender):
    race(f"GPU {work}", contender, synchronize_after(loops.create_loop(work, contender, "cuda")))


def test_fixed_cost(race):
    call = functools.partial(gm.roc_auc_score, *data.generate_binary(100, xp=cupy)[:2])
    race("GPU fixed cost of a call", "gpumetrics", synchronize_after(call))


@pytest.fixture(scope="module")
def billion_on_the_host():
    rng, chunks = cupy.random.default_rng(0), []
    for _ in range(10):
        y_true = rng.random(ROWS) < 0.3
        y_score = 1 / (1 + cupy.exp(0.5 - y_true - rng.standard_normal(ROWS)))
        chunks.append((y_true.get(), y_score.astype("float32").get()))
    return list(map(np.concatenate, zip(*chunks, strict=True)))


@pytest.mark.parametrize("card", ["whole", "12-GB", "CPU"])
def test_billion_rows(remark, monkeypatch, billion_on_the_host, card):
    if card == "12-GB":
        free_bytes = "gpumetrics.backends.cuda.backend.CudaBackend.free_bytes"
        monkeypatch.setattr(free_bytes, lambda _: 12 * 10**9)
    backend = "cpu" if card == "CPU" else "cuda"
    call = functools.partial(gm.roc_auc_score, *billion_on_the_host, backend=backend)
    seconds = timeit.timeit(call, number=1)
    remark("GPU ROC AUC, 1 billion from host memory", f"{card} {seconds:.2f} s")


def test_cold_start(race):
    """What "auto" weighs against the CPU, before the program has imported CuPy."""
    code = "import gpumetrics as gm; gm.roc_auc_score([0, 1], [0.1, 0.2], backend='cuda')"
    race("GPU first call of a process", "gpumetrics", lambda: len(run_python(code)[0]))
