"""Combines the shards of a file, directory or glob into one table, matching columns by name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.io import discovery
from gpumetrics.io.readers.arrays import ArrayShard
from gpumetrics.io.readers.base import ReadHints, Shard, SqlBuilder
from gpumetrics.io.readers.csv import CsvShard
from gpumetrics.io.readers.excel import WorkbookShard
from gpumetrics.io.readers.json_lines import JsonShard
from gpumetrics.io.readers.parquet import ArrowShard, ParquetShard
from gpumetrics.io.session import ReadSession
from gpumetrics.io.value_parsing import build_fast_number_sql
from gpumetrics.utils.formatting import suggest_names

_SHARD_TYPES_BY_SUFFIX: dict[str, type[Shard]] = {
    **dict.fromkeys(discovery.PARQUET_SUFFIXES, ParquetShard),
    **dict.fromkeys(discovery.ARROW_SUFFIXES, ArrowShard),
    **dict.fromkeys(discovery.ARRAY_SUFFIXES, ArrayShard),
    **dict.fromkeys(discovery.JSON_SUFFIXES, JsonShard),
    **dict.fromkeys(discovery.WORKBOOK_SUFFIXES, WorkbookShard),
}


class _ColumnNameIndex:
    """Looks up a name exactly, or case-insensitively if that match is unique."""

    def __init__(self, names: Collection[str] = ()) -> None:
        self.counts, self.names_by_casefold = Counter[str](), defaultdict[str, set[str]](set)
        for name in names:
            self.add_name(name)

    def add_name(self, name: str) -> None:
        self.counts[name] += 1
        self.names_by_casefold[name.casefold()].add(name)

    def find_name(self, name: str) -> str | None:
        matches = self.names_by_casefold.get(name.casefold(), set())
        return name if name in matches else next(iter(matches)) if len(matches) == 1 else None


class ShardedTable:
    """The concatenated rows of several shards. `name` is the path or glob as the user typed it."""

    def __init__(self, session: ReadSession, name: str, hints: ReadHints) -> None:
        self.name, self.session = name, session
        self.display_name = discovery.get_display_name(name)
        self.shards = [
            _SHARD_TYPES_BY_SUFFIX.get(discovery.get_format_suffix(path), CsvShard)(
                session, path, hints
            )
            for path in discovery.list_table_files(name)
        ]
        self.expects_decimal_commas = any(shard.expects_decimal_commas for shard in self.shards)
        self.has_random_access = all(shard.has_random_access for shard in self.shards)
        self._name_index_by_shard = {
            shard: _ColumnNameIndex(shard.column_names) for shard in self.shards
        }
        for shard, names in self._name_index_by_shard.items():
            _merge_equal_columns(shard, names)
        self._column_refs_by_shard = {
            s: dict(zip(s.column_names, s.column_refs, strict=True)) for s in self.shards
        }
        self._name_index = _ColumnNameIndex()
        for shard_names in self._name_index_by_shard.values():
            for column in shard_names.counts:
                # "Score" and "score" are one column, unless a shard has both.
                has_case_variant = len(shard_names.names_by_casefold[column.casefold()]) > 1
                if column not in self._name_index.counts and (
                    has_case_variant or self.find_column(column) is None
                ):
                    self._name_index.add_name(column)
        self.columns = list(self._name_index.counts)

    @cached_property
    def row_count(self) -> int:
        if not (row_count := sum(shard.row_count for shard in self.shards)):
            raise InputError("empty_table", "{source} has no rows.", source=self.name)
        return row_count

    def find_column(self, column: str) -> str | None:
        """Return the table's name for `column`, matched case-insensitively, or None."""
        return self._name_index.find_name(column.strip())

    def require_column(self, column: str) -> str:
        if (name := self.find_column(column)) is None:
            raise _create_missing_column_error(self.shards[0], column)
        return name

    def is_in_every_shard(self, column: str) -> bool:
        """Return whether every shard has `column` exactly once."""
        return all(
            (name := self._find_name_in_shard(shard, column)) is not None
            and names.counts[name] == 1
            for shard, names in self._name_index_by_shard.items()
        )

    def is_list_column(self, column: str) -> bool:
        """Return whether the file's schema declares `column` as lists of numbers."""
        first = self.shards[0]
        return (
            self.is_in_every_shard(column)
            and self.get_column_ref(first, column) in first.list_dtypes
        )

    def get_column_ref(self, shard: Shard, column: str) -> str:
        """Return the SQL expression that refers to `column` in `shard`."""
        if (name := self._find_name_in_shard(shard, column)) is None:
            raise _create_missing_column_error(shard, column)
        if self._name_index_by_shard[shard].counts[name] > 1:
            raise InputError(
                "duplicate_column",
                "{path} has more than one column {name!r}, and they differ. Rename them.",
                path=str(shard.path),
                name=name,
            )
        return self._column_refs_by_shard[shard][name]

    def get_column_refs(self, shard: Shard, columns: list[str]) -> list[str]:
        return [self.get_column_ref(shard, column) for column in columns]

    def fetch_columns(self, columns: list[str], build_sql: SqlBuilder) -> list[HostArray]:
        """Evaluate `build_sql` on each column, and return arrays that are masked where NULL."""
        return self._read_from_shards(
            columns, lambda shard, column_refs: shard.fetch_columns(build_sql, column_refs)
        )

    def fetch_numbers(
        self, columns: list[str], build_sql: SqlBuilder = build_fast_number_sql
    ) -> list[HostArray]:
        """Fetch `columns`, applying `build_sql` only to text. Numeric columns keep their dtype."""
        return self._read_from_shards(
            columns, lambda shard, column_refs: shard.fetch_numbers(column_refs, build_sql)
        )

    def create_staging_table(
        self, columns: list[str], build_sql: Callable[..., str], *, distinct: bool = False
    ) -> str:
        """Create a temporary DuckDB table, and return its name.

        Its `value` column holds `build_sql` of `columns`. Unless `distinct` is set, `rowid` is the
        row index.
        """
        table_name = self.session.generate_name()
        self.session.connection.execute(f"CREATE TEMP TABLE {table_name} (value VARCHAR)")
        for shard in self.shards:
            column_refs = self.get_column_refs(shard, columns)
            shard.insert_into(
                table_name, "DISTINCT " * distinct + build_sql(*column_refs), column_refs
            )
        return table_name

    def _read_from_shards(
        self, columns: list[str], read: Callable[[Shard, list[str]], list[HostArray]]
    ) -> list[HostArray]:
        if not columns:
            return []
        arrays_by_shard = [
            read(shard, self.get_column_refs(shard, columns)) for shard in self.shards
        ]
        return [concatenate_chunks(list(chunks)) for chunks in zip(*arrays_by_shard, strict=True)]

    def _find_name_in_shard(self, shard: Shard, column: str) -> str | None:
        """Return the name of `column` in `shard`, unless that is another column's exact name."""
        name = self._name_index_by_shard[shard].find_name(column)
        return name if name == column or name not in self._name_index.counts else None


