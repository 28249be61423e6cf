"""The base class of all statistics, and the container of their values.

An executor needs only this interface for a statistic of constant size. A ranking grows with the
rows, so executors also know `RankStatistic`: the evaluator compacts its tables, and Dask
distributes its merge over many tasks.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inputs.logits import RowField
from gpumetrics.inputs.summary import InputSummary
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.influence_passes import InfluenceContext, InfluenceTerm
from gpumetrics.statistics.row_grouping import RowGrouping

_OUTPUT_OPTION = "output_option"


def declare_output_option[Value](default: Value) -> Value:
    """Declare a field that only selects outputs, so that its maximum serves every request."""
    return field(default=default, metadata={_OUTPUT_OPTION: True})


@functools.cache
def _list_field_names(statistic_type: type[Any], *, output_options: bool) -> tuple[str, ...]:
    """Return the names of the output options, or else of all other fields."""
    all_fields = fields(statistic_type)
    return tuple(f.name for f in all_fields if (_OUTPUT_OPTION in f.metadata) == output_options)


@dataclass(frozen=True)
class Statistic[Value](ABC):
    """An immutable specification of a sufficient statistic, which it can compute and merge.

    Equality compares all fields. Statistics that differ only in their output options have the same
    `sharing_key`, and share one pass. A value's arrays start with the axes (columns, subsets).
    """

    @functools.cached_property
    def sharing_key(self) -> Hashable:
        """The type and all fields except the output options. It survives pickling."""
        names = _list_field_names(type(self), output_options=False)
        return type(self), *(getattr(self, name) for name in names)

    def get_unsupported_reason(self, task: Task) -> str | None:
        """Return why the predictions of `task` lack this statistic, or None if they have it."""
        return None

    def get_required_reductions(self) -> tuple[RowField, ...] | None:
        """Return the row reductions that suffice besides the top class, or None if none do."""
        return None

    @property
    def supports_bootstrap(self) -> bool:
        """Whether `compute_value` accepts a grouping with resamples."""
        return True

    def specialize_for_task(self, task: Task) -> Self:
        """Reset the parameters that have no effect in `task`, so that more passes are shared."""
        return self

    def merge_output_options(self, other: Self) -> Self:
        """Return a statistic that also computes the outputs that `other` selects."""
        names = _list_field_names(type(self), output_options=True)
        raised = {n: value for n in names if (value := getattr(other, n)) > getattr(self, n)}
        return replace(self, **raised) if raised else self

    @abstractmethod
    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> Value:
        """Return the value for each subset of `grouping`."""

    def build_influence_terms(
        self, value: Value, gradient: Value, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Return the influence terms of a metric that has `gradient` with respect to `value`."""
        raise NotImplementedError(f"{self} has no influence terms, which intervals require.")

    def get_support(self, value: Value) -> HostArray | None:
        """Return the weighted count of each class's true rows, if `value` contains it."""
        return None

    # The combiner protocol, for several batches. By default, accumulators are values that are
    # added.

    @property
    def accumulated_statistic(self) -> "Statistic[Any]":
        """The statistic whose accumulator this one is finalized from. Several may share one."""
        return self

    def create_accumulator(self, batch: TaskBatch, grouping: RowGrouping) -> Any:
        return self.compute_value(batch, grouping)

    def merge_accumulators(self, first: Any, second: Any) -> Any:
        """Return the accumulator of the rows of both arguments, which are not modified."""
        if isinstance(first, tuple):
            return type(first)(*map(operator.add, first, second))
        return first + second

    def finalize_accumulator(self, accumulator: Any) -> Value:
        value: Value = accumulator
        return value


class StatisticMap[Value](MutableMapping[Statistic[Any], Value]):
    """A mapping that identifies statistics by `sharing_key`, so each finds the shared value."""

    def __init__(self, items: Iterable[tuple[Statistic[Any], Value]] = ()) -> None:
        self._items = {statistic.sharing_key: (statistic, value) for statistic, value in items}

    def __getitem__(self, statistic: Statistic[Any]) -> Value:
        return self._items[statistic.sharing_key][1]

    def __setitem__(self, statistic: Statistic[Any], value: Value) -> None:
        self._items[statistic.sharing_key] = statistic, value

    def __delitem__(self, statistic: Statistic[Any]) -> None:
        del self._items[statistic.sharing_key]

    def __iter__(self) -> Iterator[Statistic[Any]]:
        return (statistic for statistic, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)


type StatisticValues = StatisticMap[Any]
"""The value of each statistic. Looking up one that was not computed raises `KeyError`."""


class ModelStatistics(NamedTuple):
    """The overall statistics of one model, with the facts that are needed to interpret them."""

    input_summary: InputSummary
    task: Task
    backend_name: str
    statistics: StatisticValues  # over all rows


def deduplicate_statistics(statistics: Iterable[Statistic[Any]]) -> list[Statistic[Any]]:
    """Return one statistic for each `sharing_key`, with the output options of all that have it."""
    merged: dict[Hashable, Statistic[Any]] = {}
    for statistic in statistics:
        previous = merged.get(key := statistic.sharing_key)
        merged[key] = statistic if previous is None else previous.merge_output_options(statistic)
    return list(merged.values())
