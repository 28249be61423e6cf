"""Quotes, separators, dtypes and column names are parsed as the file's writer intended."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpumetrics as gm
from tests.cli.predictions import AREAS, ROWS, A, Y, compute_auc, save_table


def build_csv_with_notes(*notes, separator=","):
    """Return CSV text whose `note` column has the two `notes` in rows 5 and 50."""
    notes_by_row = dict(zip((5, 50), notes, strict=True))
    rows = [(Y[n], notes_by_row.get(n, "x"), A[n, 1]) for n in range(ROWS)]
    return "".join(separator.join(map(str, row)) + "\n" for row in [("y", "note", "a"), *rows])


@pytest.mark.parametrize(
    "note",
    [
        r'"a 15\" screen"',
        r'"a 15\""',
        r'"say \"hi, you\" and \\"',
        '"a 15\\" screen\nand more"',
        r'"C:\dir\"',
        r'"{""a"": ""\""b""}"',
        '"a 15"" screen\r\n\r\n""wide"", too"',
        'a 15" screen',
        '"So" he said',
    ],
)
def test_quotes_inside_fields_are_parsed(shell, note):
    shell.write("a.csv", build_csv_with_notes(note, note))
    assert shell.json("a.csv", "--by", "note")["rows"] == ROWS
    assert shell.values("a.csv") == {"a": AREAS[0]}


def test_quotes_that_would_merge_rows_are_rejected(shell):
    shell.write("a.tsv", build_csv_with_notes('"Great', 'film"', separator="\t"))
    assert "each line is a whole row" in shell.error("a.tsv")
    shell.write("a.csv", build_csv_with_notes(r'"a 15\" screen"', r'"C:\dir\"'))
    assert "out of place" in shell.error("a.csv")


def test_separator_is_detected_from_header_and_rows(shell):
    shell.write("a.csv", "y;net, tuned, v2\n0;0,25\n1;0,75\n")
    assert shell.values("a.csv") == {"net, tuned, v2": 1}


def test_unnamed_last_column_does_not_imply_index_column(shell):
    assert shell.values(shell.write("a.csv", "n;y;m;\n7;0;1;0\n8;1;0;1\n"), "--score", "m") == {
        "m": 0
    }
    text = "y\tm\n0\t1\t0.9\n0\t0\t0.2\n1\t1\t0.8\n"
    assert "cells of the header" in shell.error(shell.write("a.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        "y;a\n0;987,5\n1;1.234\n",
        "y;a\n0;987\n1;1.234\n",
        "y;a\n0;987\n1;2.000\n",
        "y\ta\tb\n0\t987\t0,5\n1\t1.234\t0,7\n",
        "y;a\n0;0,5\n0;0.25\n1;1,234\n",
    ],
)
def test_possible_thousands_separator_is_rejected(shell, text):
    assert "thousands separator" in shell.error(shell.write("a.csv", text))


@pytest.mark.parametrize(
    "text", ["y,a\n0,2\n1,2.125\n", "y;a\n0;2\n0;1.5\n1;2.125\n", "y;a\n0;1,5\n1;2,125\n"]
)
def test_unambiguous_decimal_separator_is_parsed(shell, text):
    assert shell.values(shell.write("a.csv", text), "--threshold", 2.1, metric="recall") == {"a": 1}
    assert shell.values("a.csv", "--threshold", 2.2, metric="recall") == {"a": 0}


@pytest.mark.parametrize("types", ["f2", "f4", "f4 f8", "f2 f4", "f4 csv"])
@pytest.mark.parametrize("threshold", [0.1, 0.7])
def test_score_at_threshold_is_positive_in_mixed_dtypes(shell, types, threshold):
    for index, kind in enumerate(types.split()):
        scores = np.array([0.05, threshold], "f8" if kind == "csv" else kind)
        assert gm.evaluate([0, 1], scores, "accuracy", threshold=threshold)["accuracy"] == 1
        save_table(f"t/{index}.{'csv' if kind == 'csv' else 'parquet'}", {"y": [0, 1], "a": scores})
    assert shell.values("t", "--threshold", threshold, metric="accuracy") == {"a": 1}


@pytest.mark.parametrize(
    ("first", "second", "groups"),
    [
        ([1, 2], [1.0, 2.5], ["1", "2", "2.5"]),
        ([True, False], ["True", "FALSE"], ["FALSE", "True"]),
        (["New York", "Oslo"], ["New\u00a0York", "Oslo"], ["New York", "Oslo"]),
        (["1.1", "2.0"], ["1.10", "02"], ["1.1", "1.10", "02", "2.0"]),
    ],
)
def test_group_values_are_unified_across_dtypes(shell, first, second, groups):
    save_table("t/1.parquet", {"y": [0, 1], "a": [0.1, 0.9], "g": first})
    save_table("t/2.parquet", {"y": [1, 0], "a": [0.8, 0.3], "g": second})
    records = shell.json("t", "--by", "g", "--metric", "accuracy")["metrics"]
    assert [record["group"] for record in records[1:]] == groups


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_float_ids_match_integer_ids(shell, name):
    ids = np.arange(ROWS) * 100_000
    save_table("truth.csv", {"id": [0, "1e+05", *ids[2:]], "y": Y})
    save_table(name, {"id": ids[::-1] * 1.0, "p": A[::-1, 1]})
    assert shell.values(name, "--truth", "truth.csv", "--id", "id") == {"a": AREAS[0]}


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_exact_column_name_takes_precedence(shell, name):
    save_table(name, {"Y": 1 - Y, "y": Y, "P/~": A[:, 0], "p/~": A[:, 1], "y_1": Y + 0.5})
    assert shell.values(name, "--score", "p/~", "--score", "y_1") == {"p/~": AREAS[0], "y_1": 1}
    assert shell.values(name, "--label", "Y", "--score", "p/~") == {
        "p/~": pytest.approx(compute_auc(A[:, 0]))
    }


def test_shard_does_not_substitute_column_that_differs_in_case(shell):
    save_table("t/1.csv", {"Y": [1, 0], "y": [0, 1], "a": [0.1, 0.9]})
    save_table("t/2.csv", {"Y": [1, 0], "a": [0.1, 0.9]})
    assert "2.csv has no column 'y'" in shell.error("t")


def test_nested_parquet_columns_do_not_shift_the_names(shell):
    nested = [{"y": [1], "a": {"b": 2}}] * ROWS
    pq.write_table(pa.table({"extra": nested, "y": Y, "a": A[:, 1]}), "a.parquet")
    assert shell.values("a.parquet") == {"a": AREAS[0]}