def _merge_equal_columns(shard: Shard, names: _ColumnNameIndex) -> None:
    """Count a repeated column name once if its columns are equal, as after a join."""
    for name in [name for name, count in names.counts.items() if name and count > 1]:
        column_refs = [
            column_ref
            for other, column_ref in zip(shard.column_names, shard.column_refs, strict=True)
            if other == name
        ]
        if shard.list_dtypes.keys().isdisjoint(column_refs) and shard.are_columns_equal(
            column_refs
        ):
            names.counts[name] = 1


def _create_missing_column_error(shard: Shard, column: str) -> InputError:
    if shape := shard.non_column_shapes.get(column):
        return InputError(
            "array_length_mismatch",
            "{column!r} in {path} has {length:,} rows, and others {row_count:,}.",
            column=column,
            path=str(shard.path),
            length=shape[0],
            row_count=shard.row_count,
        )
    hint = suggest_names(column, shard.column_names, "Its header has")
    return InputError(
        "missing_column",
        "{path} has no column {column!r}. {hint}",
        path=str(shard.path),
        column=column,
        hint=hint,
    )


def promote_to_common_dtype(arrays: list[HostArray]) -> list[HostArray]:
    """Return `arrays` with float16 and float32 promoted to float64 if the dtypes differ.

    Values are converted through their shortest decimal representation, so that a float32 0.7 still
    equals a threshold of 0.7.
    """
    if len({array.dtype for array in arrays}) == 1:
        return arrays

    def promote_to_float64(array: HostArray) -> HostArray:
        distinct, inverse = np.unique(array, return_inverse=True)
        return np.asarray(distinct.astype(str).astype(np.float64)[inverse])

    return [
        promote_to_float64(array) if array.dtype in (np.float16, np.float32) else array
        for array in arrays
    ]


def concatenate_chunks(chunks: list[HostArray]) -> HostArray:
    """Concatenate arrays that may be masked. Empty chunks do not affect the dtype."""
    if len(chunks := [chunk for chunk in chunks if len(chunk)] or chunks[:1]) == 1:
        return chunks[0]
    values = np.concatenate(promote_to_common_dtype(list(map(np.ma.getdata, chunks))))
    if not any(map(np.ma.is_masked, chunks)):
        return values
    return np.ma.MaskedArray(
        values, np.concatenate([np.ma.getmaskarray(chunk) for chunk in chunks])
    )
