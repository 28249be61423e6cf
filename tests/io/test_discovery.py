"""Each row in a directory is read exactly once, or the error names the ambiguous file."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from tests.cli.predictions import AREAS, ROWS, A, Y, save_table

TABLE = pd.DataFrame({"y": Y, "a": A[:, 1]})
FIRST, SECOND = TABLE[:25], TABLE[25:]
TEXT = SECOND.to_csv(index=False).encode()


@pytest.mark.parametrize("duplicate_path", ["t/p.parquet", "t/p.csv.gz", "t/p.jsonl"])
@pytest.mark.parametrize("source", ["t", "t/*"])
def test_same_table_in_two_formats_is_rejected(shell, duplicate_path, source):
    save_table("t/p.csv", TABLE)
    save_table(duplicate_path, TABLE)
    assert "count twice" in shell.error(source)
    assert shell.json("t/*.csv")["rows"] == ROWS


@pytest.mark.parametrize("name", ["part-00003", "000001_0", "b.csv.bz2", "part-2.dat", "b.orc"])
def test_shard_with_unknown_suffix_is_rejected(shell, name):
    save_table("t/part-1.csv", FIRST)
    assert f"{name} may hold rows" in shell.error(Path(shell.write(f"t/{name}", TEXT)).parent)


def test_directory_scan_skips_non_data_files_and_follows_symlinks(shell):
    save_table("t/part-1.csv", FIRST)
    for name in ("README", "notes.md", "roc.png", "part-1.csv.md5", "_temporary/part-1.csv"):
        shell.write(f"t/{name}", "x")
    shell.write("elsewhere/part-2.csv.zst", pa.compress(TEXT, "zstd", asbytes=True))
    Path("t/link").symlink_to("../elsewhere")
    Path("t/loop").symlink_to(".")
    assert shell.values("t") == {"a": AREAS[0]}
    Path("t/part-3.csv").symlink_to("gone.csv")
    assert "part-3.csv" in shell.error("t")


@pytest.fixture
def write_delta_commit(shell):
    def write_commit(version, *actions):
        lines = "\n".join(map(json.dumps, [{"commitInfo": {}}, *actions]))
        return Path(shell.write(f"t/_delta_log/{version:020}.json", lines))

    for name, rows in [("old", TABLE), ("day=1 a/new", FIRST), ("more", SECOND), ("lost", FIRST)]:
        save_table(f"t/{name}.parquet", rows)
    write_commit(0, {"add": {"path": "old.parquet"}})
    write_commit(1, {"remove": {"path": "old.parquet"}}, {"add": {"path": "day=1%20a/new.parquet"}})
    write_commit(2, {"add": {"path": "more.parquet"}})
    return write_commit


@pytest.mark.parametrize("source", ["t", "t/**/*.parquet"])
def test_delta_table_reads_only_active_files(shell, write_delta_commit, source):
    assert shell.values(source) == {"a": AREAS[0]}
    assert shell.json(source)["rows"] == ROWS


def test_unsupported_versioned_tables_are_rejected(shell, write_delta_commit):
    write_delta_commit(3, {"add": {"path": "more.parquet", "deletionVector": {"cardinality": 2}}})
    assert "marked as deleted" in shell.error("t")
    write_delta_commit(3, {"add": {"path": "gone.parquet"}})
    assert "lacks its file gone.parquet" in shell.error("t")
    write_delta_commit(3, {"add": 1})
    assert "log cannot be read" in shell.error("t")
    write_delta_commit(0).unlink()
    assert "does not go back" in shell.error("t")
    shell.write("ice/metadata/v1.metadata.json", "{}")
    assert "Iceberg" in shell.error(Path(save_table("ice/data/p.parquet", TABLE)).parent)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
def test_corrupt_gzip_is_rejected(shell, name):
    text = TEXT if "csv" in name else SECOND.to_json(orient="records", lines=True).encode()
    compressed = gzip.compress(text)
    assert shell.json(shell.write(name, compressed))["rows"] == len(SECOND)
    for damaged in (
        compressed[:-8] + bytes(4) + compressed[-4:],
        compressed[:-8],
        compressed[:200],
    ):
        assert "is damaged" in shell.error(shell.write(name, damaged))


def test_truncated_zstd_is_rejected(shell):
    rows = b"".join(b"%d,0.%d\n" % (index % 2, index) for index in range(50_000))
    frames = [pa.compress(chunk, "zstd", asbytes=True) for chunk in (b"y,a\n", rows)]
    compressed = b"".join(frames)
    assert shell.json(shell.write("a.csv.zst", compressed))["rows"] == 50_000
    assert "cut short" in shell.error(shell.write("a.csv.zst", compressed[: len(compressed) // 2]))
