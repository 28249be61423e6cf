"""Runs the CUDA backend on a GPU where there is one, and else on the emulator."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gpumetrics as gm
from gpumetrics.backends import dispatch
from gpumetrics.statistics import confusion_counts, loss_sums, operating_points, rank_sums
from tests import device, emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail rather than emulate")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not device.IS_REAL:
        raise pytest.UsageError("There is no usable GPU. `python -m gpumetrics info` says why.")
    if not device.IS_REAL:
        # Otherwise "auto" would send large host arrays to the emulator.
        os.environ.setdefault("GPUMETRICS_BACKEND", "cpu")


def pytest_collection_modifyitems(config, items):
    if "huge" not in config.getoption("markexpr"):
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"CUDA backend: {device.describe_device()}")


@pytest.fixture(autouse=True)
def rewind_module_generator(request):
    """Rewinds a module's `rng`, so that no test's data depends on which tests ran before it."""
    rng = getattr(request.module, "rng", None)
    state = rng.bit_generator.state if isinstance(rng, np.random.Generator) else None
    yield
    if state is not None:
        rng.bit_generator.state = state


@pytest.fixture(autouse=True)
def reset_emulator(request):
    """Makes a test's sequence of emulated launches independent of the tests that ran before it."""
    if not device.IS_REAL:
        dispatch._diagnose_cuda.cache_clear()  # The cached device probe is a launch too.
        emulator.seed_launch_order(request.node.nodeid)
    yield
    emulator.synchronize()  # A fault in a queued launch belongs to this test.


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Runs a test once on each backend, as the default."""
    if request.param == "cuda":
        device.skip_without_cuda()
    with gm.use_backend(request.param):
        yield request.param


@pytest.fixture
def cupy():
    """CuPy or its stand-in, with "auto" as the default backend."""
    device.skip_without_cuda()
    with gm.use_backend("auto"):
        yield device.cupy


@pytest.fixture
def pd():
    """pandas, which a GPU server may lack."""
    return pytest.importorskip("pandas")


@pytest.fixture
def no_rare_event_variance(monkeypatch):
    """Leaves out the allowance for rare outcomes, which only a simulation can check."""
    for module in (rank_sums, confusion_counts, loss_sums):
        monkeypatch.setattr(module, "compute_rare_event_variance", lambda *_: 0.0)
    monkeypatch.setattr(loss_sums, "_compute_variance_deficit", lambda sums: 0 * sums.bin_positives)
    monkeypatch.setattr(operating_points, "_compute_tie_jump_variance", lambda *_: 0.0)
