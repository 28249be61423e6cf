"""Options, output and the process."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import gpumetrics as gm

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "breast_cancer.csv"
COMMAND = [sys.executable, "-m", "gpumetrics", "compare", EXAMPLE, "--label", "malignant"]
HOSTILE = ["=1+1", "<img src=x>", "[red]a|b[/]", "$x^{$", "a\"); DROP--'", "{rows}", "\x1b[2J"]


def test_options_are_those_of_compare(backend, shell):
    frame = pd.read_csv(EXAMPLE, dtype=str).astype(float)
    y_true, rows = frame.pop("malignant").astype(int), frame.index
    extra = {
        "y": y_true,
        "w": rows % 3 + 0.5,
        "g": (rows % 2).astype(str),
        "c": (rows // 4).astype(str),
    }
    frame.assign(**extra).to_parquet("data.parquet")
    expected = gm.compare(
        y_true,
        frame[["tree", "forest"]],
        ["f1", "roc_auc"],
        threshold=0.25,
        pos_label=0,
        sample_weight=extra["w"],
        by={"g": extra["g"]},
        baseline="tree",
        n_resamples=5,
        clusters=extra["c"],
    ).to_dict()
    options = "--score tree --score forest --metric f1 --metric roc_auc --threshold 0.25"
    options += " --positive 0 --weight w --by g --baseline tree --resamples 5 --cluster c"
    actual = shell.json("data.parquet", *options.split(), "--backend", backend)
    assert actual["backend"] == backend
    for table in ("metrics", "tests"):
        assert actual[table] == [pytest.approx(record) for record in expected[table]]


def test_messages_speak_of_options_but_leave_names_alone(shell):
    shell.write("a.csv", "y,n_resamples,w\n0,0.1,1\n1,0.2,1\n")
    assert "The models are 'n_resamples'" in shell.error("a.csv", "--baseline", "zzz")
    shell.write("a.csv", "y,a\n1,0.1\n2,0.2\n")
    assert "column 'y' has the classes 1, 2. Say which is positive with --positive" in shell.error(
        "a.csv"
    )


@pytest.fixture
def hostile(shell):
    frame = pd.DataFrame({name: [0.1, 0.9, 0.2, 0.4] for name in HOSTILE})
    frame.assign(y=[0, 1, 0, 1], g=["@a", "@a", "-b", "-b"]).to_csv("it's [a]*.csv", index=False)
    return ["it's [a]*.csv", "--by", "g"]


def test_names_stay_text(shell, hostile):
    assert list(shell.values(*hostile)) == HOSTILE
    table, markdown, sheet = (
        shell.run(*hostile, "--format", f) for f in ("table", "markdown", "csv")
    )
    assert all("\x1b" not in run.stdout + run.stderr for run in (table, markdown, sheet))
    assert "[red]a|b[/]" in table.stdout
    assert r"| \[red\]a\|b\[/\] |" in markdown.stdout
    assert "<img" not in markdown.stdout
    head, *rows = csv.reader(io.StringIO(sheet.stdout))
    assert head == [
        "model",
        "group",
        "metric",
        "value",
        "low",
        "high",
        "by",
        "rows",
        "standard_error",
    ]
    assert rows[0][:4] == ["'=1+1", "", "roc_auc", "1.0"]
    assert {row[1] for row in rows} == {"", "'@a", "'-b"}


def test_report(shell, hostile):
    assert shell.run(*hostile, "--report", "out.html").exit_code == 0
    page = Path("out.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in page
    assert page.count("<img") == page.count("<img alt=") > 0


def test_report_never_replaces_its_input(shell):
    name = shell.write("a.csv", text := "y,a\n0,0.1\n1,0.2\n")
    Path("link.html").symlink_to(name)
    for report in (name, "link.html"):
        assert "would overwrite an input" in shell.error("*.csv", "--report", report)
    assert "directory that exists" in shell.error(name, "--report", "no/out.html")
    assert Path(name).read_text() == text


def test_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(COMMAND, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 2
    assert "Error" not in done.stderr


def test_help_has_examples_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gpumetrics", "compare", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "gpumetrics compare predictions.csv" in done.stdout
    assert not any(name in done.stderr for name in ("duckdb", "matplotlib", "cupy", "dask"))


def test_info():
    command = [sys.executable, "-m", "gpumetrics", "info"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [line.split(":")[0] for line in lines[1:]] == ["default backend", "cpu", "cuda"]
