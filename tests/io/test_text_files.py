"""Every text dialect gives the same result, and malformed text an error that names the cause."""

import gzip
import re

import pandas as pd
import pytest

ROWS = [f"{i % 2},0.{i * 7 % 10}5,0.{i * 3 % 8}25" for i in range(12)]
LINES = ["y,a,b", *ROWS]
STANDARD_CSV = "\n".join(LINES) + "\n"
LONG_CSV = STANDARD_CSV + "0,0,0\n" * 50_000


def replace_labels(negative_label, positive_label):
    return re.sub(
        "(?m)^[01]", lambda match: [negative_label, positive_label][int(match[0])], STANDARD_CSV
    )


def add_index_column(index_header, separator=","):
    lines = [index_header + LINES[0], *(f"{i * 5 % 12},{row}" for i, row in enumerate(ROWS))]
    return "\n".join(lines).replace(",", separator)


DIALECTS = {
    "semicolons": STANDARD_CSV.replace(",", ";"),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "bars": STANDARD_CSV.replace(",", "|"),
    "spaces": STANDARD_CSV.replace(",", " "),
    "aligned": "  " + STANDARD_CSV.replace(",", "   "),
    "title": "My report\n\n" + STANDARD_CSV,
    "padded title": "Report,,\n,,\n" + STANDARD_CSV,
    "a title with the label's name": "Predictions of y\nSaved on Monday, at 9\n" + STANDARD_CSV,
    "comments": "# model: a, b\n# seed: 1\n" + STANDARD_CSV,
    "settings above": "label,y\nseed,3\n\n" + STANDARD_CSV,
    "savetxt": "# " + STANDARD_CSV,
    "sep=": "sep=;\n" + STANDARD_CSV.replace(",", ";"),
    "unnamed last column": STANDARD_CSV.replace("b\n", "b,\n").replace("25\n", "25,x\n"),
    "percent": re.sub(r",0\.(\d\d)(\d?)", r",\1.\g<2>0%", STANDARD_CSV),
    "percent with commas": re.sub(
        r";0\.(\d\d)(\d?)", r";\1,\g<2>0 %", STANDARD_CSV.replace(",", ";")
    ),
    "bom": "\ufeff" + STANDARD_CSV,
    "bom and quotes": "\ufeff" + re.sub(r"[^,\n]+", r'"\g<0>"', STANDARD_CSV),
    "bom and spaces": "\ufeff" + STANDARD_CSV.replace(",", " "),
    "crlf": STANDARD_CSV.replace("\n", "\r\n"),
    "cr cr lf": STANDARD_CSV.replace("\n", "\r\r\n"),
    "cr": STANDARD_CSV.replace("\n", "\r"),
    "mixed line ends": STANDARD_CSV.replace("\n", "\r\n", 5),
    "blank rows": "\n\n" + STANDARD_CSV.replace("\n", "\n  \n\n", 3) + "\n",
    "separator rows": ",,\n" + STANDARD_CSV.replace("\n", "\n,,\n", 3) + ",\n,,,,\n",
    "trailing separator": STANDARD_CSV.replace("\n", ",\n"),
    "decimal commas": STANDARD_CSV.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": STANDARD_CSV.replace(",", "\t").replace(".", ","),
    "decimal commas and spaces": STANDARD_CSV.replace(",", " ").replace(".", ","),
    "decimal commas in quotes": re.sub(r"0\.(\d+)", r'"0,\1"', STANDARD_CSV),
    "padding": STANDARD_CSV.replace(",", " ,\u00a0 "),
    "header case": STANDARD_CSV.replace("y", "Y"),
    "pandas index": add_index_column(","),
    "R index": add_index_column("", " "),
    "R index and tabs": add_index_column("", "\t"),
    "1.0": replace_labels("0.0", "1.0"),
    "1e+00": replace_labels("0.000e+00", "1.000e+00"),
    "TRUE": replace_labels("FALSE", "TRUE"),
    "Yes": replace_labels("No", "Yes").replace("Yes", "yes", 1),
    "apostrophes": STANDARD_CSV.replace("b\n", "b,note\n")
    .replace("25\n", "25,'tis\n", 1)
    .replace("625", "625,dogs'"),
    "other separators": "y;a;b;x, z\n"
    + "".join(f"{r.replace(',', ';')};a,b,c,d,e,f\n" for r in ROWS),
    "line break in a field": STANDARD_CSV.replace("b\n", "b,note\n").replace(
        "25\n", '25,"x\n1,0,0"\n', 1
    ),
}


