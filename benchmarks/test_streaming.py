"""Input that does not fit in one array: batches, and Dask."""

import functools

import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import data, peers
from benchmarks.processes import run_python

BILLION = """
import numpy as np, gpumetrics as gm
rng, evaluator = np.random.default_rng(0), gm.Evaluator(max_thresholds=eval(sys.argv[1]))
for _ in range(4000):
    y_true = rng.random(250_000, np.float32) < 0.3
    logits = rng.standard_normal(250_000, np.float32) + y_true - np.float32(0.5)
    evaluator.update(y_true, 1 / (1 + np.exp(-logits)))
result = evaluator.compute()
print(result["roc_auc"], *result.bounds.get("roc_auc", ()))
"""
CLUSTER = """
import timeit, dask.dataframe, distributed, gpumetrics as gm
def evaluate():
    frame = dask.dataframe.read_parquet(sys.argv[1])
    areas.append(gm.evaluate(frame["y"], frame["score"], backend="cpu")["roc_auc"])
options = dict(threads_per_worker=1, memory_limit="2GB", host="127.0.0.1", dashboard_address=None)
with distributed.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client() as client:
    first, areas = set(client.run(lambda: __import__("os").getpid()).values()), []
    seconds = timeit.repeat(evaluate, number=1, repeat=4)
    assert first == set(client.run(lambda: __import__("os").getpid()).values()), "a worker died"
    peaks = client.run(lambda: re.search(r"VmHWM:\\s*(\\d+)", status())[1])
print(areas[0], 1024 * max(map(int, peaks.values())), *seconds)
"""


@pytest.mark.parametrize("contender", peers.STREAMING)
def test_small_batches(race, contender):
    call = peers.STREAMING[contender](*data.generate_binary(10**7)[:2], 4096)
    race("Streaming, 10M in batches of 4,096", contender, call)


def in_batches(y_true, y_score, size, every_batch=False, **options):
    evaluator = gm.Evaluator(**options)
    for start in range(0, len(y_true), size):
        evaluator.update(y_true[start : start + size], y_score[start : start + size])
        if every_batch:
            evaluator.compute()
    return evaluator.compute()


@pytest.mark.parametrize("contender", ["gpumetrics", "one array"])
@pytest.mark.parametrize(
    ("work", "make", "size"),
    [
        ("10M binary scores in batches of 65,536", lambda: data.generate_binary(10**7)[:2], 65_536),
        ("50,000 x 1,000 in batches of 256", lambda: data.generate_multiclass(50_000, 1000), 256),
    ],
)
def test_batches_beside_one_array(race, work, make, size, contender):
    call = functools.partial(in_batches, size=size) if contender == "gpumetrics" else gm.evaluate
    race(f"All metrics, {work}", contender, lambda: call(*make())["roc_auc"], tolerance=0)


@pytest.mark.parametrize("contender", ["gpumetrics", "one array"])
def test_dask_threads_beside_one_array(race, contender):
    arrays = data.generate_binary(10**7)[:2]
    if contender == "gpumetrics":
        arrays = [
            pytest.importorskip("dask.array").from_array(a, 10**6, name=False) for a in arrays
        ]
    work = "All metrics, 10M binary scores in 10 Dask chunks, on threads"
    race(work, contender, lambda: gm.evaluate(*arrays)["roc_auc"], tolerance=0)


@pytest.mark.parametrize("classes", [300, 30_000])
def test_many_text_labels(race, classes):
    words = np.array([f"class {number}" for number in range(classes)])
    y_true, y_pred = (words[side] for side in data.generate_predictions(120_000, classes))
    call = functools.partial(in_batches, y_true, y_pred, 256, labels=words)
    race(
        f"120,000 of {classes:,} text labels in batches of 256", "gpumetrics", lambda: call()["f1"]
    )


@pytest.mark.parametrize("batches", [100, 1000])
def test_computing_after_every_batch(race, batches):
    arrays, options = data.generate_binary(256 * batches)[:2], {"metrics": ["f1", "log_loss"]}
    call = functools.partial(in_batches, *arrays, 256, every_batch=True, **options)
    race(f"F1 and log loss after each of {batches:,} batches", "gpumetrics", lambda: call()["f1"])


@pytest.mark.parametrize("max_thresholds", [None, 65_536])
def test_billion_rows(race, remark, max_thresholds):
    work = f"1 billion rows, max_thresholds={max_thresholds}"

    def area():
        output, peak = run_python(BILLION, max_thresholds)
        value, *bounds = map(float, output.split())
        remark(work, f"peak {peak / 1e6:,.0f} MB, AUC {value:.8f}")
        if bounds:
            remark(work, f"bounds {bounds[0]:.8f} to {bounds[1]:.8f}")
        return value

    race(work, "gpumetrics", area)


def test_dask(race, remark, parquet_directory):
    def in_memory():
        frame = pytest.importorskip("pandas").read_parquet(parquet_directory)
        return gm.evaluate(frame["y"], frame["score"], backend="cpu")["roc_auc"]

    work = "100M rows of Parquet, in memory and on two Dask workers of 2 GB"
    output, peak = run_python(CLUSTER, parquet_directory)
    area, worker_peak, first, *later = map(float, output.split())
    assert area == in_memory()
    seconds, on_dask = race(work, "gpumetrics", in_memory), np.median(later)
    remark(work, f"Dask {on_dask:.1f} s, {on_dask / seconds:.1f}x; its first call {first:.1f} s")
    remark(work, f"peak {peak / 1e6:,.0f} MB (client), {worker_peak / 1e6:,.0f} MB (worker)")


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    pytest.importorskip("distributed")
    directory, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for number in range(40):
        y_true = rng.random(2_500_000) < 0.3
        scores = (1 / (1 + np.exp(rng.normal(0.5 - y_true)))).astype(np.float32)
        frame = pytest.importorskip("pandas").DataFrame({"y": y_true, "score": scores})
        frame.to_parquet(directory / f"{number}.parquet")
    return directory
