"""Base classes that expose one file of a table as a DuckDB relation."""

import contextlib
import glob
import os
import re
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import duckdb
import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.io.discovery import open_text, validate_compression
from gpumetrics.io.session import ReadSession
from gpumetrics.io.value_parsing import build_fast_number_sql, build_list_sql, build_text_sql

MAX_COLUMN_COUNT = 32_768
STANDARD_INPUT = Path("-")
MAX_LINE_BYTES = 2_000_000  # DuckDB's default
LINE_TOO_LONG = "A line is longer than the limit of 2 MB. Save the table as Parquet."
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"

SqlBuilder = Callable[[str], str]
"""Builds an SQL expression from a column reference."""


class ReadHints(NamedTuple):
    """The options that guide the parsing of a file."""

    columns: Collection[str] = ()  # expected column names, which identify the header row
    encoding: str | None = None


class Shard(ABC):
    """One file of a table.

    `column_refs` holds an SQL expression for each of `column_names`. An unnamed column has the name
    "".
    """

    column_names: list[str]
    column_refs: list[str]
    has_random_access = True  # whether one column can be read without the others
    multiline_field_count = 0  # the number of fields of a text file that span lines
    expects_decimal_commas = False  # whether a text file's style suggests them

    def __init__(self, session: ReadSession, path: Path, hints: ReadHints) -> None:
        self.path, self._session, self._hints = path, session, hints
        self._execute = session.connection.execute
        self.numeric_dtypes: dict[str, str] = {}  # dtype by reference, for numeric columns
        self.list_dtypes: dict[str, str] = {}  # element dtype by reference, for lists of numbers
        self.notes: list[str] = []  # parsing decisions to report to the user
        # The shapes of the arrays whose length differs from the row count, by name.
        self.non_column_shapes: dict[str, tuple[int, ...]] = {}
        if path.is_file() and path != STANDARD_INPUT:
            session.change_detector.watch_file(path)
            if not path.stat().st_size:
                raise InputError("empty_file", "{path} is empty.", path=str(path))
        with self._translate_duckdb_errors():
            self._read_schema()
        folded_names = set(map(str.casefold, self.column_names))
        self.partition_values = {
            k: v for k, v in _parse_hive_partitions(path) if k.casefold() not in folded_names
        }
        self.column_names = [*self.column_names, *self.partition_values]
        self.column_refs = [*self.column_refs, *self.partition_values.values()]

    @abstractmethod
    def _read_schema(self) -> None:
        """Read the file's column names, and pass them to `_set_columns`."""

    def _set_columns(self, names: list[str], table: str = "") -> None:
        """Define the columns. Without `table`, set `_table_sql` or override `_get_relation`."""
        self._validate_column_count(len(names))
        self.column_names = [name.strip() for name in names]
        self.column_refs = [f"c{index}" for index in range(len(names))]
        self._table_sql = f"{table} AS t({', '.join(self.column_refs)})"

    def _validate_column_count(self, column_count: int) -> None:
        if column_count > MAX_COLUMN_COUNT:
            raise InputError(
                "too_many_columns",
                "{path} has {column_count:,} columns, and the limit is {limit:,}. Save each model "
                "as an array, or as one column of lists.",
                path=str(self.path),
                column_count=column_count,
                limit=MAX_COLUMN_COUNT,
            )

    def _build_file_sql(self, path: Path) -> str:
        """Return a DuckDB glob that matches only `path`."""
        path = path.resolve()
        if os.sep != "\\" and "\\" in str(path):  # DuckDB's globs treat it as a separator.
            (link := self._session.generate_path()).symlink_to(path)
            path = link
        return quote_sql_string(glob.escape(str(path)))

    def _get_relation(self, column_refs: list[str]) -> str:
        """Return SQL for a relation that has at least `column_refs`."""
        return self._table_sql

    def load_columns(self, column_refs: list[str], score_refs: Collection[str]) -> None:  # noqa: B027
        """Cache `column_refs` for repeated reads. `score_refs` may be cached as numbers."""

    def release_columns(self) -> None:  # noqa: B027
        """Free the cache that `load_columns` created."""

    def is_numeric_column(self, column_ref: str) -> bool:
        return column_ref in self.numeric_dtypes

    def are_columns_equal(self, column_refs: list[str]) -> bool:
        """Return whether all `column_refs` hold the same text or number in every row."""
        first, *others = column_refs
        conditions = [
            f"({build_text_sql(first)} IS NOT DISTINCT FROM {build_text_sql(other)} "
            f"OR coalesce({build_fast_number_sql(first)} = {build_fast_number_sql(other)}, false))"
            for other in others
        ]
        query = f"coalesce(bool_and({' AND '.join(conditions)}), true)"
        return bool(self._select_arrays([query], self._get_relation(column_refs))[0][0])

    @cached_property
    def row_count(self) -> int:
        with self._translate_duckdb_errors():
            return int(
                self._execute(f"SELECT count(*) FROM {self._get_relation([])}").fetchall()[0][0]
            )

    def fetch_columns(
        self, build_sql: SqlBuilder, column_refs: list[str], max_rows: int | None = None
    ) -> list[HostArray]:
        """Evaluate `build_sql` on each column, and return arrays that are masked where NULL."""
        return self._select_arrays(
            list(map(build_sql, column_refs)), self._get_relation(column_refs), max_rows
        )

    def fetch_numbers(
        self, column_refs: list[str], build_sql: SqlBuilder = build_fast_number_sql
    ) -> list[HostArray]:
        """Fetch columns as numbers, parsing those that are text with `build_sql`."""
        arrays = self.fetch_columns(
            lambda column_ref: (
                column_ref if column_ref in self.numeric_dtypes else build_sql(column_ref)
            ),
            column_refs,
        )
        return [
            array.astype(self.numeric_dtypes.get(column_ref, array.dtype), copy=False)
            for column_ref, array in zip(column_refs, arrays, strict=True)
        ]

    def fetch_matrix(self, column_ref: str) -> HostArray | None:
        """Stack a column of lists, with NaN for missing values. Return None if it is ragged."""
        lists_sql = column_ref if column_ref in self.list_dtypes else build_list_sql(column_ref)
        (lengths,) = self.fetch_columns(lambda _: f"coalesce(len({lists_sql}), 0)", [column_ref])
        lengths = np.ma.getdata(lengths)
        width, is_present = lengths.max(), lengths > 0
        if not width or (lengths[is_present] != width).any():
            return None
        (flat,) = self.fetch_columns(lambda _: f"unnest({lists_sql})", [column_ref])
        if np.ma.is_masked(flat) or not is_present.all():
            matrix = np.full((len(lengths), width), np.nan)
            matrix[is_present] = np.ma.filled(flat.astype(float), np.nan).reshape(-1, width)
            return matrix
        flat = np.ma.getdata(flat).astype(self.list_dtypes.get(column_ref, flat.dtype), copy=False)
        return flat.reshape(len(lengths), width)

    def insert_into(self, table: str, selection: str, column_refs: list[str]) -> None:
        with self._translate_duckdb_errors():
            self._execute(
                f"INSERT INTO {table} SELECT {selection} FROM {self._get_relation(column_refs)}"
            )

    def _select_arrays(
        self, expressions: list[str], relation: str, max_rows: int | None = None
    ) -> list[HostArray]:
        select_list = ", ".join(
            f"{expression} AS v{index}" for index, expression in enumerate(expressions)
        )
        limit = f"LIMIT {max_rows}" if max_rows else ""
        with self._translate_duckdb_errors():
            cursor = self._execute(f"SELECT {select_list} FROM {relation} {limit}")
            return [np.ma.asarray(column) for column in cursor.fetchnumpy().values()]

    @contextlib.contextmanager
    def _translate_duckdb_errors(self) -> Iterator[None]:
        """Convert DuckDB's errors into an `InputError` that names the file."""
        try:
            yield
        except duckdb.OutOfMemoryException:
            raise
        except duckdb.Error as error:
            # Drop the trailing advice on DuckDB's options, which users cannot set.
            cause = re.split(r"Possible |The search space|Try |LINE \d", str(error))[0]
            cause = " ".join(cause.removeprefix("Invalid Input Error:").split())[:400]
            if "Invalid unicode" in str(error):
                cause = "It is not UTF-8. If it is text, name its encoding with --encoding."
                cause += " Give any other format as a file." * (not self.path.is_file())
            # The second is DuckDB's error for a line that is longer than its read buffer.
            elif re.search("Maximum line size|does not support a full read", str(error)):
                cause = LINE_TOO_LONG
            elif "maximum_object_size" in str(error):
                cause = "An object is larger than the limit of 16 MB. Save the table as Parquet."
            raise InputError(
                "unreadable_file",
                "{path} cannot be read. {cause}",
                path=str(self.path),
                cause=cause,
            ) from None


