"""The mean of a metric over cross-validation folds, and its corrected variance.

Where a fold has only one class, as in leave-one-out, its F1 or MCC is undefined and the mean is
biased. The metric is then computed from the mean counts, and the delta method gives pseudo-values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import Backend, HostArray, RowGroups
from gpumetrics.inference.estimates import Estimate, InferenceMetadata, MetricEstimate
from gpumetrics.inference.sampling_design import SamplingDesign
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.registry import MetricDefinition, MetricValues, Ratio
from gpumetrics.statistics.autodiff import compute_gradients
from gpumetrics.statistics.base import StatisticValues
from gpumetrics.statistics.confusion_counts import ConfusionCounts, ConfusionCountsStatistic
from gpumetrics.statistics.loss_sums import LossSumsStatistic

_TOO_FEW_FOLDS_REASON = "it takes at least two folds with a value"
_SPLIT_CLUSTER_REASON = (
    "a cluster or query lies in several folds, whose spread then does not show how those vary"
)


class FoldAverager(NamedTuple):
    """Averages over the folds of each subset of the rows. The folds are ordered by subset."""

    backend: Backend
    parent_indices: HostArray  # the subset of each fold
    effective_sizes: (
        HostArray  # each fold's effective units of its rarest class; 0 if it has no weight
    )

    @classmethod
    def from_design(
        cls, backend: Backend, parent_indices: HostArray, design: SamplingDesign
    ) -> Self:
        min_class_sizes = np.where(
            design.effective_class_sizes > 0, design.effective_class_sizes, np.inf
        ).min(axis=0)
        return cls(backend, parent_indices, np.where(np.isinf(min_class_sizes), 0, min_class_sizes))

    def compute_mean(self, values: MetricValues) -> Estimate:
        """Return the mean over the folds that have a value."""
        has_value = self._has_value(values)
        sums = np.bincount(self.parent_indices, np.where(has_value, values.mean, 0))
        return Estimate.from_value(
            Ratio(sums, np.bincount(self.parent_indices, has_value)).compute_quotient()
        )

    def estimate_metric(self, values: MetricValues, *, leaks: bool) -> MetricEstimate:
        """Return the mean with Nadeau and Bengio's variance, which allows for shared training rows.

        `leaks` says that a cluster spans several folds, which suppresses intervals and tests.
        """
        parent_indices, estimate, has_value = (
            self.parent_indices,
            self.compute_mean(values),
            self._has_value(values),
        )
        counts = np.bincount(parent_indices, has_value)
        has_too_few = (counts == 1) | leaks
        degrees = np.where((counts > 1) & ~has_too_few, counts - 1, np.nan)
        scales = np.sqrt((1 / (degrees + 1) + 1 / degrees) / degrees)
        centered = values.mean - estimate.value[parent_indices]
        scaled = centered * scales[parent_indices]
        deviations = np.nan_to_num(scaled) * has_value
        estimate = estimate._replace(
            degrees_of_freedom=degrees,
            trials_at_bound=np.bincount(parent_indices, self.effective_sizes),
        )
        metadata = InferenceMetadata(
            "folds",
            {_SPLIT_CLUSTER_REASON if leaks else _TOO_FEW_FOLDS_REASON: has_too_few},
            np.zeros(0),
            np.zeros(0),
        )
        groups = RowGroups(
            self.backend.to_backend_array(parent_indices.astype(np.uint32)),
            np.bincount(parent_indices),
        )
        return MetricEstimate(estimate, metadata, self.backend.to_backend_array(deviations), groups)

    def _has_value(self, values: MetricValues) -> HostArray:
        return ~np.isnan(values.mean) & (self.effective_sizes > 0)


CLASS_SIZES = ConfusionCountsStatistic(support_only=True)


def is_poolable(metric: MetricDefinition) -> bool:
    """Tell whether `metric` is a nonlinear function of sums that add up over the folds."""
    is_additive = all(
        isinstance(s, ConfusionCountsStatistic | LossSumsStatistic) for s in metric.statistics
    )
    return is_additive and not metric.is_row_mean


class FoldPooling:
    """`parent_indices` has each fold's subset of the rows: all of them, or one group."""

    def __init__(self, class_sizes: ConfusionCounts, parent_indices: HostArray) -> None:
        self._parent_indices = parent_indices
        self._fold_counts = np.bincount(parent_indices, class_sizes.weighted_count.any(axis=0))
        is_single_class = _count_classes(class_sizes.support) == 1
        has_several_classes = _count_classes(self._average_folds(class_sizes.support)) > 1
        needs_pooling = (np.bincount(parent_indices, is_single_class) > 0) & has_several_classes
        self.is_pooled: HostArray = needs_pooling[parent_indices]

    def pool_values(
        self,
        metric: MetricDefinition,
        task: Task,
        statistics: StatisticValues,
        values: MetricValues,
    ) -> MetricValues:
        """Return `values` with pseudo-values, whose mean is the pooled value, in pooled folds."""
        parents, by_fold = self._parent_indices, metric.get_formula_arguments(task, statistics)
        means = [_map_fields(self._average_folds, sums) for sums in by_fold]
        pooled = metric.apply_formula(task, *means)
        gradients = compute_gradients(
            lambda *traced: metric.apply_formula(task, *traced).mean, means
        )
        pseudo_values = pooled.mean[parents]
        for fields in zip(by_fold, means, gradients, strict=True):
            for sums, mean, gradient in zip(*fields, strict=True):
                if isinstance(gradient, np.ndarray):
                    terms = (sums - mean[:, parents]) * gradient[:, parents]
                    pseudo_values = pseudo_values + terms.sum(axis=(0, *range(2, terms.ndim)))
        return values._replace(
            mean=np.where(self.is_pooled, pseudo_values, values.mean),
            undefined_mask=np.where(
                self.is_pooled, pooled.undefined_mask[:, parents], values.undefined_mask
            ),
        )

    def _average_folds(self, sums: HostArray) -> HostArray:
        """Return each subset's mean over its folds, which are on axis 1 of `sums`."""
        first_folds = np.flatnonzero(np.diff(self._parent_indices, prepend=-1))
        totals = np.add.reduceat(sums.astype(np.float64), first_folds, axis=1)
        fold_counts = np.maximum(self._fold_counts, 1).reshape(-1, *[1] * (sums.ndim - 2))
        return np.asarray(totals / fold_counts)


def _count_classes(class_sizes: HostArray) -> HostArray:
    """Return by fold the number of classes that occur, in the column that has the most."""
    return np.asarray(np.count_nonzero(class_sizes, axis=-1).max(axis=0))


def _map_fields(function: Callable[[HostArray], HostArray], fields: Any) -> Any:
    return type(fields)(*map(function, fields))
