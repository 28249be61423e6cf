"""Resolves a path, directory or glob to the files of a table.

Also validates compressed files, since DuckDB silently reads only part of a truncated one, and
excludes the stale data files of a Delta table.
"""

import glob
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO
from urllib.parse import unquote

from gpumetrics.exceptions import InputError

CODECS_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD_MAGIC_NUMBER, _ZSTD_RLE_BLOCK = 0xFD2FB528, 1

_EXPORT_REMEDY = "Export the table's current rows to Parquet, and pass that file."

PARQUET_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES = (
    (".parquet", ".pq"),
    (".jsonl", ".ndjson", ".json"),
    (".csv", ".tsv", ".txt"),
)
ARROW_SUFFIXES, ARRAY_SUFFIXES = (
    (".arrow", ".feather", ".ipc"),
    (".npy", ".npz", ".safetensors", ".pt", ".pth"),
)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *JSON_SUFFIXES, *TEXT_SUFFIXES)

_OTHER_TABLE_SUFFIXES = (".avro", ".numbers", ".orc", ".parq", ".psv", ".tab", *WORKBOOK_SUFFIXES)
_BUILD_FILES = ("Makefile", "Dockerfile")
_CHECKSUM_SUFFIXES = (".crc", ".md5", ".sha1", ".sha256")
_SHARD_NAME = re.compile(r"(?i)(part|shard|chunk)[_.-]?\d")
_GLOB_REMEDY = "Give the files that belong to the table as a glob in quotes"


def list_table_files(source: str) -> list[Path]:
    """Return the files of the table at `source`: a path, a directory, a glob or "-"."""
    path = Path(source).expanduser()
    if source == "-" or path.is_file() or path.is_fifo():
        return [path]
    if path.is_dir():
        files = _list_directory_tables(path)
    elif path.exists():
        raise InputError(
            "not_regular_file",
            "{source} is not a regular file. Save it to one first.",
            source=source,
        )
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = [file for file in matches if not file.is_dir()]
    stale_files = find_stale_files(
        [file for file in files if get_format_suffix(file) in PARQUET_SUFFIXES]
    )
    if files := [
        file for file in sorted(files, key=_get_natural_sort_key) if file not in stale_files
    ]:
        _validate_no_duplicate_files(files)
        return files
    if path.is_dir():
        raise InputError(
            "no_readable_file",
            "The directory {source} has no file of a format that is read.",
            source=source,
        )
    if "*" in source:
        raise InputError("unmatched_glob", "No file matches {source}.", source=source)
    raise InputError("file_not_found", "{source} is not there.", source=source)


def expand_array_files(source: str) -> list[str]:
    """Expand a directory or glob that has array files and no tables, else return `[source]`.

    Each array file is then a separate model, as if the shell had expanded the glob.
    """
    if (path := Path(source).expanduser()).is_dir():
        files = list(_iterate_visible_files(path, set()))
    else:
        files = [] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    array_files = [str(file) for file in files if get_format_suffix(file) in ARRAY_SUFFIXES]
    has_tables = any(get_format_suffix(file) in TABLE_SUFFIXES for file in files)
    return array_files if array_files and not has_tables else [source]


def get_display_name(source: str | Path) -> str:
    """Return the name of `source` for a report, which must not reveal an absolute path."""
    if str(source) == "-":
        return "standard input"
    path = Path(source).expanduser()
    return path.name if path.is_absolute() else str(source)


def get_format_suffix(path: Path) -> str:
    return strip_compression_suffix(path).suffix.lower()


