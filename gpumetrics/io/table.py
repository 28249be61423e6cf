"""Typed access to the columns of a table in files, and the join of two tables by id."""

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.io.columns import (
    NumericColumn,
    read_integer_column,
    read_matrix_column,
    read_numeric_columns,
    read_text_column,
)
from gpumetrics.io.readers.arrays import ArrayShard
from gpumetrics.io.readers.base import ReadHints, quote_sql_string
from gpumetrics.io.readers.csv import CsvShard
from gpumetrics.io.session import Connection, ReadSession
from gpumetrics.io.sharded_table import ShardedTable
from gpumetrics.io.value_parsing import build_key_sql, build_text_sql
from gpumetrics.utils.formatting import format_count

_HEAD_ROW_COUNT = 200

_MAX_LISTED_IDS = 3
_ID_SEPARATOR = "\x1f"


class FileTable(ShardedTable):
    """A table whose columns can be read as numbers, matrices or dictionary-encoded text."""

    def __init__(self, session: ReadSession, name: str, hints: ReadHints) -> None:
        super().__init__(session, name, hints)
        self.is_array_file = isinstance(self.shards[0], ArrayShard)
        self.partition_keys = {key for shard in self.shards for key in shard.partition_values}
        self._text_columns: dict[str, CategoricalColumn] = {}

    @contextlib.contextmanager
    def preload_columns(self, columns: list[str], score_columns: Collection[str]) -> Iterator[None]:
        """Parse `columns` in one pass, and cache them for the duration of the block.

        Floating-point columns among `score_columns` are cached as numbers, without their text.
        """
        columns = list(filter(self.is_in_every_shard, columns))
        for shard in self.shards:
            column_refs = {column: self.get_column_ref(shard, column) for column in columns}
            shard.load_columns(
                list(column_refs.values()),
                {column_refs[c] for c in score_columns if c in column_refs},
            )
        yield
        for shard in self.shards:
            shard.release_columns()

    def read_numbers(self, columns: list[str]) -> dict[str, NumericColumn]:
        return read_numeric_columns(self, columns)

    def read_integers(self, column: str) -> HostArray | None:
        """Return `column` if the files store it in one integer dtype with no nulls, else None."""
        return read_integer_column(self, column)

    def read_matrix(self, column: str) -> NumericColumn | None:
        """Stack a column of lists into a matrix. Return None if their shapes differ."""
        return read_matrix_column(self, column)

    def require_matrix(self, column: str) -> NumericColumn:
        if (matrix := self.read_matrix(column)) is None:
            raise InputError(
                "ragged_lists",
                "The lists in {column!r} of {source} differ in length.",
                column=column,
                source=self.name,
            )
        return matrix

    def read_text(self, column: str) -> CategoricalColumn:
        """Return the trimmed text of `column`, dictionary-encoded and cached."""
        if column not in self._text_columns:
            self._text_columns[column] = read_text_column(self, column, build_text_sql)
        return self._text_columns[column]

    def read_keys(self, column: str) -> CategoricalColumn:
        """Dictionary-encode `column`, merging equal keys such as 1 and 1.0 into the shortest."""
        return read_text_column(self, column, build_key_sql)

    def read_head(self, columns: list[str]) -> dict[str, list[str]]:
        """Return the non-empty fields in the first rows of each scalar column in all shards."""
        if not (
            columns := [
                column
                for column in columns
                if self.is_in_every_shard(column) and not self.is_list_column(column)
            ]
        ):
            return {}
        for shard in self.shards:
            column_refs = self.get_column_refs(shard, columns)
            arrays = shard.fetch_columns(
                lambda column_ref: f"{column_ref}::VARCHAR", column_refs, _HEAD_ROW_COUNT
            )
            if len(arrays[0]):
                heads = ([text.strip() for text in np.ma.compressed(array)] for array in arrays)
                return {
                    column: list(filter(None, head))
                    for column, head in zip(columns, heads, strict=True)
                }
        return {}

    def match_fields(self, column: str, pattern: str) -> HostArray:
        """Return a mask of the fields that fully match the RE2 `pattern`, ignoring case."""
        (is_match,) = self.fetch_columns(
            [column],
            lambda column_ref: (
                f"regexp_full_match({build_text_sql(column_ref)}, {quote_sql_string(pattern)}, 'i')"
            ),
        )
        return np.asarray(np.ma.filled(is_match, False))

    def is_text(self, column: str) -> bool:
        """Return whether any shard holds `column` in a form that is not yet parsed as numbers."""
        return not all(
            shard.is_numeric_column(self.get_column_ref(shard, column)) for shard in self.shards
        )

    def hash_columns(self, columns: list[str]) -> dict[str, HostArray]:
        """Return a hash of each field, for those of `columns` that every shard has."""
        columns = list(filter(self.is_in_every_shard, columns))
        hashes = self.fetch_columns(
            columns, lambda column_ref: f"hash(CAST({column_ref} AS VARCHAR))"
        )
        return dict(zip(columns, map(np.ma.getdata, hashes), strict=True))

    def compute_shard_indices(self) -> HostArray:
        return np.repeat(np.arange(len(self.shards)), [shard.row_count for shard in self.shards])

    def iterate_class_lists(self, length: int) -> Iterator[tuple[str, list[str]]]:
        """Yield each non-column array of `length` with its name, as it may list the classes."""
        if isinstance(shard := self.shards[0], ArrayShard):
            for name, shape in shard.non_column_shapes.items():
                if shape == (length,):
                    yield name, shard.read_array(name).astype(str).tolist()

    def create_field_error(
        self, column: str, row: int, problem: str, advice: str = "", *, is_isolated: bool = True
    ) -> InputError:
        """Return an error that gives the location and the text of one field.

        `is_isolated` is False if too many fields have the problem for a row of totals or units to
        explain it.
        """
        for shard in self.shards:
            if row < shard.row_count:
                break
            row -= shard.row_count
        description = problem
        if not self.is_list_column(column):
            (texts,) = shard.fetch_columns(
                build_text_sql, [self.get_column_ref(shard, column)], row + 1
            )
            description = (
                "is empty" if texts[row] is np.ma.masked else f"{problem}: {texts[row][:60]!r}"
            )
        is_first_or_last = shard.row_count > 2 and row in (0, shard.row_count - 1)
        if isinstance(shard, CsvShard) and is_first_or_last and is_isolated:
            advice = f"If that is a row of {'totals' if row else 'units'}, remove it. {advice}"
        remedy = f" {advice}".rstrip()
        return InputError(
            "invalid_field",
            "{path}, column {column!r}: the cell in data row {row_number:,} {problem}.{remedy}",
            path=str(shard.path),
            column=column,
            row_number=row + 1,
            problem=description,
            remedy=remedy,
        )


