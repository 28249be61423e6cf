"""Reads the role columns: weights, groups, clusters, queries and folds."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset.join import AlignedTable
from gpumetrics.dataset.model_names import compute_natural_order
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.dataset.validation import FieldValidator
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.inputs.grouping import MISSING_GROUP
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import is_missing_value

RoleColumn = HostArray | CategoricalColumn
_ColumnReader = Callable[[AlignedTable, str], RoleColumn]


class RoleColumnReader:
    """Reads each role column from the label source, or else from every source that has it."""

    def __init__(
        self, options: DatasetOptions, validator: FieldValidator, sources: list[FileTable]
    ) -> None:
        self._validator, self._label_source = validator, sources[0]
        self._roles_by_argument: dict[str, tuple[str | None, _ColumnReader]] = {
            "sample_weight": (options.weight, self._read_weights),
            "clusters": (options.cluster, self._read_unit_ids),
            "queries": (options.query, self._read_unit_ids),
            "folds": (options.fold, self._read_unit_ids),
        }
        # A comma separates the columns to group by, unless a column has that exact name.
        self._slicings = {
            by: [by] if any(source.find_column(by) for source in sources) else by.split(",")
            for by in options.by
        }
        roles = [*self._roles_by_argument.values()]
        roles += [
            (name, self._read_groups)
            for by_columns in self._slicings.values()
            for name in by_columns
        ]
        self._requested_roles = [
            (name, read) for name, read in dict.fromkeys(roles) if name is not None
        ]
        for name, _ in self._requested_roles:
            if not any(source.find_column(name) for source in sources):
                self._label_source.require_column(name)
        self._columns_by_role: dict[
            tuple[str | None, _ColumnReader], tuple[FileTable, RoleColumn]
        ] = {}

    def read_columns(self, table: AlignedTable) -> None:
        source = table.source
        for name, read in self._requested_roles:
            column = source.find_column(name)
            if column is None or (
                source is not self._label_source and self._label_source.find_column(name)
            ):
                continue
            values = align_to_truth(self._validator, table, column, read(table, column))
            first_source, first_values = self._columns_by_role.setdefault(
                (name, read), (source, values)
            )
            if first_source is not source and not _are_equivalent(
                first_values, values, are_weights=read == self._read_weights
            ):
                raise InputError(
                    "role_column_mismatch",
                    "The column {column!r} differs between {first_source} and {source}. Put the "
                    "right one in {label_source}.",
                    column=name,
                    first_source=first_source.name,
                    source=source.name,
                    label_source=self._label_source.name,
                )

    def build_arguments(self, select_valid: Callable[[RoleColumn], Any]) -> dict[str, Any]:
        """Return the role arguments of `compare`. `select_valid` removes the excluded rows."""
        columns = {key: select_valid(column) for key, (_, column) in self._columns_by_role.items()}
        arguments = {
            name: columns[key] for name, key in self._roles_by_argument.items() if key in columns
        }
        by = {
            title: {name: _sort_groups(columns[name, self._read_groups]) for name in by_columns}
            for title, by_columns in self._slicings.items()
        }
        return arguments | {"by": by or None}

    def get_slicings(self) -> dict[str, list[CategoricalColumn]]:
        """Return the group columns of each --by, with all rows of the truth."""
        return {
            title: [
                cast(CategoricalColumn, self._columns_by_role[name, self._read_groups][1])
                for name in by_columns
            ]
            for title, by_columns in self._slicings.items()
        }

    def _read_weights(self, table: AlignedTable, column: str) -> HostArray:
        numbers = table.source.read_numbers([column])[column]
        weights = self._validator.validate_numbers(table, column, numbers).read()
        self._validator.raise_if_invalid(table, column, weights < 0, "is a negative weight")
        return weights

    def _read_groups(self, table: AlignedTable, column: str) -> CategoricalColumn:
        """Read a --by column. Empty fields, nulls and float NaNs are in `MISSING_GROUP`.

        The text "NA" is a regular group, since it may mean North America.
        """
        keys = table.source.read_keys(column)
        missing_texts = {""} if table.source.is_text(column) else {"", "nan", "-nan"}
        names = [MISSING_GROUP if text in missing_texts else text for text in keys.categories]
        if names.count(MISSING_GROUP) <= 1:
            return CategoricalColumn(keys.codes, names)
        distinct_names, new_codes = np.unique(np.array(names, object), return_inverse=True)
        return CategoricalColumn(
            new_codes.astype(keys.stored_codes.dtype)[keys.codes], distinct_names.tolist()
        )

    def _read_unit_ids(self, table: AlignedTable, column: str) -> RoleColumn:
        """Read clusters, queries or folds."""
        if (integers := table.source.read_integers(column)) is not None:
            return integers
        keys = table.source.read_keys(column)
        return self._validator.parse_categories(
            table, column, keys, lambda text: None if is_missing_value(text) else text
        )


def align_to_truth(validator: FieldValidator, table: AlignedTable, column: str, data: Any) -> Any:
    """Return `data` in truth order. Raise if the runs of a long table disagree on an id's value."""
    values = data.codes if isinstance(data, CategoricalColumn) else data
    ordered = table.to_truth_order(values)
    if len(table.runs) > 1:
        canonical_values = values
        if isinstance(
            data, CategoricalColumn
        ):  # Two codes may have the same value, as for "1" and "1.0".
            canonical_codes = {value: code for code, value in enumerate(data.categories)}
            canonical_values = np.array([canonical_codes[value] for value in data.categories])[
                values
            ]
        differs = canonical_values != table.to_source_order(table.to_truth_order(canonical_values))
        differs = differs.reshape(len(differs), -1).any(axis=1)
        differs &= ~table.to_source_order(validator.incomplete_mask)
        validator.raise_if_invalid(
            table, column, differs, "is not what another model has for that id"
        )
    return data._replace(stored_codes=ordered) if isinstance(data, CategoricalColumn) else ordered


def _sort_groups(groups: CategoricalColumn) -> CategoricalColumn:
    """Sort the groups, with `MISSING_GROUP` last."""
    is_missing = np.array([name == MISSING_GROUP for name in groups.categories])
    named_codes = np.flatnonzero(~is_missing)
    named_order = compute_natural_order([groups.categories[code] for code in named_codes])
    order = np.append(named_codes[named_order], np.flatnonzero(is_missing))
    ranks = order.argsort().astype(groups.codes.dtype)
    return CategoricalColumn(
        ranks[groups.codes], [groups.categories[code] for code in order], is_ordered=True
    )


def _are_equivalent(first: RoleColumn, second: RoleColumn, *, are_weights: bool) -> bool:
    """Return whether two columns have the same weights, or define the same partition of rows."""
    a, b = (
        column.codes if isinstance(column, CategoricalColumn) else column
        for column in (first, second)
    )
    if are_weights:
        return bool(np.allclose(a, b, atol=0))
    a, b = (np.unique(values, return_inverse=True)[1] for values in (a, b))
    return bool(len(np.unique(a * (b.max() + 1) + b)) == a.max() + 1 == b.max() + 1)
