"""Joins the rows of each source to those of the truth, the table with the labels.

Rows are matched by position or by id.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset import column_names
from gpumetrics.dataset.model_names import compute_natural_order
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.exceptions import InputError
from gpumetrics.io.session import LazyArray
from gpumetrics.io.table import FileTable, IdTable
from gpumetrics.utils.formatting import join_with_conjunction


class RunRows(NamedTuple):
    """The rows of one model and run. A long table has several runs, and any other table has one."""

    model: str | None = None
    source_rows: LazyArray | None = None  # the source row for each truth row; None for the identity


class AlignedTable(NamedTuple):
    """A source with the mapping between its rows and those of the truth."""

    source: FileTable
    runs: tuple[RunRows, ...] = (RunRows(),)
    truth_rows: LazyArray | None = None  # the truth row for each source row; None for the identity

    @property
    def row_count(self) -> int:
        """The number of rows in one run."""
        return self.source.row_count // len(self.runs)

    def to_truth_order(self, values: HostArray) -> HostArray:
        """Return the first run's `values`, permuted from source order to truth order."""
        rows = self.runs[0].source_rows
        return values if rows is None else values[rows.read()]

    def to_source_order(self, values: HostArray) -> HostArray:
        """Return `values`, which are in truth order, for each row of the source."""
        return values if self.truth_rows is None else values[self.truth_rows.read()]


class TableAligner:
    """Aligns sources to the truth, which is the first source passed to `align_table`."""

    def __init__(self, options: DatasetOptions) -> None:
        self._options = options
        self.notes: list[str] = []
        self._tables: list[AlignedTable] = []
        self._ids: IdTable | None = None  # from the first source that has ids
        self._integer_ids: HostArray | None = None  # the same ids, if they are integers
        # For positional joins: the first source and the hashes of each column named like an id.
        self._id_hashes_by_column: dict[str, tuple[FileTable, HostArray]] = {}

    def align_table(self, source: FileTable) -> AlignedTable:
        options, has_ids = self._options, self._has_ids(source)
        table = self._align_by_id(source) if has_ids else AlignedTable(source)
        self._tables.append(table)
        truth = self._tables[0]
        if table.row_count != truth.row_count:
            raise InputError(
                "file_row_count_mismatch",
                "{source} has {row_count:,} rows and {truth} has {truth_row_count:,}, so they "
                "cannot be paired by position.",
                source=source.name,
                row_count=table.row_count,
                truth=truth.source.name,
                truth_row_count=truth.row_count,
            )
        if options.is_joined and not has_ids:
            self._validate_same_order(source)
            if options.ids:
                name, id_column = source.display_name, options.ids[0]
                self.notes.append(f"{name} has no {id_column!r}, so its rows pair by position.")
        if table is not truth and not (has_ids and self._has_ids(truth.source)):
            _validate_not_partitioned(truth.source)
            _validate_not_partitioned(source)
        return table

    def validate_positional_join(self) -> None:
        """Raise if a source has no ids and the sources with ids disagree on the row order."""
        options = self._options
        with_ids = [table for table in self._tables if self._has_ids(table.source)]
        without_ids = [table.source for table in self._tables if not self._has_ids(table.source)]
        if not (with_ids and without_ids):
            return
        # The labels set the order if they have ids. Without --truth, several files may have them.
        if self._has_ids(self._tables[0].source):
            label_tables = [
                table for table in with_ids if table.source.find_column(options.label or "")
            ]
            with_ids = label_tables if options.truth is None else with_ids[:1]
        if reordered := next(filter(_is_reordered, with_ids), None):
            files = join_with_conjunction(
                list(dict.fromkeys([with_ids[0].source.name, reordered.source.name]))
            )
            raise InputError(
                "ambiguous_row_order",
                "{source} has no {id_column!r}, so its rows would pair by position, but the ids "
                "are in more than one order in {files}. Save the ids with it, or put all rows in "
                "one order.",
                source=without_ids[0].name,
                id_column=options.ids[0],
                files=files,
            )

    def _has_ids(self, source: FileTable) -> bool:
        """Return whether to join `source` by id. Only array files may lack the id columns."""
        ids = self._options.ids
        return bool(ids) and (not source.is_array_file or all(map(source.find_column, ids)))

    def _validate_same_order(self, source: FileTable) -> None:
        columns = [
            c
            for c in source.columns
            if column_names.ID_LIKE.fullmatch(c) or column_names.FILE_NAME.fullmatch(c)
        ]
        for column, hashes in source.hash_columns(columns).items():
            other, other_hashes = self._id_hashes_by_column.setdefault(
                column.casefold(), (source, hashes)
            )
            if (hashes != other_hashes).any() and np.array_equal(
                np.sort(hashes), np.sort(other_hashes)
            ):
                raise InputError(
                    "row_order_mismatch",
                    "{source} and {other_source} have the same {column!r} in different orders. "
                    "Pair their rows with --id {column}.",
                    source=source.name,
                    other_source=other.name,
                    column=column,
                )

    def _align_by_id(self, source: FileTable) -> AlignedTable:
        options, store = self._options, source.session.store_array
        model_column, run_column = (
            source.find_column(name) if name else None
            for name in (options.model_column, options.run_column)
        )
        is_long = bool(model_column or run_column)
        if not is_long and len(options.ids) == 1 and (table := self._align_by_integer_id(source)):
            return table
        ids = IdTable.from_columns(source, options.ids)
        if self._ids is None:
            if not is_long:
                ids.validate_unique()
                self._ids = ids
                return AlignedTable(source)
            self._ids = ids.select_distinct()
        # With equal row counts, a duplicate causes an unmatched id.
        if ids.row_count != self._ids.row_count and not is_long:
            ids.validate_unique()
        truth_rows = ids.compute_indices_in(self._ids)
        ids.drop_table()
        if is_long:
            runs = _split_long_table(source, model_column, run_column, self._ids, truth_rows)
        else:
            runs = (RunRows(None, store(_invert_permutation(truth_rows))),)
        return AlignedTable(source, runs, store(truth_rows))

    def _align_by_integer_id(self, source: FileTable) -> AlignedTable | None:
        """Align by sorting integer ids, which is much faster than the SQL join.

        Return None if the ids are not integers or do not match those of the truth.
        """
        ids = source.read_integers(source.require_column(self._options.ids[0]))
        if self._ids is None:
            self._integer_ids = ids
        if self._ids is None or ids is None or (truth_ids := self._integer_ids) is None:
            return None
        if np.array_equal(ids, truth_ids):
            return AlignedTable(source)
        if not np.array_equal(ids[order := ids.argsort()], truth_ids[self._integer_id_order]):
            return None
        rows, store = np.empty(len(ids), np.uint32), source.session.store_array
        rows[self._integer_id_order] = order
        return AlignedTable(source, (RunRows(None, store(rows)),), store(_invert_permutation(rows)))

    @cached_property
    def _integer_id_order(self) -> HostArray:
        assert self._integer_ids is not None
        return self._integer_ids.argsort()


