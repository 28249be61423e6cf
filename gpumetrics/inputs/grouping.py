"""The arguments `by`, `clusters`, `folds` and `queries`, which assign each row to a group."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import Array, Backend, HostArray, RowGroups, to_host
from gpumetrics.backends.value_range import ValueRange, is_float
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import Column, validate_columns
from gpumetrics.inputs.conversion import is_dask, locate_first, validate_container
from gpumetrics.inputs.data_frames import get_column_names
from gpumetrics.inputs.encoding import (
    fill_missing_rows,
    find_missing_rows,
    get_categories,
    load_values,
    to_group_key,
)
from gpumetrics.inputs.labels import (
    EncodedLabels,
    apply_lookup_table,
    count_values,
    is_narrow_range,
)
from gpumetrics.utils.formatting import format_list

type GroupByColumns = tuple[str, ...]
"""Column names. Each combination of their values that occurs is a group."""

MISSING_GROUP = "(missing)"
_GROUP_NAME_SEPARATOR = " / "


class GroupKeys(NamedTuple):
    """The distinct values of a grouping column, in order, and the row count of each.

    Rows with a missing value form a last group, which has an entry in `sizes` but no key.
    """

    keys: HostArray
    sizes: HostArray
    local_times: HostArray | None = None  # of time-zone-aware keys, which are in UTC
    categories: list[Any] | None = None  # the order of `keys`, if they are not sorted

    @classmethod
    def from_partitions(cls, partitions: list[Self]) -> "GroupKeys":
        """Return the union of the groups of `partitions`, with their sizes summed."""
        missing_count = sum(
            int(partition_keys.sizes[-1])
            for partition_keys in partitions
            if partition_keys.has_missing
        )
        partitions = [
            partition_keys for partition_keys in partitions if len(partition_keys.keys)
        ] or partitions
        all_keys = np.concatenate([partition_keys.keys for partition_keys in partitions])
        keys, first_indices, key_indices = np.unique(all_keys, True, True)
        all_sizes = np.concatenate(
            [partition_keys.sizes[: len(partition_keys.keys)] for partition_keys in partitions]
        )
        sizes = np.bincount(key_indices, all_sizes).astype(np.int64)
        times = [
            partition_keys.local_times
            for partition_keys in partitions
            if partition_keys.local_times is not None
        ]
        union = cls(
            keys,
            np.append(sizes, missing_count) if missing_count else sizes,
            np.concatenate(times)[first_indices] if times else None,
        )
        categories = partitions[0].categories
        if categories is None or any(
            partition_keys.categories != categories for partition_keys in partitions
        ):
            return union
        return union.sort_by_categories(categories)[0]

    @property
    def has_missing(self) -> bool:
        return len(self.sizes) > len(self.keys)

    def select_groups(self, indices: HostArray) -> "GroupKeys":
        """Return the groups at `indices`, of which only the last may be the missing group."""
        key_indices = indices[indices < len(self.keys)]
        local_times = None if self.local_times is None else self.local_times[key_indices]
        return GroupKeys(self.keys[key_indices], self.sizes[indices], local_times, self.categories)

    def sort_by_categories(self, categories: list[Any]) -> tuple["GroupKeys", HostArray]:
        """Return the groups in the order of `categories`, and the old index of each."""
        ranks = {category: rank for rank, category in enumerate(categories)}
        key_ranks = [ranks.get(key, len(ranks)) for key in self.keys.tolist()]
        order = np.argsort(key_ranks + [len(ranks)] * self.has_missing, kind="stable")
        return self.select_groups(order)._replace(categories=categories), order

    def find_indices(self, subset: "GroupKeys") -> HostArray:
        """Return the index among these groups of each group of `subset`."""
        indices = np.full(len(subset.sizes), len(self.keys), np.uint32)
        if len(subset.keys):
            order = None if self.categories is None else self.keys.argsort()
            ranks = self.keys.searchsorted(subset.keys, sorter=order)
            indices[: len(ranks)] = ranks if order is None else order[ranks]
        return indices

    @property
    def names(self) -> HostArray:
        if self.local_times is None:
            return self.keys
        if len(np.unique(self.local_times)) < len(self.keys):  # Ambiguous at the end of DST.
            return np.datetime_as_string(self.keys, "auto", "UTC")
        return self.local_times


class _GroupKeyColumn(EncodedLabels):
    """A grouping column. Unlike a class label, a key may be fractional, such as a dose."""

    def validate_range(self, value_range: ValueRange) -> None:
        (EncodedLabels if value_range.is_integral else Column).validate_range(self, value_range)


def is_by_argument(name: str) -> bool:
    """Return whether `name` is `by` or one of its columns, the only ones that may be missing."""
    return name.partition("[")[0] == "by"


def read_groups(
    backend: Backend,
    name: str,
    value: Any,
    reference: Column | None = None,
    *,
    allow_missing: bool = False,
) -> tuple[GroupKeys, RowGroups]:
    """Return the groups in order, and the group of each row.

    The order is that of an ordered categorical `by`, or else sorted. Missing values form a group in
    `by` or with `allow_missing`, and otherwise raise. The length of `value` must equal that of
    `reference`.
    """
    try:
        keys, groups = _read_sorted_groups(backend, name, value, reference)
    except ValueError:  # Only then is the column searched for missing values.
        if not (allow_missing or is_by_argument(name)):
            raise
        is_missing = find_missing_rows(backend, name, value)
        if not is_missing.any() or len(is_missing) != len(
            value if reference is None else reference.values
        ):
            raise
        keys, groups = _read_with_missing_group(backend, name, value, reference, is_missing)
    if not is_by_argument(name) or (categories := _get_ordered_categories(value)) is None:
        return keys, groups
    keys, order = keys.sort_by_categories(categories)
    codes = apply_lookup_table(backend, order.argsort().astype(np.uint32), groups.codes, 0)
    return keys, RowGroups(codes, keys.sizes)


def _get_ordered_categories(column: Any) -> list[Any] | None:
    dtype = getattr(column, "dtype", None)
    if getattr(getattr(dtype, "pyarrow_dtype", None), "ordered", False):
        column = column.array.__arrow_array__()
    elif not getattr(dtype, "ordered", True):  # A Polars Enum is always ordered.
        return None
    if (categories := get_categories(column)) is None:
        return None
    return categories if dtype is None else list(map(to_group_key, categories))


def _read_with_missing_group(
    backend: Backend, name: str, value: Any, reference: Column | None, is_missing: HostArray
) -> tuple[GroupKeys, RowGroups]:
    missing_count = np.count_nonzero(is_missing)
    if missing_count == len(is_missing):
        keys = GroupKeys(np.empty(0, object), np.array([missing_count], np.int64))
        return keys, RowGroups(backend.xp.zeros(missing_count, np.uint32), keys.sizes)
    filled = fill_missing_rows(backend, name, value, is_missing)
    keys, groups = _read_sorted_groups(backend, name, filled, reference)
    sizes = np.append(keys.sizes, missing_count)
    sizes[int(groups.codes[int(is_missing.argmin())])] -= missing_count
    codes = backend.xp.where(
        backend.to_backend_array(is_missing), np.uint32(len(keys.keys)), groups.codes
    )
    return keys._replace(sizes=sizes), RowGroups(codes, sizes)


def _read_sorted_groups(
    backend: Backend, name: str, value: Any, reference: Column | None
) -> tuple[GroupKeys, RowGroups]:
    """Return the sorted groups of a column of numbers, text or dates with no missing value."""
    dates, local_times = None, None
    if str(getattr(value, "dtype", "")).lower().startswith("date"):
        dates, local_times = _split_utc_and_local_times(value)
        if (is_missing := np.isnat(dates)).any():
            raise InputError(
                "missing_value",
                "{argument} has a missing value {location}.",
                argument=name,
                location=locate_first(is_missing)[0],
            )
        value = dates.view(np.int64)
    labels = _GroupKeyColumn(backend, name, *load_values(value, name, backend, as_ids=True))
    validate_columns(reference or labels, labels if reference else None)
    distinct, groups = group_by_value(backend, labels.values, labels.value_range)
    keys = distinct.astype(labels.dtype) if labels.dictionary is None else labels.dictionary
    keys = keys if dates is None else keys.view(dates.dtype)
    if local_times is None:
        return GroupKeys(keys, groups.sizes), groups
    group_local_times = np.empty_like(keys)
    group_local_times[to_host(groups.codes)] = local_times
    return GroupKeys(keys, groups.sizes, group_local_times), groups


def _split_utc_and_local_times(value: Any) -> tuple[HostArray, HostArray | None]:
    if getattr(value.dtype, "time_zone", None):  # Polars
        return np.asarray(value), np.asarray(value.dt.replace_time_zone(None))
    if getattr(value.dtype, "tz", None):  # pandas
        dates = getattr(value, "dt", value)
        return np.asarray(dates.tz_convert(None)), np.asarray(dates.tz_localize(None))
    return np.asarray(value), None


def group_by_value(
    backend: Backend, values: Array, value_range: ValueRange
) -> tuple[HostArray, RowGroups]:
    """Return the sorted distinct `values`, and the group of each row."""
    low, high = value_range.min_bits, value_range.max_bits
    if is_float(values.dtype) or not is_narrow_range(low, high, len(values)):
        distinct, codes = backend.compute_dense_ranks(values, value_range)
        sizes = count_values(backend, codes, range(len(distinct)))
        return to_host(distinct), RowGroups(codes, sizes)
    sizes = count_values(backend, values, range(low, high + 1))
    is_present = sizes > 0
    distinct = np.arange(low, high + 1, dtype=np.int64 if high < 2**63 else np.uint64)[is_present]
    codes = apply_lookup_table(backend, is_present.cumsum(dtype=np.uint32) - 1, values, low)
    return distinct, RowGroups(codes, sizes[is_present])


def combine_group_columns(*groupings: GroupByColumns) -> GroupByColumns:
    """Return the union of the column names of `groupings`, in order of first occurrence."""
    return tuple(dict.fromkeys(name for group_by in groupings for name in group_by))


class GroupingSpec(NamedTuple):
    """The columns of all grouping arguments, and the role of each."""

    columns: dict[str, Any]  # keyed by their names in messages
    slicings: dict[str, GroupByColumns]
    clusters: GroupByColumns = ()  # defaults to the queries
    folds: GroupByColumns = ()
    queries: GroupByColumns = ()  # defaults to the only slicing, for a mean over its groups

    @classmethod
    def from_arguments(
        cls, by: Any = None, clusters: Any = None, folds: Any = None, queries: Any = None
    ) -> Self:
        arguments = {"clusters": clusters, "folds": folds, "queries": queries}
        columns = {name: value for name, value in arguments.items() if value is not None}
        slicings = {}
        for title, name, value in _parse_slicings(by):
            if title in slicings:
                raise InputError(
                    "duplicate_slicing",
                    "{@by} has two entries that are named {title!r}.",
                    title=title,
                )
            columns |= (slicing_columns := _extract_columns(name, value))
            slicings[title] = tuple(slicing_columns)
        fold_columns: GroupByColumns = () if folds is None else ("folds",)
        query_columns: GroupByColumns = () if queries is None else ("queries",)
        cluster_columns = query_columns if clusters is None else ("clusters",)
        if queries is None and len(slicings) == 1:
            (query_columns,) = slicings.values()
        return cls(columns, slicings, cluster_columns, fold_columns, query_columns)

    @property
    def has_queries(self) -> bool:
        return "queries" in self.columns


NO_GROUPING = GroupingSpec({}, {})


def _parse_slicings(by: Any) -> list[tuple[str, str, Any]]:
    """Return the title in results, the name in messages and the value of each slicing in `by`."""
    if isinstance(by, Mapping):
        if not by:
            raise InputError("empty_slicings", "{@by} is an empty mapping.")
        return [(str(key), f"by[{key!r}]", value) for key, value in by.items()]
    if by is None:
        return []
    names = _get_frame_column_names(by) or [
        getattr(by, "name", None) if not hasattr(by, "chunks") else None
    ]
    return [(_GROUP_NAME_SEPARATOR.join(map(str, names)) if all(names) else "group", "by", by)]


def _get_frame_column_names(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value)
    return (
        list(value.columns)
        if is_dask(value) and value.ndim == 2 and hasattr(value, "columns")
        else get_column_names(value)
    )


def _extract_columns(name: str, value: Any) -> dict[str, Any]:
    validate_container(name, value)
    if (names := _get_frame_column_names(value)) is None:
        return {name: value}
    if len(set(names)) < max(len(names), 1):
        raise InputError(
            "duplicate_column_names",
            "{argument} needs columns with distinct names, not {names}.",
            argument=name,
            names=format_list(names),
        )
    return {f"{name}[{column_name!r}]": value[column_name] for column_name in names}


class GroupIndex:
    """The groups that occur in the complete input. A key is the columns' codes in mixed radix."""

    def __init__(self, columns: dict[str, GroupKeys]) -> None:
        for name, groups in columns.items():
            if groups.has_missing and MISSING_GROUP in groups.keys.tolist():
                raise InputError(
                    "reserved_group_name",
                    "{argument} has missing values and also the value {group!r}, which is the "
                    "name of their group. Rename that value, or fill the missing values.",
                    argument=name,
                    group=MISSING_GROUP,
                )
        self.columns = columns
        self.groups: dict[GroupByColumns, GroupKeys] = {
            (name,): GroupKeys(np.arange(len(column_keys.sizes)), column_keys.sizes)
            for name, column_keys in columns.items()
        }

    def group_rows(
        self, backend: Backend, group_by: GroupByColumns, codes: Mapping[str, Array]
    ) -> tuple[GroupKeys, RowGroups]:
        """Group some rows by the columns in `group_by`, from their `codes` in each column."""
        if (combination_count := self._count_combinations(group_by)) > 2**63:
            raise InputError(
                "too_many_groups",
                "{columns} have too many values to be crossed.",
                columns=" and ".join(group_by),
            )
        keys = codes[group_by[0]].astype(np.int64)
        for name in group_by[1:]:
            keys = keys * self._count_combinations([name]) + codes[name]
        distinct_keys, groups = group_by_value(
            backend, keys, ValueRange(keys.dtype, 0, combination_count - 1)
        )
        return GroupKeys(distinct_keys.astype(np.int64), groups.sizes), groups

    def compute_parent_indices(self, group_by: GroupByColumns, prefix: GroupByColumns) -> HostArray:
        """Return the index of each group's parent among the groups of the leading `prefix`."""
        keys = self.groups[group_by].keys
        if not prefix:
            return np.zeros(len(keys), np.intp)
        prefix_keys = keys // self._count_combinations(group_by[len(prefix) :])
        return np.asarray(self.groups[prefix].keys.searchsorted(prefix_keys))

    def is_nested_in(self, inner: GroupByColumns, outer: GroupByColumns) -> bool:
        """Return whether each group of `inner` has all its rows in a single group of `outer`."""
        return len(self.groups[combine_group_columns(inner, outer)].keys) == len(
            self.groups[inner].keys
        )

    def format_names(self, group_by: GroupByColumns) -> HostArray:
        """Return the values of one column unchanged, and those of several as "JP / iOS"."""
        shape = [self._count_combinations([name]) for name in group_by]
        codes = np.unravel_index(self.groups[group_by].keys, shape)
        values = [_format_group_names(self.columns[name]) for name in group_by]
        if len(values) == 1:
            return values[0]
        quoted_values = (
            np.array([_quote_group_value(str(value)) for value in column_values], object)
            for column_values in values
        )
        by_column = (
            column_values[column_codes]
            for column_values, column_codes in zip(quoted_values, codes, strict=True)
        )
        return np.array(list(map(_GROUP_NAME_SEPARATOR.join, zip(*by_column, strict=True))), object)

    def _count_combinations(self, names: Iterable[str]) -> int:
        return math.prod(len(self.columns[name].sizes) for name in names)


def _format_group_names(groups: GroupKeys) -> HostArray:
    if (names := groups.names).dtype.kind == "M":
        names = np.datetime_as_string(names, "auto")
    return np.append(names.astype(object), np.array([MISSING_GROUP] * groups.has_missing, object))


def _quote_group_value(text: str) -> str:
    """Quote `text` if it contains the separator, so that group names are unambiguous."""
    return json.dumps(text, ensure_ascii=False) if _GROUP_NAME_SEPARATOR in f" {text} " else text


def format_group_name(values: list[str]) -> str:
    """Return the name of the group that has `values` in the group-by columns."""
    return (
        values[0]
        if len(values) == 1
        else _GROUP_NAME_SEPARATOR.join(map(_quote_group_value, values))
    )
