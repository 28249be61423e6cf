"""Alignment of the arguments' partitions, without loading any of them on the client.

Arguments whose rows cannot be paired are rejected. A disk or peer-to-peer shuffle emits rows in
arrival order. Dask duplicates the shuffle in the graph of each collection that derives from it, and
the duplicates emit different orders.
"""

import bisect
import sys
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import to_host
from gpumetrics.engine.executor import create_all_ignored_error
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import is_dask, to_array, validate_container
from gpumetrics.inputs.data_frames import slice_rows
from gpumetrics.inputs.models import SAMPLE_ROW_COUNT, get_named_models, validate_model_columns
from gpumetrics.inputs.targets import is_equal_to_label

# Each disk or peer-to-peer shuffle has one task whose name has one of these prefixes.
_SHUFFLE_TASKS = ("zpartd-", "shuffle-barrier-")
_REORDERINGS = ("Merge", "Join", "Shuffle", "SortValues")


def validate_shared_row_order(arguments: Mapping[str, Any], graphs: Iterable[Any]) -> list[str]:
    """Raise unless each argument derives from every shuffle in `graphs` or is sorted by index.

    `graphs` are the collections that will run. Return the names of the arguments that rely on being
    sorted, whose index must then be unique.
    """
    if not (shuffles := set().union(*map(find_shuffle_tasks, graphs))):
        return []
    shuffle_counts = {name: len(find_shuffle_tasks(value)) for name, value in arguments.items()}
    shuffled = [
        name
        for name in arguments
        if shuffle_counts[name] and min(shuffle_counts.values()) < len(shuffles)
    ]
    for name in shuffled:
        if not _is_sorted_by_index(arguments[name]):
            other_name = min(
                (candidate for candidate in arguments if candidate != name),
                key=shuffle_counts.__getitem__,
            )
            raise _create_row_order_error(name, "a Dask join or shuffle", other_name)
    return shuffled


def require_unique_index(partition: Any, name: str) -> Any:
    if not partition.index.is_unique:
        raise _create_row_order_error(name, "set_index on a key that repeats", "another argument")
    return partition


def _create_row_order_error(name: str, operation: str, other_name: str) -> InputError:
    return InputError(
        "unstable_row_order",
        "The rows of {argument} come from {operation}, which gives them in a new order each time "
        "it runs, and {other_argument} does not share that run. Pass columns of one data frame as "
        "they are, or call .persist() once on the whole frame and take all the arguments from "
        "that.",
        argument=name,
        operation=operation,
        other_argument=other_name,
    )


def find_shuffle_tasks(value: Any) -> set[str]:
    """Return the task name of each shuffle with a nondeterministic order in `value`'s graph."""
    if not is_dask(value):
        return set()
    collection = value.optimize() if hasattr(value, "divisions") else value
    names = (key[0] if isinstance(key, tuple) else key for key in collection.__dask_graph__())
    return {name for name in names if isinstance(name, str) and name.startswith(_SHUFFLE_TASKS)}


def _is_sorted_by_index(value: Any) -> bool:
    """Return whether `set_index` was a frame's last shuffle. An array does not record that."""
    if not hasattr(value, "divisions"):
        return False
    expressions, visited, is_sorted = [value.expr], set(), False
    while expressions:
        class_name = type(expression := expressions.pop()).__name__
        if class_name.startswith(_REORDERINGS):
            return False
        if class_name.startswith("SetIndex"):
            is_sorted = True
        elif id(expression) not in visited:
            visited.add(id(expression))
            expressions += expression.dependencies()
    return is_sorted


class RowOffset(NamedTuple):
    """The index of a partition's first row."""

    in_input: int  # Error messages use this one.
    in_valid_rows: int  # It skips the rows whose label is `ignore_index`.


class PartitionedArgument(NamedTuple):
    name: str
    partitions: list[Any]  # delayed
    boundaries: list[int]  # the first row of each partition, followed by the row count

    @property
    def row_count(self) -> int:
        return self.boundaries[-1]

    def slice_rows(self, start: int, stop: int) -> Any:
        """Return the delayed rows from `start` to `stop`, which must lie in one partition."""
        index = bisect.bisect_right(self.boundaries, start, hi=len(self.partitions)) - 1
        partition, first_row = self.partitions[index], self.boundaries[index]
        if not is_dask(partition):
            return dask.delayed(slice_rows(partition, start, stop), traverse=False)
        if (start, stop) == (first_row, self.boundaries[index + 1]):
            return partition
        return dask.delayed(slice_rows)(partition, start - first_row, stop - first_row)


def split_dask_models(models: Any) -> Any:
    """Return the columns of `models` by model name. Only the first rows are loaded."""
    if models.ndim != 2:
        return {"0": models}
    validate_model_columns(_load_first_rows(models, SAMPLE_ROW_COUNT))
    if hasattr(models, "columns"):
        return get_named_models({name: models[name] for name in models.columns})
    return {str(index): models[:, index] for index in range(models.shape[1])}


def _load_first_rows(table: Any, max_rows: int) -> Any:
    """Load up to `max_rows` rows of a Dask array or frame, without reading later partitions."""
    is_array = hasattr(table, "chunks")
    heads = []
    for partition in (
        _merge_column_chunks(table).to_delayed().ravel() if is_array else table.to_delayed()
    ):
        heads.append(dask.delayed(slice_rows)(partition, 0, max_rows).compute())
        if (max_rows := max_rows - len(heads[-1])) == 0:
            break
    return np.concatenate(heads) if is_array else sys.modules["pandas"].concat(heads)


