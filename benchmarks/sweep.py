"""Times every public function on input that nothing was tuned to, and prints the worst ratios.

Run it as `python -m benchmarks.sweep`. `--help` lists the options.
"""

import argparse
import contextlib
import functools
import itertools
import math
import re
import statistics
import tempfile
import time
import tracemalloc
import warnings
from typing import NamedTuple

import dask.array
import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from benchmarks.processes import COMMAND, run_python
from benchmarks.sweep_cases import WRITERS, all_cases

SECONDS_PER_TIMING = 0.15
# scikit-learn takes a millisecond for each row under average="samples".
MOST_ROWS_FOR_SAMPLES = 10**4


class Timing(NamedTuple):
    case: object
    rows: int
    seconds: float
    peak_bytes: int
    ratios: dict  # by peer: how many times longer it takes


def measure_seconds(call):
    times, end = [], time.perf_counter() + SECONDS_PER_TIMING
    while not times or time.perf_counter() < end or (len(times) < 3 and times[0] < 0.5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def evaluate_in_batches(y_true, y_score, sample_weight=None, queries=None, **options):
    evaluator = gm.Evaluator(**options)
    for rows in (slice(start, start + 4096) for start in range(0, len(y_true), 4096)):
        weights, query_ids = (
            None if column is None else column[rows] for column in (sample_weight, queries)
        )
        evaluator.update(y_true[rows], y_score[rows], weights, queries=query_ids)
    return evaluator.compute()


def compare_one_model(y_true, y_score, **options):
    return gm.compare(y_true, {"model": y_score}, **options)


def run_on_dask(function):
    from_array = functools.partial(dask.array.from_array, chunks=10**6, name=False)
    return lambda *arrays: function(*map(from_array, arrays))


ADAPTED = {
    "Evaluator": evaluate_in_batches,
    "compare": compare_one_model,
    "evaluate on Dask": run_on_dask(gm.evaluate),
    "compare on Dask": run_on_dask(compare_one_model),
}


def measure_command(case, y_true, y_score):
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/predictions.{case.input}"
        WRITERS[case.input](path, y_true, y_score)
        call = functools.partial(run_python, COMMAND, "compare", path, "--label", "y")
        return Timing(case, len(y_true), measure_seconds(call), call()[1], {})


def measure_case(case, rows, with_peers):
    y_true, predictions, *weights = case.make(np.random.default_rng(rows), rows)
    arguments, options = (
        [y_true, predictions],
        case.options | case.by_row(np.random.default_rng(1), len(y_true)),
    )
    if weights:
        options["sample_weight"] = weights[0]
    if case.function == "grouped_roc_auc_score":
        arguments.append(np.arange(rows) % (rows // 50))
    if case.function == "gpumetrics compare":
        return measure_command(case, *arguments)
    function = ADAPTED.get(case.function) or getattr(gm, case.function)
    ours = functools.partial(function, *arguments, **options)
    peak, calls = measure_peak_bytes(ours), {}
    is_slow = options.get("average") == "samples" and case.input == "label scores"
    if with_peers and not (is_slow and rows > MOST_ROWS_FOR_SAMPLES):
        if reference := getattr(sklearn.metrics, case.function, None):
            calls["scikit-learn"] = functools.partial(reference, *arguments, **options)
        for name, rival in case.rivals.items():
            # A peer may be missing, or may not take this input.
            with contextlib.suppress(Exception, pytest.skip.Exception):
                (call := rival(y_true, predictions, options.get("sample_weight")))()
                calls[name] = call
    our_seconds = measure_seconds(ours)
    return Timing(
        case,
        rows,
        our_seconds,
        peak,
        {name: measure_seconds(c) / our_seconds for name, c in calls.items()},
    )


def find_worst(title, scored, count=12):
    print(f"\n{title}")
    for _, line in sorted(scored)[:count]:
        print(f"  {line}")


def print_report(timings):
    against_sklearn, against_peers, against_sort, growth = [], [], [], []
    for t in timings:
        others = dict(t.ratios)
        if ratio := others.pop("scikit-learn", None):
            target = 2 if t.case.is_one_pass else 5
            against_sklearn.append((ratio / target, f"{ratio:5.1f}x  {t.case}, {t.rows:,} rows"))
        if (ratio := others.pop("np.sort", None)) and t.rows >= 10**6:
            against_sort.append((ratio, f"{1 / ratio:5.1f}x  {t.case}, {t.rows:,} rows"))
        if others and t.rows >= 10**4:
            name = min(others, key=others.get)
            against_peers.append(
                (others[name], f"{others[name]:5.1f}x  {name}: {t.case}, {t.rows:,} rows")
            )
    for a, b in itertools.pairwise(timings):
        if a.case is b.case and a.rows >= 10**4:
            per_decade = 1 / math.log10(b.rows / a.rows)
            slower, larger = ((y / x) ** per_decade for x, y in zip(a[2:4], b[2:4], strict=True))
            line = f"{slower:4.1f}x time, {larger:4.1f}x memory  {b.case}, to {b.rows:,} rows"
            growth.append((-max(slower / 13, larger / 10), line))
    find_worst("Least ahead of scikit-learn", against_sklearn)
    find_worst("Least ahead of the fastest other peer, from 10,000 rows", against_peers)
    find_worst("Most times one sort, from a million rows", against_sort)
    find_worst("Steepest growth for ten times the rows", growth)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10**4, 10**6, 3 * 10**7])
    parser.add_argument("--peers-up-to", type=int, default=math.inf, metavar="ROWS")
    parser.add_argument("--only", default="", help="cases whose name matches this pattern")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    timings = []
    with gm.use_backend("cpu"):
        for case in (case for case in all_cases() if re.search(options.only, str(case))):
            print(case)
            for rows in options.rows:
                timings.append(t := measure_case(case, rows, rows <= options.peers_up_to))
                ratios = ", ".join(f"{name} {ratio:.2g}x" for name, ratio in t.ratios.items())
                print(
                    f"{rows:12,} {t.seconds * 1e3:9.3f} ms {t.peak_bytes / 1e6:8.1f} MB  {ratios}"
                )
    print_report(timings)


if __name__ == "__main__":
    main()