def strip_format_suffix(path: Path) -> Path:
    """Return `path` without a format suffix such as ".csv" or ".csv.gz"."""
    is_known = get_format_suffix(path) in (*TABLE_SUFFIXES, *ARRAY_SUFFIXES, *WORKBOOK_SUFFIXES)
    return strip_compression_suffix(path).with_suffix("") if is_known else path


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a compression suffix such as ".gz"."""
    # Parquet compresses its pages internally. A name such as "a.parquet.snappy" gives the codec.
    is_parquet = Path(path.stem).suffix.lower() == ".parquet"
    suffixes = [*CODECS_BY_SUFFIX, *[".snappy", ".lz4", ".br", ".brotli"] * is_parquet]
    return path.with_suffix("") if path.suffix.lower() in suffixes else path


def _get_natural_sort_key(path: Path) -> list[int | str]:
    """Return a key that sorts digit sequences by value: "part-2" before "part-10"."""
    tokens = re.split(r"([0-9]+)", path.as_posix())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _list_directory_tables(directory: Path) -> list[Path]:
    files = list(_iterate_visible_files(directory, set()))
    for file in files:
        if get_format_suffix(file) not in TABLE_SUFFIXES and _may_hold_rows(file):
            raise InputError(
                "unrecognized_shard",
                "{file} may hold rows of the table in {directory}, but its name does not end like "
                "a file that is read. {remedy}.",
                file=str(file),
                directory=str(directory),
                remedy=_GLOB_REMEDY,
            )
    return [file for file in files if get_format_suffix(file) in TABLE_SUFFIXES]


def _iterate_visible_files(directory: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield files recursively, following symbolic links and visiting each directory once."""
    seen.add(directory.resolve())
    for name in sorted(os.listdir(directory)):
        if name[0] == "." or (name[0] == "_" and "=" not in name):  # Hidden in Spark and Hive.
            continue
        if not (path := directory / name).is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _iterate_visible_files(path, seen)


def _may_hold_rows(file: Path) -> bool:
    """Return True for a name like "part-00003" or "a.csv.bz2", but not "README" or "plot.png"."""
    suffixes = [suffix.lower() for suffix in strip_compression_suffix(file).suffixes]
    if not suffixes or suffixes[-1][1:].isdigit():
        return not (file.name.isupper() and file.name.isalpha()) and file.name not in _BUILD_FILES
    is_table = any(suffix in (*TABLE_SUFFIXES, *_OTHER_TABLE_SUFFIXES) for suffix in suffixes)
    return suffixes[-1] not in _CHECKSUM_SUFFIXES and (
        is_table or bool(_SHARD_NAME.match(file.name))
    )


def _validate_no_duplicate_files(files: list[Path]) -> None:
    files_by_stem: dict[Path, Path] = {}
    for file in files:
        if (
            duplicate := files_by_stem.setdefault(strip_format_suffix(file.resolve()), file)
        ) is not file:
            raise InputError(
                "duplicate_shards",
                "{duplicate} and {file} may hold the same rows, which would count twice. {remedy}, "
                "or rename one if both do.",
                duplicate=str(duplicate),
                file=str(file),
                remedy=_GLOB_REMEDY,
            )


def find_stale_files(parquet_files: list[Path]) -> set[Path]:
    """Return the `parquet_files` that are on disk but not active in their Delta table's log.

    Raise for Hudi and Iceberg tables, whose logs are not supported.
    """
    resolved_paths = {file: file.parent.resolve() / file.name for file in parquet_files}
    stale_paths: set[Path] = set()
    for directory in {parent for path in resolved_paths.values() for parent in path.parents}:
        if (directory / ".hoodie").is_dir() or any(directory.glob("metadata/*.metadata.json")):
            raise InputError(
                "unsupported_table_format",
                "{directory} is a Hudi or Iceberg table, whose files include old rows. {remedy}",
                directory=str(directory),
                remedy=_EXPORT_REMEDY,
            )
        if (directory / "_delta_log").is_dir():
            active_paths = _replay_delta_log(directory)
            stale_paths |= {
                path for path in resolved_paths.values() if path.is_relative_to(directory)
            } - active_paths
    return {file for file, path in resolved_paths.items() if path in stale_paths}


