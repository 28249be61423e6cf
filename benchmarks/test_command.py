"""The command line beside a script, as whole processes."""

import json
import shutil
import time

import numpy as np
import pytest

from benchmarks import data
from benchmarks.processes import COMMAND, run_python

pd = pytest.importorskip("pandas")

SCRIPT = """
import pandas, sklearn.metrics as m
frame = (pandas.read_csv if sys.argv[1].endswith("csv") else pandas.read_parquet)(sys.argv[1])
y = frame.pop("y")
for name, scores in frame.items():
    print(m.roc_auc_score(y, scores))
    m.average_precision_score(y, scores), m.log_loss(y, scores)
    for score in (m.accuracy_score, m.precision_score, m.recall_score, m.f1_score):
        score(y, scores >= 0.5)
"""


@pytest.fixture(scope="module", params=[(10**7, "parquet"), (10**6, "csv"), (500, "csv")], ids=str)
def file(request, tmp_path_factory):
    rows, kind = request.param
    y_true, matrix = data.generate_models(rows, 8)
    frame = pd.DataFrame(matrix, columns=list("abcdefgh")).assign(y=y_true.view("int8"))
    getattr(frame, f"to_{kind}")(path := tmp_path_factory.mktemp("data") / f"a.{kind}", index=False)
    return (
        path,
        f"Command line, {data.format_size(rows)} x 8 from {kind}",
        y_true.nbytes + matrix.nbytes,
    )


@pytest.mark.parametrize("contender", ["gpumetrics", "pandas and scikit-learn"])
def test_compare(race, remark, file, contender):
    (path, work, raw_bytes), peaks = file, []

    def areas():
        if contender != "gpumetrics":
            return sorted(map(float, run_python(SCRIPT, path)[0].split()))
        options = ["--label", "y", "--format", "json", "--backend", "cpu"]
        output, peak = run_python(COMMAND, "compare", path, *options)
        peaks.append(peak)
        return sorted(r["value"] for r in json.loads(output)["metrics"] if r["metric"] == "roc_auc")

    race(work, contender, areas)
    if peaks:
        remark(work, f"peak {max(peaks) / 1e6:.0f} MB for {raw_bytes / 1e6:.3g} MB of columns")


TYPED_READ = """
import duckdb, gpumetrics as gm
columns = duckdb.sql(f"FROM read_csv('{sys.argv[1]}')").fetchnumpy()
gm.compare(columns.pop("y"), columns, curves=False, backend="cpu").to_text()
"""


@pytest.fixture(scope="module")
def large_csv(tmp_path_factory):
    y_true, matrix = data.generate_models(3 * 10**6, 8)
    frame = pytest.importorskip("polars").DataFrame(matrix, list("abcdefgh"))
    path = tmp_path_factory.mktemp("data") / "a.csv"
    frame.with_columns(y=y_true.view("int8")).write_csv(path)
    return path


@pytest.mark.parametrize("contender", ["gpumetrics", "DuckDB's typed read and gm.compare"])
def test_reading(race, large_csv, contender):
    ours = COMMAND, "compare", large_csv, "--label", "y", "--backend", "cpu"
    arguments = ours if contender == "gpumetrics" else (TYPED_READ, large_csv)
    race("Command line, 3M x 9 CSV", contender, lambda: run_python(*arguments) and None)


def measure(remark, work, *arguments, cap=10**9):
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({cap}, {cap}))\n"
    start = time.perf_counter()
    _, peak = run_python(capped + COMMAND, "compare", *arguments, "--backend", "cpu")
    remark(work, f"{time.perf_counter() - start:.1f} s, peak {peak / 1e6:.0f} MB")


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_memory_of_many_files(remark, tmp_path, kind):
    rng = np.random.default_rng(0)
    y_true, ids = rng.random(10**6) < 0.3, rng.permutation(10**6)

    def save(name, column, values):
        if kind == "npy":
            return np.save(tmp_path / f"{name}.npy", values)
        return pd.DataFrame({"id": ids, column: values}).to_parquet(tmp_path / f"{name}.parquet")

    for number in range(200):
        save(f"m{number}", "p", (rng.random(10**6) * 0.8 + 0.2 * y_true).astype("f4"))
    files = sorted(tmp_path.iterdir())
    save("y", "y", y_true)
    options = ["--truth", tmp_path / f"y.{kind}", "--label", "y", "--baseline", "m0"]
    options += ["--id", "id"] * (kind != "npy")
    measure(remark, f"Command line, 200 {kind} files of 1M scores", *files, *options)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("models", [20, 100])
def test_memory_of_many_columns(remark, tmp_path, models):
    y_true, matrix = data.generate_models(10**6, models)
    pd.DataFrame(matrix).add_prefix("m").assign(y=y_true).to_parquet(path := tmp_path / "a.parquet")
    work = f"Command line, Parquet of 1M x {models}"
    measure(remark, work, path, "--label", "y", "--baseline", "m0")


@pytest.mark.parametrize("options", [["--score", "m7"], ["--baseline", "m7"]], ids=" ".join)
def test_wide_file(remark, tmp_path, options):
    y_true, matrix = data.generate_models(1000, 10_000)
    frame = pd.DataFrame(matrix.round(4)).add_prefix("m").assign(y=y_true)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    work = f"Command line, CSV of 1,000 x 10,000, {options[0]}"
    measure(remark, work, path, "--label", "y", *options, cap=4 * 10**9)


def test_long_name(remark, tmp_path):
    y_true, y_score, _ = data.generate_binary(100_000)
    groups = pd.Series(np.arange(100_000) % 10_000).astype(str).replace("7", "x" * 20_000)
    pd.DataFrame({"y": y_true, "a": y_score, "g": groups}).to_csv(path := tmp_path / "a.csv")
    work = "Command line, 10,000 groups, one with a name of 20,000 characters"
    measure(remark, work, path, "--label", "y", "--by", "g")


def test_help(race):
    race("--help", "gpumetrics", lambda: len(run_python(COMMAND, "compare", "--help")[0]))
