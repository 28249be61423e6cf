"""Times gpumetrics beside its peers, checks that the answers agree, and prints the ratios."""

import collections
import time
import timeit

import numpy as np
import pytest

OURS = "gpumetrics"
SECONDS_PER_CONTENDER = 1.0
SECONDS_TO_RUN_ONCE = 15

_times = collections.defaultdict(dict)
_answers = {}
_remarks = collections.defaultdict(dict)


@pytest.fixture
def race(benchmark):
    """`race(work, contender, call)` times a call. The first answer is the reference."""

    def run(work, contender, call, *, tolerance=1e-4):
        benchmark.group, benchmark.name = work, contender
        start = time.perf_counter()
        answer = call()
        if (seconds := time.perf_counter() - start) > SECONDS_TO_RUN_ONCE:
            benchmark.disabled = True
            benchmark(lambda: None)
        else:
            if contender == OURS or seconds < SECONDS_PER_CONTENDER:  # It may have compiled.
                seconds = timeit.timeit(call, number=1)
            min_rounds = 9 if contender == OURS and seconds < SECONDS_PER_CONTENDER else 2
            benchmark.pedantic(
                call, rounds=int(np.clip(SECONDS_PER_CONTENDER / seconds, min_rounds, 9999))
            )
            seconds = benchmark.stats.stats.median
        _times[work][contender] = seconds
        if answer is not None:
            # Several peers sum in float32, hence the loose tolerance.
            answer = _on_host(answer)
            np.testing.assert_allclose(answer, _answers.setdefault(work, answer), rtol=tolerance)
        return seconds

    return run


@pytest.fixture
def remark():
    """`remark(work, text)` adds a figure that is not a time, or replaces one that starts alike."""
    return lambda work, text: _remarks[work].update({text.split()[0]: text})


def _on_host(answer):
    if isinstance(answer, tuple):
        return np.array([_on_host(item) for item in answer])
    return np.array(
        answer.tolist() if hasattr(answer, "device") and answer.device != "cpu" else answer
    )


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("median times, and how many times longer each peer takes")
    for reason in sorted({skip.longrepr[2] for skip in terminalreporter.stats.get("skipped", [])}):
        terminalreporter.write_line(reason)
    for work in {**_times, **_remarks}:
        peers = dict(_times[work])
        ours = peers.pop(OURS, None)
        figures = [f"{ours:.3g} s" if ours >= 1 else f"{ours * 1e3:.3g} ms"] if ours else []
        for name in sorted(peers, key=peers.get):
            figures.append(
                f"{name} {peers[name] / ours:.{1 + (peers[name] < ours)}f}x"
                if ours
                else f"{name} {peers[name]:.3g} s"
            )
        terminalreporter.write_line(f"{work}: {', '.join([*figures, *_remarks[work].values()])}")
