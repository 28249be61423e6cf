"""Validates the fields of the selected columns, and tracks ignored and incomplete rows.

Each model's missing predictions are recorded, so that a gate can report them.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset.join import AlignedTable
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.inputs.grouping import format_group_name
from gpumetrics.inputs.models import Runs
from gpumetrics.io.columns import NumericColumn
from gpumetrics.io.session import LazyArray
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import FieldKind, find_ambiguous_separators

DROP_MISSING_ADVICE = "To leave out such rows, add --drop-missing."
SCORE_ADVICE = "If that column is not a model, name the models with --score."
# A row of units and a row of totals account for at most this many invalid fields of a column.
_MAX_NON_DATA_ROWS = 2


class FieldValidator:
    """Validates fields, and records which truth rows are ignored or have a missing field."""

    def __init__(self, row_count: int, options: DatasetOptions) -> None:
        self._options = options
        self.ignored_mask, self.incomplete_mask = np.zeros((2, row_count), bool)
        # By label or role column: the rows that are missing in every file and run that has it.
        self._role_masks: dict[str, HostArray] = {}
        self._model_masks: dict[str, HostArray] | None = None  # None unless a model is being read

    @contextlib.contextmanager
    def collect_missing_predictions(self) -> Iterator[dict[str, HostArray]]:
        """Treat the columns validated in the block as those of one model.

        The yielded dict receives a mask of each column's missing fields, in source order.
        """
        self._model_masks = {}
        yield self._model_masks
        self._model_masks = None

    def compute_unusable_mask(self) -> HostArray:
        """Return a mask of the rows that are ignored, or lack a role value in every file."""
        return np.asarray(np.any([self.ignored_mask, *self._role_masks.values()], axis=0))

    def validate_numbers(
        self, table: AlignedTable, column: str, numbers: NumericColumn
    ) -> LazyArray:
        """Validate the fields of a numeric column, and return its values in source order."""
        if (kinds := numbers.field_kinds) is not None:
            self.raise_if_invalid(
                table, column, kinds == FieldKind.UNREADABLE, "is not a finite number"
            )
            self.raise_if_invalid(
                table,
                column,
                kinds == FieldKind.MAYBE_PERCENTAGE,
                "has no percent sign, unlike other cells of the column",
                "Write % in all cells of the column, or in none.",
            )
            expects_commas = table.source.expects_decimal_commas
            self.raise_if_invalid(
                table,
                column,
                find_ambiguous_separators(kinds, expects_decimal_commas=expects_commas),
                "may have a decimal mark or a thousands separator",
                "Save the numbers with decimal points and no separators.",
            )
        self._handle_missing_fields(
            table, column, None if kinds is None else kinds == FieldKind.MISSING
        )
        return numbers.stored

    def parse_categories(
        self,
        table: AlignedTable,
        column: str,
        texts: CategoricalColumn,
        parse_text: Callable[[str], Any],
    ) -> CategoricalColumn:
        """Parse each category with `parse_text`, which returns None for a missing value."""
        values, codes = list(map(parse_text, texts.categories)), texts.codes
        is_missing = np.array([v is None for v in values])[codes] if None in values else None
        self._handle_missing_fields(table, column, is_missing)
        types = set(map(type, values)) - {type(None)}
        if str in types and len(types) > 1:  # The classes are numbers, but some fields are not.
            is_text = np.array([isinstance(value, str) for value in values])[codes]
            self.raise_if_invalid(table, column, is_text, "is not a class")
        return CategoricalColumn(codes, values)

    def raise_if_invalid(
        self,
        table: AlignedTable,
        column: str,
        is_invalid: HostArray,
        problem: str,
        advice: str = "",
    ) -> None:
        """Raise for the first field in `is_invalid` whose row is not ignored."""
        if (
            is_invalid.any()
            and (is_invalid := is_invalid & ~table.to_source_order(self.ignored_mask)).any()
        ):
            if self._model_masks is not None and not self._options.scores:
                advice = f"{SCORE_ADVICE} {advice}"
            is_isolated = bool(is_invalid.sum() <= _MAX_NON_DATA_ROWS)
            row = int(is_invalid.argmax())
            raise table.source.create_field_error(
                column, row, problem, advice, is_isolated=is_isolated
            )

    def _handle_missing_fields(
        self, table: AlignedTable, column: str, is_missing: HostArray | None
    ) -> None:
        """Raise, or record the rows to drop. `is_missing` may be None if no field is missing."""
        if self._model_masks is None:
            self._update_role_mask(table, column, is_missing)
        if is_missing is None or not is_missing.any():
            return
        is_for_gate = self._options.is_gated and self._model_masks is not None
        if not (self._options.drop_missing or is_for_gate):
            self.raise_if_invalid(table, column, is_missing, "is missing", DROP_MISSING_ADVICE)
        is_missing = is_missing & ~table.to_source_order(self.ignored_mask)
        rows = is_missing if table.truth_rows is None else table.truth_rows.read()[is_missing]
        self.incomplete_mask[rows] = True
        if self._model_masks is not None:
            self._model_masks[column] = is_missing

    def _update_role_mask(
        self, table: AlignedTable, column: str, is_missing: HostArray | None
    ) -> None:
        mask = np.zeros(len(self.ignored_mask), bool)
        if is_missing is not None:
            mask = np.all(
                [select_column_rows(is_missing, run.source_rows) for run in table.runs], axis=0
            )
        self._role_masks.setdefault(column.casefold(), mask)[~mask] = False


def select_column_rows(column: Any, rows: LazyArray | HostArray | None) -> Any:
    """Select `rows` of an array, a categorical column or `Runs`. None selects all rows.

    A `LazyArray` stays lazy.
    """
    if rows is None:
        return column
    if isinstance(column, Runs):
        return Runs(select_column_rows(run, rows) for run in column.runs)
    if isinstance(column, CategoricalColumn):
        return _remove_unused_categories(
            select_column_rows(column.stored_codes, rows), column.categories
        )
    return column.select_rows(rows) if isinstance(column, LazyArray) else column[np.asarray(rows)]


def _remove_unused_categories(
    codes: LazyArray | HostArray, categories: list[Any]
) -> CategoricalColumn:
    """Return a column without unused categories, since `compare` assumes that each one occurs."""
    is_used = np.bincount(np.asarray(codes), minlength=len(categories)) > 0
    new_codes = (is_used.cumsum() - 1).astype(codes.dtype)
    renumbered: Any = LazyArray(lambda: new_codes[np.asarray(codes)], codes.shape, codes.dtype)
    return CategoricalColumn(
        renumbered if isinstance(codes, LazyArray) else renumbered.read(),
        [categories[code] for code in np.flatnonzero(is_used)],
    )


class MissingPredictions(NamedTuple):
    """The dropped rows that a candidate lacks, and their --by groups, most affected first."""

    model: str
    row_count: int
    groups: list[str]


class MissingRows(NamedTuple):
    """The rows that one run of a model lacks, and the location of one of its missing fields."""

    indices: LazyArray  # into the rows of the truth
    source: FileTable
    column: str
    source_row: int

    @classmethod
    def from_masks(
        cls, source: FileTable, masks: dict[str, HostArray], source_rows: LazyArray | None
    ) -> Self | None:
        """Return the missing rows of one run, or None if it has none.

        `masks` marks each column's missing fields in source order. `source_rows` has the run's
        source row for each truth row, or is None if the two orders are equal.
        """
        run_masks = {
            column: select_column_rows(mask, source_rows) for column, mask in masks.items()
        }
        column = next((column for column, mask in run_masks.items() if mask.any()), None)
        if column is None:
            return None
        row = int(run_masks[column].argmax())
        indices = np.flatnonzero(np.any(list(run_masks.values()), axis=0)).astype(np.uint32)
        source_row = row if source_rows is None else int(source_rows.read()[row])
        return cls(source.session.store_array(indices), source, column, source_row)


class MissingRowIndex(NamedTuple):
    """The missing rows of each model. Masks and group columns also cover the dropped rows."""

    rows_by_model: dict[str, list[MissingRows]]  # only models with missing rows
    unusable_mask: HostArray  # the rows with no label, weight, cluster, query or fold
    dropped_mask: HostArray  # the rows with any missing field, unless their label is ignored
    slicings: dict[str, list[CategoricalColumn]]  # the group columns of each --by

    def find_missing_predictions(self, baseline: str | None) -> list[MissingPredictions]:
        """Return the rows that each candidate lacks, of those that `baseline` can be scored on."""
        expected_mask = ~(self.unusable_mask | self.compute_mask(baseline))
        missing_predictions = []
        for model in self.rows_by_model:
            if len(rows := np.flatnonzero(self.compute_mask(model) & expected_mask)):
                groups = self._rank_groups(rows)
                missing_predictions.append(MissingPredictions(model, len(rows), groups))
        return missing_predictions

    def compute_mask(self, model: str | None) -> HostArray:
        """Return a mask of the rows that any run of `model` lacks."""
        mask = np.zeros(len(self.unusable_mask), bool)
        for run in self.rows_by_model.get(model, []) if model is not None else []:
            mask[run.indices.read()] = True
        return mask

    def count_dropped_rows(self) -> dict[str, Counter[str]]:
        """Return the number of dropped rows in each group that has any, for each --by."""
        rows = np.flatnonzero(self.dropped_mask)
        return {by: _count_group_rows(columns, rows) for by, columns in self.slicings.items()}

    def _rank_groups(self, rows: HostArray) -> list[str]:
        """Return the names of the groups of `rows`, in descending order of their row count."""
        row_counts = Counter[str]()
        for columns in self.slicings.values():
            row_counts |= _count_group_rows(columns, rows)
        return [name for name, _ in row_counts.most_common()]


def _count_group_rows(columns: list[CategoricalColumn], rows: HostArray) -> Counter[str]:
    """Count `rows` by group name, where a group is a combination of values in `columns`."""
    group_codes = np.zeros(len(rows), np.intp)
    for column in columns:
        _, first_indices, group_codes, counts = np.unique(
            group_codes * len(column.categories) + column.codes[rows], True, True, True
        )
    row_counts = Counter[str]()
    for row, count in zip(rows[first_indices], counts.tolist(), strict=True):
        values = [column.categories[column.codes[row]] for column in columns]
        row_counts[format_group_name(values)] += count
    return row_counts
