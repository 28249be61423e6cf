"""Passes over the rows that turn a metric's gradient into each sampling unit's influence value.

A row's influence is its weight times the metric's derivative with respect to that weight. A
statistic describes how its sums depend on a row as a list of `InfluenceTerm`. Terms with equal
`influence_pass` are computed together, even if they belong to different metrics.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    HostArray,
    Ranking,
    RowGroups,
    RowSum,
    SamplingUnits,
)
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.row_grouping import RowGrouping
from gpumetrics.statistics.sorting import SortSpec

# The same for every dtype, so that half precision gains no lower log loss from earlier clipping.
EPSILON = float(np.finfo(np.float64).eps)
# With fewer rows than this, an outcome's true rate may be twice its observed rate.
_RARE_EVENT_ROW_COUNT = 10


class InfluencePass(ABC):
    @abstractmethod
    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        """Return influences of shape (metrics, units). The first axis of `gradients` is metrics."""


class InfluenceTerm(NamedTuple):
    """One summand of a metric's influence values: a pass and its coefficients."""

    influence_pass: InfluencePass
    gradients: HostArray
    rare_event_variance: HostArray | float = 0.0
    """For each subset, the variance added for outcomes that are too rare to be observed."""
    has_insufficient_tail: HostArray | bool = False
    """For each subset, whether too few rows lie beyond a constraint to estimate the error."""


class InfluenceContext(NamedTuple):
    """What a statistic needs, besides its value, to build its influence terms."""

    task: Task
    grouping: RowGrouping
    row_weights: HostArray  # (classes, subsets): the weight of a typical row, or 0 without rows
    get_ranking: Callable[[SortSpec], Ranking]


def compute_rare_event_variance(
    weights: HostArray, *outcomes: tuple[HostArray, HostArray]
) -> HostArray:
    """Return for each subset the largest variance that one more row of a rare outcome would add.

    An outcome that did not occur contributes no sample variance, as when the only predicted
    positive is correct. Each of `outcomes` is a weighted count and its gradient, both of shape
    (columns, subsets, classes). `weights` holds the weight of a typical row.
    """
    rare_count, variance = _RARE_EVENT_ROW_COUNT * np.maximum(weights, 1e-290), 0.0
    for weighted_counts, gradients in outcomes:
        rarity = 1 - np.minimum(weighted_counts, rare_count) / rare_count
        variance = np.maximum(variance, (gradients * weights) ** 2 * rarity)
    return np.asarray(np.max(variance, axis=(0, 2)))


def build_row_gradients(
    shape: tuple[int, ...], by_sum: Mapping[RowSum, tuple[Any, Any]]
) -> HostArray:
    """Return the gradients in the shape (*shape, 2, sums) that the backends take.

    `by_sum` maps a sum to the gradients of a negative and of a positive row. Other sums get 0.
    """
    gradients = np.zeros((*shape, 2, len(RowSum)))
    for row_sum, class_gradients in by_sum.items():
        gradients[..., 0, row_sum], gradients[..., 1, row_sum] = class_gradients
    return gradients


@dataclass(frozen=True)
class ScorePass(InfluencePass):
    """A pass over the score columns, with `build_row_gradients` of shape (columns, subsets)."""

    threshold: float | None = None  # overrides the task's threshold
    uses_threshold: bool = True  # whether any gradient is that of the predicted positives

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        binary_scores, threshold_bits, is_reached = (
            batch.resolve_threshold(self.threshold)
            if self.uses_threshold
            else (batch.probabilities, 0, False)
        )
        if not is_reached:
            threshold_bits, gradients = (
                binary_scores.value_range.min_bits,
                np.where(np.arange(len(RowSum)) == RowSum.PREDICTED_POSITIVE, 0, gradients),
            )
        influences = (
            batch.backend.compute_row_influences(
                chunk, threshold_bits, EPSILON, gradients[:, columns], units
            )
            for columns, chunk in binary_scores._replace(
                groups=grouping.groups
            ).split_by_weight_column()
        )
        return functools.reduce(operator.add, influences)


@dataclass(frozen=True, eq=False)
class RowFunctionPass(InfluencePass):
    """Multiplies `function` of each row by gradients of shape (columns, subsets).

    `function` takes NumPy or CuPy, the labels as 0.0 or 1.0, the scores and the rows' `parameters`.
    """

    function: Callable[..., Array]
    parameters: Sequence[HostArray] = ()  # each of shape (columns, subsets)
    as_ranked: bool = False  # whether `function` takes the sorted logits, not probabilities

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        backend, groups, total = batch.backend, grouping.groups, 0
        for column_index, (labels, scores, weights) in enumerate(
            batch.iterate_columns(as_ranked=self.as_ranked)
        ):
            parameters = [
                backend.to_backend_array(parameter[column_index]) for parameter in self.parameters
            ]
            if groups is not None:
                parameters = [parameter.take(groups.codes) for parameter in parameters]
            row_values = self.function(backend.xp, labels, scores, *parameters)
            row_values = row_values if weights is None else row_values * weights
            table = gradients[:, column_index, :, None].repeat(2, axis=-1)
            total = total + look_up_influences(
                backend, table, LookupRows(labels > 0, groups, row_values), units
            )
        return total


class LookupIndices(NamedTuple):
    """Each row's index into its subset's gradient table, and an optional multiplier."""

    flags: Array
    categories: Array | None = None
    multipliers: Array | None = None


@dataclass(frozen=True)
class LookupPass(InfluencePass):
    """Looks up gradients of shape (subsets, categories, 2), whose last index is a row's flag.

    `compute_indices` takes the batch and `parameter`.
    """

    compute_indices: Callable[..., LookupIndices]
    parameter: Hashable = None

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        flags, categories, multipliers = self.compute_indices(batch, self.parameter)
        groups = (
            grouping.groups
            if categories is None
            else subdivide_groups(grouping, categories, gradients.shape[2])
        )
        weights = batch.weights
        if multipliers is not None:
            weights = multipliers if weights is None else multipliers * weights
        return look_up_influences(
            batch.backend, gradients, LookupRows(flags, groups, weights), units
        )


class LookupRows(NamedTuple):
    """The binary flag, the group and the weight of each row."""

    flags: Array
    groups: RowGroups | None
    weights: Array | None


def look_up_influences(
    backend: Backend, table: HostArray, lookup_rows: LookupRows, units: SamplingUnits
) -> Array:
    """Sum `weight * table[metric, group, flag]` over the rows of each sampling unit."""
    flags = lookup_rows.flags.view(np.uint8)[:, None]
    binary_scores = BinaryScores(
        flags,
        ValueRange(flags.dtype, 0, 1),
        flags,
        1,
        False,
        lookup_rows.weights,
        lookup_rows.groups,
    )
    table = table.reshape(len(table), 1, -1, 2)
    gradients = build_row_gradients(
        table.shape[:-1], {RowSum.WEIGHTED_COUNT: (table[..., 0], table[..., 1])}
    )
    return backend.compute_row_influences(binary_scores, 0, EPSILON, gradients, units)


def subdivide_groups(grouping: RowGrouping, categories: Array, category_count: int) -> RowGroups:
    """Return a group for each (subset, category). Of its `sizes`, only the length is valid."""
    codes, subset_count = categories.astype(np.uint32), 1
    if grouping.groups is not None:
        codes, subset_count = (
            codes + grouping.groups.codes * np.uint32(category_count),
            len(grouping.groups.sizes),
        )
    return RowGroups(codes, np.broadcast_to(0, subset_count * category_count))