@pytest.fixture
def expected(shell):
    return shell.json(shell.write("clean.csv", STANDARD_CSV))


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_csv_dialect_matches_standard_csv(shell, expected, text):
    assert shell.json(shell.write("a.csv", text)) == expected


@pytest.mark.parametrize("name", ["a.tsv.gz", "A.CSV.GZ"])
def test_gzip_file_matches_uncompressed_file(shell, expected, name):
    assert shell.json(shell.write(name, gzip.compress(DIALECTS["tabs"].encode()))) == expected


@pytest.mark.parametrize("label_type", [int, bool, float, str])
def test_parquet_and_json_lines_match_csv(shell, expected, label_type):
    frame = pd.read_csv("clean.csv").astype({"y": label_type})
    frame.to_parquet("a.parquet", index=True)
    for name in ("a.jsonl", "a.jsonl.gz"):
        frame.to_json(name, orient="records", lines=True)
    assert [shell.json(name) for name in ("a.parquet", "a.jsonl", "a.jsonl.gz")] == [expected] * 3


@pytest.mark.parametrize("source", ["parts", "parts/**/part-*"])
def test_shards_match_single_file_and_errors_name_shard(shell, expected, source):
    frame = pd.read_csv("clean.csv")
    shell.write("parts/_SUCCESS", "")
    shell.write(
        "parts/rest/part-2.csv",
        frame[5:][["b", "y", "a"]].rename(columns=str.upper).to_csv(index=False),
    )
    shell.write("parts/part-1.csv", LINES[0])
    frame[:5].to_parquet("parts/part-0.parquet")
    assert shell.json(source) == expected
    shell.write("parts/part-3.csv", "y,a,b\n0,0.1,0.1\n1,x,0.1\n")
    assert "part-3.csv, column 'a': the cell in data row 2" in shell.error(source)
    shell.write("parts/part-3.csv", "y,a\n0,0.1\n")
    assert "part-3.csv has no column 'b'" in shell.error(source)


@pytest.mark.parametrize("field", ["1e-300", '"0,001"'])
def test_late_decimals_keep_their_precision(shell, field):
    assert shell.values(shell.write("a.csv", "y,a\n" + "0,0\n" * 50_000 + f"1,{field}\n")) == {
        "a": 1
    }


