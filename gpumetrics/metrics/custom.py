"""User-defined metrics: functions of the confusion counts, and means of per-row functions."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.metrics import registry
from gpumetrics.metrics.registry import Ratio
from gpumetrics.statistics.autodiff import TracedArray
from gpumetrics.statistics.confusion_counts import ConfusionCounts, ConfusionCountsStatistic
from gpumetrics.statistics.loss_sums import CustomFunction, CustomSumStatistic

_RELATIVE_STEP = 1e-5


class Metric:
    """A user-defined metric, which `metrics` accepts together with metric names.

    It works with weights, groups, batches, Dask, intervals and tests. With several classes or
    labels, it is the macro average of the one-vs-rest values.

    Examples
    --------
    >>> from gpumetrics import evaluate
    >>> profit = Metric.from_counts("profit", lambda tp, fp, fn, tn: 5 * tp - fp)
    >>> miss = Metric.from_rows("miss", lambda y, p: abs(y - p), lower_is_better=True)
    >>> dict(evaluate([0, 1, 1, 1], [0.75, 0.5, 0.75, 1], [profit, miss]))
    {'profit': 14.0, 'miss': 0.375}
    """

    def __init__(self, definition: registry.MetricDefinition) -> None:
        """Use `from_counts` or `from_rows`."""
        self._definition, self.name = definition, definition.name

    @classmethod
    def from_counts(
        cls,
        name: str,
        function: Callable[..., Any],
        *,
        lower_is_better: bool = False,
        threshold: float | None = None,
    ) -> Self:
        """Create a metric from a function of the confusion counts.

        Parameters
        ----------
        name : str
            The metric's name in results.
        function : callable
            Takes arrays `tp`, `fp`, `fn` and `tn` of counts or total weights, and returns the
            value for each element. Where that is not finite, the metric is undefined.
        lower_is_better : bool, default False
            Whether the metric is a loss.
        threshold : float, optional
            A threshold for this metric, which overrides the `threshold` of the call.

        Returns
        -------
        Metric
        """
        if not (threshold is None or (isinstance(threshold, Real) and not math.isnan(threshold))):
            raise InputError(
                "invalid_metric_threshold",
                "The threshold of {name} must be a number, not {threshold}.",
                name=str(name),
                threshold=repr(threshold),
            )
        formula = functools.partial(_apply_count_function, CustomFunction(name, function))
        statistics = (ConfusionCountsStatistic(threshold),)
        return cls._from_formula(
            name, statistics, formula, lower_is_better=lower_is_better, needs_weight_scale=True
        )

    @classmethod
    def from_rows(
        cls, name: str, function: Callable[..., Any], *, lower_is_better: bool = False
    ) -> Self:
        """Create a metric that is the weighted mean of a function of each row.

        Parameters
        ----------
        name : str
            The metric's name in results.
        function : callable
            Takes float64 arrays of some rows' labels, as 0 or 1, and of their scores, and returns
            a finite number for each row. On a GPU, it is tried on CuPy arrays first.
        lower_is_better : bool, default False
            Whether the metric is a loss.

        Returns
        -------
        Metric
        """
        statistics = (
            CustomSumStatistic(CustomFunction(name, function)),
            ConfusionCountsStatistic(support_only=True),
        )
        return cls._from_formula(
            name, statistics, _compute_row_mean, lower_is_better=lower_is_better, is_row_mean=True
        )

    @classmethod
    def _from_formula(cls, name: str, statistics: Any, formula: Any, **properties: Any) -> Self:
        definition = registry.MetricDefinition(
            name,
            name,
            statistics,
            formula,
            per_class=True,
            bounds=registry.UNBOUNDED,
            undefined_reason="its function gives no finite number",
            **properties,
        )
        return cls(definition)

    def __repr__(self) -> str:
        return f"<Metric {self.name!r}>"


def get_metric_definition(metric: Metric) -> registry.MetricDefinition:
    return metric._definition


def _compute_row_mean(sums: HostArray, confusion_counts: ConfusionCounts) -> Ratio:
    return Ratio(sums, confusion_counts.weighted_count)


def _apply_count_function(function: CustomFunction, confusion_counts: ConfusionCounts) -> Any:
    """Return `function` of the counts. If they are traced, attach its numerical gradient."""

    def call_function(*counts: HostArray) -> HostArray:
        values = function(np, *counts)
        return np.asarray(np.where(np.isfinite(values), values, np.nan))

    arguments: list[Any] = [
        confusion_counts.tp,
        confusion_counts.fp,
        confusion_counts.fn,
        confusion_counts.tn,
    ]
    if not isinstance(confusion_counts.tp, TracedArray):
        return call_function(*(array.astype(np.float64) for array in arguments))
    counts = np.array([array.value for array in arguments])
    # The function is arbitrary Python, so its gradient is taken by central differences.
    steps = _RELATIVE_STEP * np.maximum(
        counts, np.where(counts > 0, counts, np.inf).min(axis=0).clip(max=1e300)
    )
    gradients = np.empty(counts.shape)
    for index, step in enumerate(steps):
        above, below = counts.copy(), counts.copy()
        above[index], below[index] = counts[index] + step, np.maximum(counts[index] - step, 0)
        gradients[index] = (call_function(*above) - call_function(*below)) / (
            above[index] - below[index]
        )
    # Remove the component that scales all counts, since another sample would have as many rows.
    gradients = np.nan_to_num(gradients - (gradients * counts).sum(axis=0) / counts.sum(axis=0))
    pullbacks = (functools.partial(np.multiply, array) for array in gradients)
    return TracedArray(call_function(*counts), *zip(arguments, pullbacks, strict=True))