class RowOrientedShard(Shard):
    """A file in a row-oriented format, whose columns are best parsed together in one pass."""

    has_random_access = False
    _loaded_table: str | None = None  # the DuckDB table that `load_columns` created
    _loaded_text_refs: Collection[str] = ()  # the columns that it holds as text
    _loaded_numeric_refs: Collection[str] = ()  # the columns that it holds as numbers

    def _prepare_file_arguments(self) -> str:
        """Return DuckDB's arguments for the file, or for a rereadable UTF-8 copy of it."""
        self._readable_path = self._materialize_file()
        self._codec = validate_compression(self._readable_path)
        if encoding := self._hints.encoding:
            self._readable_path, self._codec = self._transcode_to_utf8(encoding), "uncompressed"
        file_sql = self._build_file_sql(self._readable_path)
        return f"{file_sql}, hive_partitioning=false, compression='{self._codec}'"

    def _materialize_file(self) -> Path:
        """Return the path of a regular file, copying a pipe since it can be read only once."""
        if self.path != STANDARD_INPUT and self.path.is_file():
            return self.path
        with (copy := self._session.generate_path()).open("wb") as target:
            if self.path == STANDARD_INPUT:
                shutil.copyfileobj(sys.stdin.buffer, target)
            else:
                with self.path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, target)
        return copy

    def _transcode_to_utf8(self, encoding: str) -> Path:
        copy = self._session.generate_path()
        try:
            with (
                open_text(self._readable_path, encoding) as text,
                copy.open("w", encoding="utf-8", newline="") as target,
            ):
                shutil.copyfileobj(text, target)
        except UnicodeError as error:
            raise InputError(
                "encoding_mismatch",
                "{path} is not in the encoding {encoding}: {cause}.",
                path=str(self.path),
                encoding=encoding,
                cause=str(error),
            ) from None
        return copy

    def load_columns(self, column_refs: list[str], score_refs: Collection[str]) -> None:
        file_refs = [
            column_ref
            for column_ref in dict.fromkeys(column_refs)
            if column_ref not in self.partition_values.values()
        ]
        if file_refs and not self._loaded_table:
            with self._translate_duckdb_errors():
                self._load_table(file_refs, score_refs)

    def _load_table(self, column_refs: list[str], score_refs: Collection[str]) -> None:
        self._copy_columns(column_refs, {}, self._table_sql)

    def _copy_columns(
        self, column_refs: list[str], numeric_sql: dict[str, str], table: str
    ) -> None:
        """Cache columns of `table`. `numeric_sql` has the casts of those to store as numbers."""
        name, columns = (
            self._session.generate_name(),
            (f"{numeric_sql.get(ref, ref)} AS {ref}" for ref in column_refs),
        )
        self._execute(f"CREATE TEMP TABLE {name} AS SELECT {', '.join(columns)} FROM {table}")
        self._loaded_table, self._loaded_numeric_refs = name, numeric_sql.keys()
        self._loaded_text_refs = {
            *column_refs,
            *self.partition_values.values(),
        } - numeric_sql.keys()

    def release_columns(self) -> None:
        if self._loaded_table:
            self._execute(f"DROP TABLE {self._loaded_table}")
        self._loaded_table, self._loaded_text_refs, self._loaded_numeric_refs = None, (), ()

    def is_numeric_column(self, column_ref: str) -> bool:
        return column_ref in self._loaded_numeric_refs

    def _get_relation(self, column_refs: list[str]) -> str:
        return (
            self._loaded_table
            if self._loaded_table and all(ref in self._loaded_text_refs for ref in column_refs)
            else self._table_sql
        )

    def fetch_numbers(
        self, column_refs: list[str], build_sql: SqlBuilder = build_fast_number_sql
    ) -> list[HostArray]:
        are_loaded = all(
            column_ref in self._loaded_numeric_refs or column_ref in self._loaded_text_refs
            for column_ref in column_refs
        )
        if build_sql is not build_fast_number_sql or not (self._loaded_table and are_loaded):
            return super().fetch_numbers(column_refs, build_sql)
        return self._select_arrays(
            [ref if ref in self._loaded_numeric_refs else build_sql(ref) for ref in column_refs],
            self._loaded_table,
        )


def _parse_hive_partitions(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the key and the SQL value of each Hive partition directory, such as country=JP."""
    for directory in path.parts[:-1]:
        key, equals, value = map(unquote, directory.partition("="))
        if key and equals:
            yield (
                key,
                "NULL::VARCHAR" if value == _NULL_PARTITION_VALUE else quote_sql_string(value),
            )


def build_varchar_columns_sql(names: list[str]) -> str:
    """Return a DuckDB struct that declares every column as VARCHAR.

    Type inference would read a class "F" as false, and round decimals that first occur late.
    """
    return "{" + ", ".join(f"{quote_sql_string(name)}: 'VARCHAR'" for name in names) + "}"


def quote_sql_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