def _replay_delta_log(table: Path) -> set[Path]:
    """Return the active data files of the Delta table in the directory `table`."""

    def create_error(cause: str) -> InputError:
        return InputError(
            "unreadable_delta_table",
            "{table} is a Delta table {cause}. {remedy}",
            table=str(table),
            cause=cause,
            remedy=_EXPORT_REMEDY,
        )

    commits = sorted(file for file in table.glob("_delta_log/*.json") if file.stem.isdigit())
    if not commits or [int(commit.stem) for commit in commits] != list(range(len(commits))):
        raise create_error("whose log does not go back to its start")
    deletion_vectors: dict[str, object] = {}  # by active file
    try:
        for commit in commits:
            actions = [json.loads(line) for line in commit.read_bytes().splitlines() if line]
            for removed in (action["remove"] for action in actions if action.get("remove")):
                deletion_vectors.pop(unquote(removed["path"]), None)
            for added in (action["add"] for action in actions if action.get("add")):
                deletion_vectors[unquote(added["path"])] = added.get("deletionVector")
    except (ValueError, LookupError, AttributeError, TypeError):
        raise create_error("whose log cannot be read") from None
    if any(deletion_vectors.values()):
        raise create_error("with rows that are only marked as deleted")
    if missing_files := [name for name in deletion_vectors if not (table / name).is_file()]:
        raise create_error(f"that lacks its file {missing_files[0]}")
    return {table / name for name in deletion_vectors}


def open_text(path: Path, encoding: str) -> TextIO:
    codec = CODECS_BY_SUFFIX.get(path.suffix.lower())
    if codec == "zstd":
        raise InputError(
            "encoding_with_zstd",
            "--encoding does not apply to {path}. Decompress it first.",
            path=str(path),
        )
    if codec == "gzip":
        return gzip.open(path, "rt", encoding=encoding, newline="")
    return path.open(encoding=encoding, newline="")


def validate_compression(path: Path) -> str:
    """Validate that a compressed file is complete, and return DuckDB's name for its codec."""
    codec = CODECS_BY_SUFFIX.get(path.suffix.lower(), "uncompressed")
    try:
        if codec == "gzip":
            with gzip.open(path) as file:
                while file.read(1 << 20):
                    pass
        elif codec == "zstd":
            _validate_zstd_frames(path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            "corrupt_compressed_file",
            "{path} is damaged ({cause}). Copy or write it again.",
            path=str(path),
            cause=str(error),
        ) from None
    return codec


def _validate_zstd_frames(path: Path) -> None:
    """Raise `EOFError` if a Zstandard frame is truncated.

    DuckDB verifies a frame's checksum, but not that the frame ends. This reads only the frame and
    block headers, so it needs no decompressor.
    """
    with path.open("rb") as file:

        def read_integer(size: int) -> int:
            if len(raw := file.read(size)) < size:
                raise EOFError("it is cut short")
            return int.from_bytes(raw, "little")

        def skip_bytes(size: int) -> None:
            if file.seek(size, os.SEEK_CUR) > file_size:
                raise EOFError("it is cut short")

        file_size = path.stat().st_size
        while file.peek(1):
            if read_integer(4) != _ZSTD_MAGIC_NUMBER:  # A skippable frame, which states its size.
                skip_bytes(read_integer(4))
                continue
            flags, is_last = read_integer(1), 0
            is_single_segment, has_checksum = flags >> 5 & 1, flags >> 2 & 1
            content_size_bytes = (is_single_segment, 2, 4, 8)[flags >> 6]
            skip_bytes(1 - is_single_segment + (0, 1, 2, 4)[flags & 3] + content_size_bytes)
            while not is_last:
                block_header = read_integer(3)
                is_last = block_header & 1
                skip_bytes(1 if block_header >> 1 & 3 == _ZSTD_RLE_BLOCK else block_header >> 3)
            skip_bytes(4 * has_checksum)
