"""The named file is read once and completely, and its location stays out of reports."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpumetrics as gm
from gpumetrics.io import session
from tests.cli.predictions import AREAS, IDS, A, B, Y, save_table
from tests.io.test_readers import COLUMNS, EXPECTED_AUCS, WRITERS

SHORTER = {name: column[:10] for name, column in COLUMNS.items()}
SHUFFLED = {name: column[::-1].copy() for name, column in COLUMNS.items()}


def write_file(name, columns):
    if name.endswith(".npy"):
        np.save(name, np.rec.fromarrays(list(columns.values()), names=list(columns)))
    else:
        WRITERS[name](name, columns)


@pytest.mark.parametrize("replacement", [SHUFFLED, SHORTER], ids=["shuffled", "shorter"])
@pytest.mark.parametrize("name", [*WRITERS, "m.npy"])
def test_file_overwritten_during_run_is_an_error(shell, monkeypatch, name, replacement):
    def overwrite_and_compare(*arguments, compare=gm.compare, **options):
        write_file(name, replacement)
        return compare(*arguments, **options)

    write_file(name, COLUMNS)
    monkeypatch.setattr(session, "BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(gm, "compare", overwrite_and_compare)
    assert f"{name} changed while" in shell.error(name)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize(("name", "decoy"), [("b\\[c]", "b/[c]"), ("{a,b}", "a"), ("?", "a")])
def test_special_characters_in_file_name_are_literal(shell, suffix, name, decoy):
    save_table(f"{decoy}.{suffix}", {"y": Y, "a": B[:, 1]})
    assert shell.values(save_table(f"{name}.{suffix}", COLUMNS)) == EXPECTED_AUCS


@pytest.mark.parametrize("row", ["0,0.1,,,7", "0,0.1,, ,,,,x,", '0,0.1,"","",7'])
@pytest.mark.parametrize("position", [0, 300])
def test_extra_field_after_empty_fields_is_rejected(shell, row, position):
    shell.write("a.csv", "y,s\n" + "0,0.2\n" * position + f"{row}\n1,0.9\n")
    assert "does not have the 2 cells" in shell.error("a.csv")


def test_separators_in_quotes_are_not_extra_fields(shell):
    text = 'Title\ny,s,note\n0,0.1,"a,,,,b"\n1,0.9,x,,,,,\n'
    assert shell.values(shell.write("a.csv", text)) == {"s": 1}


def test_repeated_column_is_read_if_values_are_equal(shell):
    text = "y,s,y,s\n0,0.1,0,0.10\n1,0.9,1,0.9\n"
    assert shell.values(shell.write("a.csv", text)) == {"s": 1}
    assert "more than one column 's'" in shell.error(shell.write("a.csv", text + "1,0.2,1,\n"))


def test_control_character_in_field_is_read(shell):
    text = 'note,y,s\n"a\x01b",0,0.1\n\x01c,1,0.9\n'
    assert shell.values(shell.write("a.csv", text)) == {"s": 1}


@pytest.mark.parametrize(
    ("name", "template", "limit"),
    [
        ("last.csv", b"y,s,t\n0,0.1,x\n1,0.9,%s\n", "2 MB"),
        ("last.csv.gz", b"y,s,t\n0,0.1,x\n1,0.9,%s", "2 MB"),
        ("first.csv", b"y,s,t\n0,0.1,%s\n1,0.9,x\n", "2 MB"),
        ("a.jsonl", b'{"y":0,"t":"%s"}\n', "16 MB"),
    ],
)
def test_oversized_line_error_names_limit(shell, name, template, limit):
    content = template % (b"x" * 40_000_000)
    shell.write(name, gzip.compress(content, 1) if name.endswith(".gz") else content)
    assert f"limit of {limit}" in shell.error(name)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"_use_new_zipfile_serialization": False}, "1.6"), ({"pickle_protocol": 4}, "protocol")],
)
def test_unsupported_torch_format_error_names_cause(shell, options, cause):
    torch = pytest.importorskip("torch")
    torch.save(
        {name: torch.from_numpy(array) for name, array in COLUMNS.items()}, "m.pt", **options
    )
    result = shell.run("m.pt")
    if result.exit_code:  # Older versions of PyTorch can load the old format safely.
        assert cause in shell.error("m.pt")
    else:
        assert shell.values("m.pt") == EXPECTED_AUCS


def test_results_do_not_contain_absolute_paths(shell):
    with pd.ExcelWriter("truth.xlsx") as workbook:
        pd.DataFrame({"About": ["Labels"]}).to_excel(workbook, sheet_name="About")
        pd.DataFrame({"id": IDS, "y": Y}).to_excel(workbook, sheet_name="Data", index=False)
    np.savez("net_seed3.npz", p=A, classes=[0, 1])
    save_table("other_seed3.csv", {"id": IDS, "pred": Y})
    files = [Path("net_seed3.npz").resolve(), "other_seed3.csv"]
    options = ["--truth", Path("truth.xlsx").resolve(), "--id", "id", "--runs", r"seed\d"]
    result = shell.json(*files, *options, "--report", "report.html")
    assert "Only the sheet 'Data' of truth.xlsx is read." in result["notes"]
    assert shell.values(*files, *options) == {"other": 1, "net": AREAS[0]}
    assert shell.directory.name not in json.dumps(result) + Path("report.html").read_text("utf-8")
