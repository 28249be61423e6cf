"""Reads table columns as numeric arrays or as dictionary-encoded text."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.inputs.grouping import group_by_value
from gpumetrics.io.readers.base import SqlBuilder
from gpumetrics.io.session import LazyArray
from gpumetrics.io.sharded_table import ShardedTable, concatenate_chunks
from gpumetrics.io.value_parsing import (
    FieldKind,
    build_field_kind_sql,
    build_integer_sql,
    build_is_percentage_sql,
    build_number_sql,
    build_text_sql,
)

# Limits peak memory, since a query holds two copies of its result.
_MAX_FIELDS_PER_QUERY = 1 << 21
_SAMPLE_ROW_COUNT = 2_000
ALL_ROWS = slice(None)

RowSelection = slice | HostArray


@functools.cache
def get_sample_rows(row_count: int) -> RowSelection:
    """Return a fixed random sample of row indices, or all rows of a small table.

    The first rows would not be representative of a sorted table.
    """
    if row_count <= _SAMPLE_ROW_COUNT:
        return ALL_ROWS
    return np.random.default_rng(0).integers(row_count, size=_SAMPLE_ROW_COUNT)


class NumericColumn:
    """A parsed numeric column or matrix, of which only a sample must stay in memory.

    In a matrix, each row has the highest `FieldKind` of its elements.
    """

    def __init__(
        self, values: HostArray, kinds: HostArray | None, store: Callable[[HostArray], LazyArray]
    ) -> None:
        self.stored, self.row_count = store(values), len(values)
        self.field_kinds = (
            kinds  # each field's `FieldKind`, or None if the fast cast parsed all fields
        )
        # True if most fields are numbers, so that a few invalid ones cannot hide a model.
        self.is_numeric = True
        if kinds is not None:
            counts = np.bincount(kinds, minlength=len(FieldKind)).tolist()
            self.is_numeric = sum(counts[: FieldKind.MISSING]) >= max(
                counts[FieldKind.UNREADABLE], 1
            )
        (value_range,) = CpuBackend().compute_value_ranges(
            values if values.ndim == 1 else values.reshape(self.row_count, -1)
        )
        self.is_finite, self.is_integral = value_range.is_finite, value_range.is_integral
        self.is_in_unit_interval = value_range.minimum >= 0 and value_range.maximum <= 1
        self.are_probabilities = self.is_in_unit_interval and not self.is_integral
        if values.ndim == 1:
            self.sample = self._select_as_float64(values, get_sample_rows(self.row_count))

    @property
    def values(self) -> HostArray:
        """The parsed values, with 0 for fields that are not numbers."""
        return self.stored.read()

    def to_float64(self, rows: RowSelection = ALL_ROWS) -> HostArray:
        """Return the values at `rows` as float64, with NaN for fields that are not numbers."""
        return (
            self.sample
            if rows is get_sample_rows(self.row_count)
            else self._select_as_float64(self.values, rows)
        )

    def _select_as_float64(self, values: HostArray, rows: RowSelection) -> HostArray:
        selected = values[rows].astype(np.float64)
        if self.field_kinds is not None:
            selected[self.field_kinds[rows] >= FieldKind.MISSING] = np.nan
        return selected


def read_numeric_columns(table: ShardedTable, columns: list[str]) -> dict[str, NumericColumn]:
    """Parse `columns` as numbers, and return them by name.

    Each field's `FieldKind` is computed only for the columns on which the fast cast fails.
    """
    numeric_columns: dict[str, NumericColumn] = {}
    batch_size = max(1, _MAX_FIELDS_PER_QUERY // table.row_count)
    for start in range(0, len(columns), batch_size):
        batch = columns[start : start + batch_size]
        for column, values in zip(batch, table.fetch_numbers(batch), strict=True):
            if _is_fast_cast_valid(table, values):
                store = _create_store_function(
                    table, functools.partial(_fetch_with_fast_cast, table, column)
                )
                numeric_columns[column] = NumericColumn(
                    _preserve_large_integers(table, column, values), None, store
                )
    remaining_columns = [column for column in columns if column not in numeric_columns]
    kinds, numbers = (
        table.fetch_columns(remaining_columns, build_field_kind_sql),
        table.fetch_numbers(remaining_columns, build_number_sql),
    )
    for column, values, column_kinds in zip(remaining_columns, numbers, kinds, strict=True):
        filled = np.ma.filled(values, 0)
        filled = np.where(np.isfinite(filled), filled, np.zeros(1, filled.dtype))
        field_kinds = _mark_unsigned_percentages(table, column, filled, np.ma.getdata(column_kinds))
        numeric_columns[column] = NumericColumn(filled, field_kinds, table.session.store_array)
    return {column: numeric_columns[column] for column in columns}


def _mark_unsigned_percentages(
    table: ShardedTable, column: str, values: HostArray, kinds: HostArray
) -> HostArray:
    """Return `kinds` with `MAYBE_PERCENTAGE` for a field such as 10 in a column that has 90%."""
    is_above_one = abs(values) > 1
    if values.dtype.kind != "f" or not is_above_one.any():
        return kinds
    is_percentage = np.ma.getdata(table.fetch_columns([column], build_is_percentage_sql)[0])
    if not (is_percentage & (kinds < FieldKind.MISSING)).any():
        return kinds
    return np.where(is_above_one & ~is_percentage, np.uint8(FieldKind.MAYBE_PERCENTAGE), kinds)


def read_integer_column(table: ShardedTable, column: str) -> HostArray | None:
    """Return `column` if all shards store it in one integer dtype with no nulls, else None."""
    types = {
        shard.numeric_dtypes.get(table.get_column_ref(shard, column), "O") for shard in table.shards
    }
    if len(types) > 1 or np.dtype(types.pop()).kind not in "iu":
        return None
    (values,) = table.fetch_numbers([column])
    return None if np.ma.is_masked(values) else np.ma.getdata(values)


def read_matrix_column(table: ShardedTable, column: str) -> NumericColumn | None:
    """Stack a column of lists into a matrix. Return None if their shapes differ."""
    if (values := _fetch_matrix(table, column)) is None:
        return None
    matrix = NumericColumn(
        values, None, _create_store_function(table, functools.partial(_fetch_matrix, table, column))
    )
    if not matrix.is_finite:
        is_missing = (values != values).reshape(len(values), -1).any(axis=1)
        matrix.field_kinds = (is_missing * FieldKind.MISSING).astype(np.uint8)
    return matrix


def _create_store_function(
    table: ShardedTable, read_again: Callable[[], Any]
) -> Callable[[HostArray], LazyArray]:
    """Return a function that stores an array, using `read_again` if `table` has random access.

    Without random access, rereading one column would parse all the others.
    """
    reader = read_again if table.has_random_access else None
    return functools.partial(table.session.store_array, read_again=reader)


def _fetch_matrix(table: ShardedTable, column: str) -> HostArray | None:
    matrices = [
        shard.fetch_matrix(table.get_column_ref(shard, column))
        for shard in table.shards
        if shard.row_count
    ]
    chunks = [matrix for matrix in matrices if matrix is not None]
    if len(chunks) < len(matrices) or len({chunk.shape[1:] for chunk in chunks}) > 1:
        return None
    return np.asarray(concatenate_chunks(chunks))


def _is_fast_cast_valid(table: ShardedTable, values: HostArray) -> bool:
    """Return whether the fast cast's `values` need no classification of the fields.

    With decimal commas and no magnitude below 1, a field such as 1.234 may mean 1234.
    """
    if np.ma.is_masked(values) or not np.isfinite(values := np.ma.getdata(values)).all():
        return False
    if not table.expects_decimal_commas or values.dtype.kind != "f":
        return True
    return bool(((values != 0) & (abs(values) < 1)).any())


def _fetch_with_fast_cast(table: ShardedTable, column: str) -> HostArray:
    return _preserve_large_integers(table, column, table.fetch_numbers([column])[0])


def _preserve_large_integers(table: ShardedTable, column: str, values: HostArray) -> HostArray:
    """Return `values`, or reread `column` as int64 if float64 cannot represent it exactly."""
    values = np.ma.getdata(values)
    if values.dtype != np.float64 or max(values.max(), -values.min()) < 2**53:
        return values
    (integers,) = table.fetch_columns([column], build_integer_sql)
    return values if np.ma.is_masked(integers) else np.ma.getdata(integers)


def read_text_column(table: ShardedTable, column: str, build_key: SqlBuilder) -> CategoricalColumn:
    """Dictionary-encode `column`, with lazily read codes. An empty field is the category "".

    Fields with equal `build_key` expressions share a category, named by their shortest text.
    """
    if table.is_list_column(column):
        raise InputError(
            "list_column",
            "{source}, column {column!r}: each cell must be one value, not a list.",
            source=table.name,
            column=column,
        )
    integers = read_integer_column(table, column)
    codes, categories = (
        _encode_text(table, column, build_key)
        if integers is None
        else _dictionary_encode_integers(integers)
    )
    return CategoricalColumn(table.session.store_array(codes), categories)


def _dictionary_encode_integers(values: HostArray) -> tuple[HostArray, list[str]]:
    backend = CpuBackend()
    distinct, groups = group_by_value(backend, values, backend.compute_value_ranges(values)[0])
    codes = groups.codes.astype(np.min_scalar_type(len(distinct)))
    return codes, list(map(str, distinct.tolist()))


def _encode_text(
    table: ShardedTable, column: str, build_key: SqlBuilder
) -> tuple[HostArray, list[str]]:
    """Return codes and categories from a DuckDB enum, avoiding a Python string per row."""
    execute, enum_type = table.session.connection.execute, table.session.generate_name()
    staging_table = table.create_staging_table([column], _build_raw_text_sql, distinct=True)
    execute(f"CREATE TYPE {enum_type} AS ENUM (SELECT DISTINCT value FROM {staging_table})")
    (codes,) = table.fetch_columns(
        [column], lambda column_ref: f"enum_code({_build_raw_text_sql(column_ref)}::{enum_type})"
    )
    distinct = f"unnest(enum_range(NULL::{enum_type})) t(category)"
    key_sql, text_sql = build_key("category"), build_text_sql("category")
    query = f"SELECT {key_sql}, coalesce({text_sql}, '') FROM {distinct}"
    new_codes, categories = _merge_equivalent_texts(execute(query).fetchall())
    execute(f"DROP TABLE {staging_table}; DROP TYPE {enum_type}")
    codes = np.ma.getdata(codes)
    if len(categories) < len(new_codes):
        codes = np.array(new_codes, codes.dtype)[codes]
    return codes, categories


def _build_raw_text_sql(column_ref: str) -> str:
    return f"coalesce({column_ref}::VARCHAR, '')"


def _merge_equivalent_texts(
    keyed_texts: list[tuple[str | None, str]],
) -> tuple[list[int], list[str]]:
    """Return a code for each (key, text) pair, and the shortest text for each code."""
    codes_by_key: dict[str | None, int] = {}
    codes: list[int] = []
    categories: list[str] = []
    for key, text in keyed_texts:
        codes.append(code := codes_by_key.setdefault(key, len(codes_by_key)))
        if code == len(categories):
            categories.append(text)
        elif (len(text), text) < (len(categories[code]), categories[code]):
            categories[code] = text
    return codes, categories