MALFORMED_FILES = {
    "a label named like the column": (
        replace_labels("n", "y").replace("y,a", "t,a"),
        "no column 'y'",
    ),
    "decimal commas and a last separator": ("y,a,\n0,0,25\n1,0,75\n", "decimal comma"),
    "too wide": ("y" + ",a" * 200_000 + "\n", "the limit is 32,768"),
    "units": (STANDARD_CSV.replace("\n", "\n-,p,p\n", 1), "row of units"),
    "totals": (STANDARD_CSV + "Total,5.5,4.1\n", "row of totals"),
    "sums": (STANDARD_CSV + "6,5.5,4.1\n", "row of totals"),
    "totals with no label": (STANDARD_CSV + ",5.5,4.1\n", "row of totals"),
    "latin-1": (STANDARD_CSV.replace("a", "é").encode("latin-1"), "--encoding"),
    "utf-16": (STANDARD_CSV.encode("utf-16"), "--encoding"),
    "bare decimal commas": (STANDARD_CSV.replace(".", ","), "decimal comma"),
    "late long row": (LONG_CSV + "1,0,5,0.3\n", "The row is: 1 | 0 | 5 | 0.3"),
    "gap between spaces": (DIALECTS["spaces"] + "1  0.3\n", "does not have the 3 cells"),
    "open quote": ('y,a,note\n0,0.1,x\n1,0.2,"x\n' + "0,0.3,x\n" * 9, "quote"),
    "late open quote": (LONG_CSV + '1,0.2,"0.1\n0,0.3,0.1\n', "never closed"),
    "two stray quotes": ('y,a,n\n0,0.1,"so\n1,0.2,x\n0,0.3,"bad\n1,0.4,x\n', "never closed"),
    "underscore": (STANDARD_CSV + "1,1_0,0\n", "is not a finite number: '1_0'"),
    "stray prediction": ("y,a\n" + "0,0\n1,1\n" * 40 + "1,2\n", "data row 81 is not a class"),
    "the other class": ("y,p_0\n0,0.9\n1,0.2\n", "would rank backwards"),
    "thousands": ('y,a\n0,950\n1,"1,234"\n', "thousands separator: '1,234'"),
    "invalid field": (
        LONG_CSV + "1,oops,0\n",
        "a.csv, column 'a': the cell in data row 50,013 is not a",
    ),
    "infinity": (STANDARD_CSV + "1,inf,0\n", "is not a finite number: 'inf'"),
    "NaN": (STANDARD_CSV + "1,NaN,0\n", "is missing: 'NaN'"),
    "short row": (STANDARD_CSV + "1,0.5\n", "column 'b': the cell in data row 13 is empty"),
    "no label": (STANDARD_CSV + "NA,0.5,0.5\n", "column 'y': the cell in data row 13 is missing"),
    "bad label": (STANDARD_CSV + "l,0.5,0.5\n", "data row 13 is not a class"),
    "same name": (STANDARD_CSV.replace("b", "a"), "more than one column 'a'"),
    "near name": (STANDARD_CSV.replace("y", "y_"), "no column 'y'. Did you mean 'y_'?"),
    "no scores": ("y,a\n0,x\n1,z\n", "no column of scores"),
    "no rows": ("y,a\n", "has no rows"),
    "empty": ("", "is empty"),
    "blank": ("\n\n", "is empty"),
}


@pytest.mark.parametrize(("text", "message"), MALFORMED_FILES.values(), ids=MALFORMED_FILES)
def test_malformed_csv_error_names_cause(shell, text, message):
    assert message in shell.error(shell.write("a.csv", text))


def test_unreadable_file_error_names_cause(shell):
    assert "cannot be read" in shell.error(shell.write("a.parquet", STANDARD_CSV))
    assert "workbook" in shell.error(shell.write("a.xlsx", "PK"))
    assert "absent.csv is not there" in shell.error("absent.csv")
    assert "No file matches" in shell.error("*.tsv")


def test_drop_missing_drops_rows_for_all_models(shell, expected):
    text = STANDARD_CSV + "1,,0.9\nNA,0.1,0.2\n0,0.3,null\n"
    notes = ["Dropped 3 rows with missing cells, of 15.", *expected["notes"]]
    assert shell.json(shell.write("a.csv", text), "--drop-missing") == expected | {"notes": notes}
    assert "not a finite" in shell.error(shell.write("a.csv", text + "1,x,0\n"), "--drop-missing")


def test_large_integers_keep_their_precision(shell):
    assert shell.values(shell.write("a.csv", f"y,a\n0,{2**60}\n1,{2**60 + 1}\n")) == {"a": 1}


def test_na_is_missing_among_predicted_classes_and_clusters(shell):
    shell.write("a.csv", "y,m,c\ncat,CAT,1\ndog,NA,2\neel,eel,NA\ndog,dog,3\neel,eel,4\n")
    assert shell.values("a.csv", "--cluster", "c", "--drop-missing", metric="accuracy") == {"m": 1}
    assert "Dropped 2 rows" in shell.remarks