def align_partitions(
    arguments: dict[str, Any], ignore_index: int | None = None
) -> list[tuple[Any, ...]]:
    """Split all `arguments` at the union of their partition boundaries.

    Return a tuple for each resulting partition: its `RowOffset`, and a delayed slice of each
    argument. The first two arguments are required, and later ones may be None. Rows in which the
    first argument holds only `ignore_index` are dropped.
    """
    present = {
        name: value
        for i, (name, value) in enumerate(arguments.items())
        if i < 2 or value is not None
    }
    partitioned = _partition_arguments(present)
    first = next(iter(partitioned.values()))
    if not first.row_count:
        raise InputError("empty_input", "{argument} has no rows.", argument=first.name)
    for other in partitioned.values():
        if other.row_count != first.row_count:
            raise InputError(
                "row_count_mismatch",
                "{first_argument} has {first_row_count:,} rows, but {argument} has {row_count:,}.",
                first_argument=first.name,
                first_row_count=first.row_count,
                argument=other.name,
                row_count=other.row_count,
            )
    boundaries = sorted(
        {boundary for argument in partitioned.values() for boundary in argument.boundaries}
    )
    partitions = [
        (
            RowOffset(start, start),
            *(
                partitioned[name].slice_rows(start, stop) if name in partitioned else None
                for name in arguments
            ),
        )
        for start, stop in pairwise(boundaries)
    ]
    return partitions if ignore_index is None else _drop_ignored_rows(ignore_index, partitions)


def _drop_ignored_rows(
    ignore_index: int, partitions: list[tuple[Any, ...]]
) -> list[tuple[Any, ...]]:
    valid_rows = [dask.delayed(_find_valid_rows)(values[1], ignore_index) for values in partitions]
    row_counts = dask.compute(*map(dask.delayed(len), valid_rows))
    if not any(row_counts):
        raise create_all_ignored_error(ignore_index)
    valid_starts = accumulate(row_counts, initial=0)
    take_rows = dask.delayed(_take_rows)
    return [
        (
            offset._replace(in_valid_rows=valid_start),
            *(None if value is None else take_rows(value, row_indices) for value in values),
        )
        for (offset, *values), row_indices, row_count, valid_start in zip(
            partitions, valid_rows, row_counts, valid_starts, strict=False
        )
        if row_count
    ]


def _find_valid_rows(labels: Any, ignore_index: int) -> Any:
    values = to_array(labels, "y_true", CpuBackend())
    return np.flatnonzero(
        ~to_host(is_equal_to_label(values, ignore_index)).reshape(len(values), -1).all(axis=1)
    )


def _take_rows(partition: Any, row_indices: Any) -> Any:
    if isinstance(partition, list | tuple):
        return [partition[row] for row in row_indices]
    return partition.iloc[row_indices] if hasattr(partition, "iloc") else partition[row_indices]


def _partition_arguments(arguments: dict[str, Any]) -> dict[str, PartitionedArgument]:
    """Return the partitions of each argument. An in-memory value is a single partition."""
    partitions: dict[str, list[Any]] = {}
    lengths: dict[str, Any] = {}
    frames_by_partition_count: dict[int, list[str]] = {}
    for name, value in arguments.items():
        validate_container(name, value)
        if not 1 <= getattr(value, "ndim", hasattr(value, "__len__")) <= 2:
            raise InputError(
                "invalid_dimensions", "{argument} must be a 1-D or 2-D array.", argument=name
            )
        if not is_dask(value):
            partitions[name], lengths[name] = [value], [len(value)]
        elif hasattr(value, "chunks"):
            value = _merge_column_chunks(value)
            partitions[name] = list(value.to_delayed(optimize_graph=False).ravel())
            if not np.isnan(value.chunks[0]).any():
                lengths[name] = value.chunks[0]
        else:
            frames_by_partition_count.setdefault(value.npartitions, []).append(name)
    for names in frames_by_partition_count.values():
        # Use one expression. Otherwise each column gets a duplicate of any upstream join or
        # shuffle, and the duplicates may emit rows in different orders.
        first, *others = (arguments[name] for name in names)
        map_options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
        zipped = first.map_partitions(_to_tuple, *others, **map_options).to_delayed()
        partitions |= {name: [partition[i] for partition in zipped] for i, name in enumerate(names)}
    if len(arguments) > 1:
        for name in validate_shared_row_order(
            arguments, [argument_partitions[0] for argument_partitions in partitions.values()]
        ):
            partitions[name] = [
                dask.delayed(require_unique_index)(partition, name)
                for partition in partitions[name]
            ]
    delayed_lengths = {
        name: list(map(dask.delayed(len), argument_partitions))
        for name, argument_partitions in partitions.items()
        if name not in lengths
    }
    lengths |= dask.compute(delayed_lengths)[0]
    return {
        name: PartitionedArgument(name, partitions[name], np.cumsum([0, *lengths[name]]).tolist())
        for name in arguments
    }


def _merge_column_chunks(array: Any) -> Any:
    return array.rechunk({1: -1}) if array.numblocks[1:] > (1,) else array


def _to_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions
