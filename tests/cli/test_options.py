"""Options that repeat, and what every format must say."""

import csv
import io
import stat
from pathlib import Path

import numpy as np
import pytest

from tests.cli.predictions import AGE, AREAS, ROWS, A, B, Y, save_table

ROW = np.arange(ROWS)


@pytest.fixture
def grouped(shell):
    sex = np.array(["f", "m"])[ROW % 2]
    save_table("a.csv", {"y": Y, "a": A[:, 1], "b": B[:, 1], "sex": sex, "age": AGE // 10})
    return ["a.csv", "--score", "a", "--score", "b"]


def test_each_by_is_sliced_on_its_own(shell, grouped):
    result, overall = shell.json(*grouped, "--by", "sex", "--by", "age"), shell.json(*grouped)
    expected = overall["metrics"]
    for by in ("sex", "age"):
        expected += [r for r in shell.json(*grouped, "--by", by)["metrics"] if r["by"] == by]
    assert (result["metrics"], result["tests"]) == (expected, overall["tests"])


def test_each_by_gets_a_table(shell, grouped):
    arguments = [*grouped, "--by", "sex", "--by", "age"]
    for text in (shell.run(*arguments, "--report", "r.html").stdout, Path("r.html").read_text()):
        assert text.index("ROC AUC by sex") < text.index("ROC AUC by age")
    assert "exactly one --by" in shell.error(*arguments, "--metric", "group_roc_auc")


def test_id_of_several_columns(shell):
    # Joined with nothing between them, 1 and 11 would be 11 and 1.
    keys = {"qid": ROW // 12 * 10 + 1, "doc": ROW % 12}
    save_table("truth.csv", keys | {"y": Y})
    save_table("a.csv", {name: column[::-1] for name, column in (keys | {"p": A[:, 1]}).items()})
    arguments = ["a.csv", "--truth", "truth.csv", "--id", "qid"]
    assert "repeat --id" in shell.error(*arguments)
    assert shell.values(*arguments, "--id", "doc") == {"a": AREAS[0]}
    shell.write("a.csv", "qid,doc,p\n1,0,0.5\n1,,0.5\n")
    assert "column 'doc': the cell in data row 2 is empty" in shell.error(*arguments, "--id", "doc")
    shell.write("a.csv", "qid,doc,p\n1,0,0.5\n1,0,0.5\n")
    assert "1 id ('1' / '0')" in shell.error(*arguments, "--id", "doc")


@pytest.mark.parametrize(
    "repeat",
    [
        "--label y --label a",
        "--threshold 0.1 --threshold=0.2",
        "--format csv --format json",
        "--truth a.csv --truth b.csv",
        "--baseline a --baseline b",
    ],
)
def test_other_options_do_not_repeat(shell, grouped, repeat):
    assert f"{repeat.split()[0]} is given 2 times" in shell.error(*grouped, *repeat.split())


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown"])
def test_dropped_rows_are_in_every_format(shell, form):
    save_table("a.csv", {"y": Y, "a": np.where(ROW < 45, np.nan, A[:, 1])})
    run = shell.run("a.csv", "--drop-missing", "--format", form, "--report", "r.html")
    for text in (run.stdout, run.stderr, Path("r.html").read_text()):
        assert text.count("Dropped 45 rows with missing cells, of 60.") == 1
    if form == "csv":
        assert {len(row) for row in csv.reader(io.StringIO(run.stdout))} == {10}


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_report_keeps_the_mode_of_the_file_that_it_replaces(shell, grouped, mode):
    (report := Path(shell.write("r.html", "old"))).chmod(mode)
    assert shell.run(*grouped, "--report", report).exit_code == 0
    assert stat.S_IMODE(report.stat().st_mode) == mode
    assert "Leaderboard" in report.read_text()