def _split_long_table(
    source: FileTable,
    model_column: str | None,
    run_column: str | None,
    ids: IdTable,
    truth_rows: HostArray,
) -> tuple[RunRows, ...]:
    """Split a long table by model and run. `truth_rows` has each row's index in `ids`."""
    keys = {column: source.read_keys(column) for column in filter(None, (model_column, run_column))}
    codes = {column: key_column.codes for column, key_column in keys.items()}
    run_codes = np.zeros(len(truth_rows), np.int64)
    for column, key_column in keys.items():
        if "" in key_column.categories:
            raise source.create_field_error(column, key_column.find_first_row(""), "is missing")
        ranks = compute_natural_order(key_column.categories).argsort()
        run_codes = run_codes * len(ranks) + ranks[codes[column]]
    run_codes = run_codes.astype(np.min_scalar_type(int(run_codes.max())))
    order = run_codes.argsort(kind="stable").astype(np.uint32)
    runs = []
    for rows in np.split(order, np.flatnonzero(np.diff(run_codes[order])) + 1):
        key = {
            column: key_column.categories[codes[column][rows[0]]]
            for column, key_column in keys.items()
        }
        counts = np.bincount(truth_rows[rows], minlength=ids.row_count)
        if (counts != 1).any():
            raise _create_run_mismatch_error(source, key, ids, counts)
        source_rows = source.session.store_array(rows[_invert_permutation(truth_rows[rows])])
        runs.append(RunRows(key[model_column] if model_column else None, source_rows))
    return tuple(runs)


def _create_run_mismatch_error(
    source: FileTable, key: dict[str, str], ids: IdTable, counts: HostArray
) -> InputError:
    condition = " and ".join(f"{column} is {value!r}" for column, value in key.items())
    if (counts > 1).any():
        return InputError(
            "duplicate_run_ids",
            "Where {condition}, {source} has more than one row for {ids}. Name the columns that "
            "tell those rows apart with --model-column, --run-column or another --id.",
            condition=condition,
            source=source.name,
            ids=ids.format_ids(np.flatnonzero(counts > 1)),
        )
    return InputError(
        "missing_run_ids",
        "Where {condition}, {source} lacks {ids}. Every model must score the same rows.",
        condition=condition,
        source=source.name,
        ids=ids.format_ids(np.flatnonzero(counts == 0)),
    )


def _validate_not_partitioned(source: FileTable) -> None:
    if len({tuple(shard.partition_values.values()) for shard in source.shards}) > 1:
        raise InputError(
            "partitioned_without_id",
            "{source} is partitioned, which changes the order of its rows. Pair them by an --id "
            "that all the files have.",
            source=source.name,
        )


def _is_reordered(table: AlignedTable) -> bool:
    row_arrays = (run.source_rows.read() for run in table.runs if run.source_rows is not None)
    return any((rows[1:] < rows[:-1]).any() for rows in row_arrays)


def _invert_permutation(permutation: HostArray) -> HostArray:
    inverse = np.empty(len(permutation), np.uint32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.uint32)
    return inverse
