"""Backend selection, and the CPU backend's thread pool."""

import asyncio
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpumetrics as gm
from gpumetrics.backends import dispatch
from gpumetrics.backends.cpu import threads


def get_selected_backend(y_score=(0.2, 0.7), **options):
    return gm.evaluate(np.arange(len(y_score)) % 2, y_score, **options).backend


@pytest.fixture
def cleared_probe_cache():
    yield dispatch._diagnose_cuda.cache_clear()
    dispatch._diagnose_cuda.cache_clear()
    dispatch._warn_once.cache_clear()


def test_backend_precedence_is_argument_then_context_then_environment(cupy, monkeypatch):
    def get_backend_in_new_thread():
        with ThreadPoolExecutor(1) as pool:  # A new thread does not inherit `use_backend`.
            return pool.submit(get_selected_backend).result()

    monkeypatch.setenv("GPUMETRICS_BACKEND", "cuda")
    with gm.use_backend("cpu"):
        assert (
            get_selected_backend(),
            get_selected_backend(backend="cuda"),
            get_backend_in_new_thread(),
        ) == ("cpu", "cuda", "cuda")
    monkeypatch.setenv("GPUMETRICS_BACKEND", "gpu")
    with pytest.raises(ValueError, match="GPUMETRICS_BACKEND must be 'auto', 'cpu' or 'cuda'"):
        get_backend_in_new_thread()


def test_default_backend_is_local_to_async_task(cupy):
    async def run_with_backend(name):
        with gm.use_backend(name):
            await asyncio.sleep(0)
            return get_selected_backend()

    async def run_concurrently():
        return await asyncio.gather(run_with_backend("cuda"), run_with_backend("cpu"))

    assert asyncio.run(run_concurrently()) == ["cuda", "cpu"]


def test_auto_uploads_only_large_sorts(cupy, monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_UPLOAD_ELEMENTS", 100)
    scores = np.linspace(0, 1, 100)
    assert get_selected_backend(cupy.asarray(scores[:2])) == get_selected_backend(scores) == "cuda"
    assert get_selected_backend(scores[:99]) == get_selected_backend(scores, metrics="f1") == "cpu"


def test_missing_cupy_selects_cpu_and_rejects_cuda(cleared_probe_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(dispatch, "MIN_UPLOAD_ELEMENTS", 1)
    assert get_selected_backend(np.array([0.2, 0.7]), backend="auto") == "cpu"
    with pytest.raises(
        gm.BackendUnavailableError, match=r"could not be imported.*\[cuda12\]"
    ) as error:
        get_selected_backend(backend="cuda")
    info = gm.backend_info()
    assert not info.cuda_available
    assert info.cuda in str(error.value)


def test_failing_kernel_launch_warns_once(cupy, cleared_probe_cache, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("libnvrtc.so is missing")

    monkeypatch.setattr("gpumetrics.backends.cuda.launch.KernelSpecialization.launch", raise_error)
    scores = cupy.asarray(np.array([0.2, 0.7]))
    with pytest.warns(RuntimeWarning, match="Copying CUDA input to the host.*libnvrtc"):
        assert get_selected_backend(scores) == "cpu"
    assert get_selected_backend(scores) == "cpu"


def test_import_loads_only_numpy():
    code = (
        "import sys; before = set(sys.modules); import gpumetrics;"
        "gpumetrics.evaluate([0, 1], [0.2, 0.7], backend='auto');"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*sorted(new - sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if "cython" not in name and name[0] != "_"] == [
        "gpumetrics",
        "numpy",
    ]


def evaluate_large_weighted_input():
    rng = np.random.default_rng(0)
    y_true, y_score, weights = rng.random((3, 400_000))
    return dict(gm.evaluate(y_true < 0.3, y_score, sample_weight=weights, backend="cpu"))


def test_results_are_identical_for_any_thread_count(monkeypatch):
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "get_thread_count", lambda count=count: count)
        results.append(evaluate_large_weighted_input())
    assert results[0] == results[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_creates_new_thread_pool():
    expected = evaluate_large_weighted_input()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(evaluate_large_weighted_input).get(60) == expected