class IdTable(NamedTuple):
    """A temporary DuckDB table with ids of `source`, none of which is missing."""

    source: FileTable
    table_name: str
    row_count: int

    @classmethod
    def from_columns(cls, source: FileTable, names: list[str]) -> Self:
        """Stage the ids of `source`. Several `names` form a composite id."""
        columns = list(map(source.require_column, names))
        ids = cls(source, source.create_staging_table(columns, _build_id_sql), source.row_count)
        query = f"SELECT min(rowid) FROM {ids.table_name} WHERE value IS NULL"
        if (row := ids._execute(query).fetchall()[0][0]) is not None:
            for column in columns:
                if not (texts := source.read_text(column)).categories[texts.codes[row]]:
                    raise source.create_field_error(column, row, "is missing")
        return ids

    def _execute(self, query: str) -> Connection:
        return self.source.session.connection.execute(query)

    def select_distinct(self) -> Self:
        """Return a table of the distinct ids, in order of first occurrence."""
        table_name = self.source.session.generate_name()
        query = f"SELECT value FROM {self.table_name} GROUP BY value ORDER BY min(rowid)"
        ((row_count,),) = self._execute(f"CREATE TEMP TABLE {table_name} AS {query}").fetchall()
        return self._replace(table_name=table_name, row_count=row_count)

    def validate_unique(self) -> None:
        query = f"SELECT value FROM {self.table_name} GROUP BY value HAVING count(*) > 1"
        if duplicate_ids := self._format_query_ids(query):
            raise InputError(
                "duplicate_ids",
                "{source} has more than one row for {duplicate_ids}. If several columns make the "
                "id, repeat --id. If the rows are of several models, name the column that tells "
                "them apart with --model-column.",
                source=self.source.name,
                duplicate_ids=duplicate_ids,
            )

    def compute_indices_in(self, truth_ids: "IdTable") -> HostArray:
        """Return each row's index in `truth_ids`, which must hold the same ids, each once."""
        join = f"{truth_ids.table_name} t JOIN {self.table_name} s USING (value)"
        pairs = self._execute(
            f"SELECT t.rowid AS truth_row, s.rowid AS source_row FROM {join}"
        ).fetchnumpy()
        counts = np.bincount(pairs["truth_row"], minlength=truth_ids.row_count)
        if len(pairs["source_row"]) < self.row_count or not counts.all():
            problems = [
                truth_ids._format_unmatched_ids(self),
                self._format_unmatched_ids(truth_ids),
            ]
            raise InputError("unmatched_ids", "{details}", details=" ".join(filter(None, problems)))
        indices = np.empty(self.row_count, np.uint32)
        indices[pairs["source_row"]] = pairs["truth_row"]
        return indices

    def _format_unmatched_ids(self, other: "IdTable") -> str | None:
        ids = self._format_query_ids(
            f"FROM {self.table_name} ANTI JOIN {other.table_name} USING (value)"
        )
        return ids and f"{self.source.name} has {ids} that {other.source.name} lacks."

    def format_ids(self, indices: HostArray) -> str:
        """Format the count of the ids at `indices`, with a few examples."""
        row_ids = ", ".join(map(str, indices[:_MAX_LISTED_IDS].tolist()))
        records = self._execute(
            f"SELECT value FROM {self.table_name} WHERE rowid IN ({row_ids})"
        ).fetchall()
        return _format_id_list(len(indices), [key for (key,) in records])

    def drop_table(self) -> None:
        self._execute(f"DROP TABLE {self.table_name}")

    def _format_query_ids(self, query: str) -> str | None:
        """Format the count and examples of the ids that `query` selects, or return None."""
        ((count, examples),) = self._execute(
            f"SELECT count(*), min(value, {_MAX_LISTED_IDS}) "
            f"FROM (SELECT DISTINCT value FROM ({query}))"
        ).fetchall()
        return _format_id_list(count, examples) if count else None


def _build_id_sql(*column_refs: str) -> str:
    """Return SQL for the composite id, which is NULL if any field is empty."""
    return f" || '{_ID_SEPARATOR}' || ".join(map(build_key_sql, column_refs))


def _format_id_list(count: int, examples: list[str]) -> str:
    formatted = [" / ".join(map(repr, key.split(_ID_SEPARATOR))) for key in examples]
    return (
        f"{format_count(count, 'id')} ({', '.join(formatted + ['...'] * (count > len(examples)))})"
    )
