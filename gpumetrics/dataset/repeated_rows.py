"""Detects a table that repeats its rows for each run, which would be evaluated as one model."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset import column_names
from gpumetrics.exceptions import InputError
from gpumetrics.io.table import FileTable

# A run may lack a few rows.
_MIN_COVERAGE_FRACTION = 0.8
# A label sequence with this many distinct gap lengths does not repeat by design or by chance.
_MIN_DISTINCT_GAPS = 4
_MODEL_COLUMN_REMEDY = (
    "Name what tells the models apart with --model-column, and pair their rows with --id"
)


class _RunGrouping(NamedTuple):
    """An assignment of rows to subsets that may be runs."""

    codes: HostArray
    column: str | None  # None for shards
    description: str
    is_named_like_runs: bool


def validate_single_run(
    source: FileTable, label: str, columns: list[str], *, by: Collection[str], may_recur: bool
) -> Iterator[str]:
    """Raise if `source` holds several runs. If `by` has their column, yield a note instead.

    `may_recur` is True if the user named clusters or queries, whose rows can resemble runs.
    """
    _validate_no_model_directories(source, by)
    labels = source.read_text(label).codes
    run_columns = list(filter(column_names.RUN.fullmatch, columns))
    # With complete runs, the run count divides the size of every class.
    max_run_count = int(np.gcd.reduce(np.bincount(labels)))
    if max_run_count == 1 and not run_columns and len(source.shards) == 1:
        return
    hashes = source.hash_columns(list(filter(column_names.ID_LIKE.fullmatch, columns)))
    # A unique id shows that the rows differ, even if one patient's rows resemble runs.
    rows_differ = not run_columns and len(labels) in map(_count_distinct, hashes.values())
    id_column, ids = ("", None) if rows_differ else _find_recurring_id(hashes, labels)
    is_tiled = _is_tiled(labels, max_run_count)
    if (
        ids is not None
        or is_tiled
        or (not rows_differ and _is_repeated_elementwise(labels, max_run_count))
    ):
        heads = source.read_head(columns)
        # A run column has few distinct values, in any row order.
        run_columns += [
            c
            for c, head in heads.items()
            if len(set(head)) <= len(head) / 2 and c not in run_columns
        ]
    is_declared = may_recur
    # Groupings by shard are tested separately.
    excluded_columns = {id_column} | (source.partition_keys - set(by))
    for grouping in _iterate_run_groupings(
        source, [column for column in run_columns if column not in excluded_columns]
    ):
        if not _has_same_rows(grouping, labels, ids):
            continue
        if grouping.column in by:
            is_declared = True
            yield (
                f"Each value of {grouping.column!r} has the same rows. The values and tests for "
                "all rows pool them, as if they were one model's."
            )
        elif grouping.is_named_like_runs or not is_declared:
            raise _create_pooled_runs_error(source, grouping)
    is_duplicated = is_tiled or (
        ids is not None
        and bool(column_names.ROW_ID.fullmatch(id_column))
        and _has_uniform_counts(ids)
    )
    if is_duplicated and not is_declared:
        raise InputError(
            "repeated_rows",
            "{source} holds each row more than once, which would pool several models as one. "
            "{remedy}. If the rows do belong together, name their id with --cluster.",
            source=source.name,
            remedy=_MODEL_COLUMN_REMEDY,
        )


def _create_pooled_runs_error(source: FileTable, grouping: _RunGrouping) -> InputError:
    alternatives = f" To see each one's values apart, pass --by {grouping.column!r}." * bool(
        grouping.column
    )
    if not grouping.is_named_like_runs:
        alternatives += " If the rows are repeated measurements, name their id with --cluster."
    return InputError(
        "pooled_runs",
        "{source} holds the same rows for {description}, which would pool several models as one. "
        "{remedy}.{alternatives}",
        source=source.name,
        description=grouping.description,
        remedy=_MODEL_COLUMN_REMEDY,
        alternatives=alternatives,
    )


def _validate_no_model_directories(source: FileTable, by: Collection[str]) -> None:
    directories_by_key: dict[str, str] = {}
    for directory in (component for shard in source.shards for component in shard.path.parts[:-1]):
        key, equals, _ = directory.partition("=")
        if (
            equals
            and key not in by
            and column_names.RUN.fullmatch(key)
            and directories_by_key.setdefault(key, directory) != directory
        ):
            raise InputError(
                "pooled_model_directories",
                "{source} has the directories {first_directory} and {directory}, which would pool "
                "several models as one. Pass --model-column {key}, and pair their rows with --id.",
                source=source.name,
                first_directory=directories_by_key[key],
                directory=directory,
                key=key,
            )


def _factorize_values(values: HostArray) -> HostArray:
    return np.unique(values, return_inverse=True)[1]


def _count_distinct(values: HostArray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(values))))


def _find_recurring_id(
    hashes: dict[str, HostArray], labels: HostArray
) -> tuple[str, HostArray | None]:
    """Return the name and codes of the finest id column that repeats with consistent labels."""
    counts = {column: _count_distinct(column_hashes) for column, column_hashes in hashes.items()}
    for column in sorted(counts, key=counts.__getitem__, reverse=True):
        if int(labels.max()) + 1 < counts[column] <= len(labels) / (
            2 * _MIN_COVERAGE_FRACTION
        ) and (_count_distinct(hashes[column] + labels) == counts[column]):
            return column, _factorize_values(hashes[column])
    return "", None


def _compute_prime_factors(value: int) -> list[int]:
    primes, factor = [], 2
    while factor * factor <= value:
        if value % factor == 0:
            primes.append(factor)
        while value % factor == 0:
            value //= factor
        factor += 1
    return primes + [value] * (value > 1)


def _is_tiled(labels: HostArray, max_run_count: int) -> bool:
    """Return whether `labels` is an irregular sequence repeated as by `np.tile`."""
    return any(
        _are_same_irregular_sequence(labels.reshape(n, -1))
        for n in _compute_prime_factors(max_run_count)
    )


def _is_repeated_elementwise(labels: HostArray, max_run_count: int) -> bool:
    """Return whether `labels` is an irregular sequence repeated as by `np.repeat`."""
    return any(
        _are_same_irregular_sequence(labels.reshape(-1, n).T)
        for n in _compute_prime_factors(max_run_count)
    )


def _are_same_irregular_sequence(runs: HostArray) -> bool:
    if not (runs == runs[0]).all():
        return False
    gaps = np.diff(np.flatnonzero(runs[0] == runs[0, 0])), np.diff(np.flatnonzero(np.diff(runs[0])))
    return max(len(np.unique(lengths)) for lengths in gaps) >= _MIN_DISTINCT_GAPS


def _has_uniform_counts(codes: HostArray) -> bool:
    """Return whether nearly all distinct `codes` occur equally often."""
    sizes = np.bincount(codes)
    return bool(np.bincount(sizes).max() >= _MIN_COVERAGE_FRACTION * len(sizes))


def _iterate_run_groupings(source: FileTable, columns: list[str]) -> Iterator[_RunGrouping]:
    for column, hashes in source.hash_columns(columns).items():
        is_named = bool(column_names.RUN.fullmatch(column))
        yield _RunGrouping(_factorize_values(hashes), column, f"each value of {column!r}", is_named)
    for level in zip(*(shard.path.parts[::-1] for shard in source.shards), strict=False):
        if len(components := sorted(set(level))) > 1:
            codes = _factorize_values(np.array(level))[source.compute_shard_indices()]
            yield _RunGrouping(
                _factorize_values(codes), None, f"{components[0]} as for {components[1]}", False
            )


def _has_same_rows(grouping: _RunGrouping, labels: HostArray, ids: HostArray | None) -> bool:
    """Return whether all subsets have the same `ids` or, if that is None, the same `labels`."""
    sizes = np.bincount(grouping.codes)
    if len(sizes) == 1:
        return False
    if ids is not None:
        pairs = _factorize_values(ids * len(sizes) + grouping.codes)
        is_full = pairs.max() + 1 >= _MIN_COVERAGE_FRACTION * len(sizes) * (ids.max() + 1)
        return bool(is_full) and _has_uniform_counts(pairs)
    if np.ptp(sizes) or sizes[0] == 1:
        return False
    runs = labels[np.argsort(grouping.codes, kind="stable")].reshape(len(sizes), -1)
    if grouping.is_named_like_runs:  # Each run may have a different row order.
        return not np.ptp(np.sort(runs, axis=1), axis=0).any()
    return _are_same_irregular_sequence(runs)
