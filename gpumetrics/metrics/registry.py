"""Metric definitions and their registry, with the ratios, averages and interval rules they use."""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.summary import TaskName
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.autodiff import compute_gradients
from gpumetrics.statistics.base import Statistic, StatisticValues
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic
from gpumetrics.statistics.influence_passes import InfluenceContext, InfluenceTerm
from gpumetrics.statistics.loss_sums import CALIBRATION_BIN_COUNT
from gpumetrics.statistics.rank_sums import RankStatistic

# With fewer misranked rows of the minority class, the standard error of an AUC is too low.
_MIN_MISRANKED_COUNT = 10
_NEWCOMBE_ITERATIONS = 8  # Each iteration gains more than one digit.


class BaseInterval(NamedTuple):
    """The unadjusted interval, of shape (models, subsets), with the metric scaled to [0, 1]."""

    value: HostArray
    low: HostArray
    high: HostArray
    standard_error: HostArray
    t_quantile: HostArray
    normal_quantile: float
    confidence: float
    # The effective unit counts, of shape (averaged classes, subsets). An absent class has 0.
    positives: HostArray
    negatives: HostArray


def compute_wilson_interval(
    proportion: HostArray, trials: HostArray, z: float
) -> tuple[HostArray, HostArray]:
    """Return the Wilson score interval of `proportion`, for the normal quantile `z`."""
    center = proportion * trials + z * z / 2
    half_width = z * np.sqrt(trials * proportion * (1 - proportion) + z * z / 4)
    low, high = ((center + sign * half_width) / (trials + z * z) for sign in (-1, 1))
    return np.where(proportion > 0, low, 0 * low), np.where(proportion < 1, high, 1 + 0 * high)


def adjust_auc_interval(interval: BaseInterval) -> tuple[HostArray, HostArray]:
    """Widen to Newcombe's interval if few rows are misranked, and use only that if none is."""
    auc, low, high = interval.value, interval.low.copy(), interval.high.copy()
    class_counts = interval.positives.sum(axis=0), interval.negatives.max(axis=0)
    positives, negatives = (np.broadcast_to(counts, auc.shape) for counts in class_counts)
    misranked_count = np.minimum(positives, negatives) * np.minimum(auc, 1 - auc)
    if (is_near_perfect := (misranked_count < _MIN_MISRANKED_COUNT) & ~np.isnan(low)).any():
        newcombe_low, newcombe_high = _compute_newcombe_interval(
            auc[is_near_perfect],
            positives[is_near_perfect],
            negatives[is_near_perfect],
            interval.normal_quantile,
        )
        is_perfect = misranked_count[is_near_perfect] == 0
        wider_low = np.minimum(newcombe_low, low[is_near_perfect])
        wider_high = np.maximum(newcombe_high, high[is_near_perfect])
        low[is_near_perfect] = np.where(is_perfect, newcombe_low, wider_low)
        high[is_near_perfect] = np.where(is_perfect, newcombe_high, wider_high)
    return low, high


def _compute_newcombe_interval(
    auc: HostArray, positives: HostArray, negatives: HostArray, z: float
) -> HostArray:
    """Return Newcombe's AUC interval, by fixed-point iteration.

    Each bound is Wilson's, with an effective number of trials that depends weakly on that bound.
    """
    bounds = np.array([auc, auc])
    for _ in range(_NEWCOMBE_ITERATIONS):
        variance_factor = 1 + ((positives + negatives) / 2 - 1) * (
            (1 - bounds) / (2 - bounds) + bounds / (1 + bounds)
        )
        trials = positives * negatives / variance_factor
        bounds = np.array(
            [
                compute_wilson_interval(auc, trials[bound_index], z)[bound_index]
                for bound_index in (0, 1)
            ]
        )
    return bounds


def adjust_ks_interval(interval: BaseInterval) -> tuple[HostArray, HostArray]:
    """Extend the lower bound by the Kolmogorov-Smirnov critical value, which bounds the bias."""
    has_both = (interval.positives > 0) & (interval.negatives > 0)
    class_scales = np.sqrt(1 / interval.positives.clip(min=1) + 1 / interval.negatives.clip(min=1))
    mean_scale = (class_scales * has_both).sum(axis=0) / has_both.sum(axis=0).clip(min=1)
    critical_value = math.sqrt(-math.log((1 - interval.confidence) / 2) / 2) * mean_scale
    return np.minimum(interval.low, interval.value - critical_value), interval.high


def adjust_ece_interval(interval: BaseInterval) -> tuple[HostArray, HostArray]:
    """Extend the lower bound by ECE's bias, which is largest if all bins have equal variance."""
    relative_bias = math.sqrt(2 / math.pi * CALIBRATION_BIN_COUNT * len(interval.positives))
    lower_multiplier = relative_bias + interval.t_quantile * math.sqrt(1 - 2 / math.pi)
    return (
        interval.value - lower_multiplier * interval.standard_error,
        interval.value + interval.t_quantile * interval.standard_error,
    )


class Ratio(NamedTuple):
    """An unevaluated quotient, so that each caller can choose the value of 0/0."""

    numerator: HostArray
    denominator: HostArray

    @property
    def is_undefined(self) -> HostArray:
        return np.asarray(self.denominator == 0)

    def compute_quotient(self, fill_value: float = np.nan, xp: Any = np) -> HostArray:
        """Return the quotient, with `fill_value` where the denominator is 0."""
        is_zero = self.denominator == 0
        quotient: HostArray = xp.where(
            is_zero, fill_value, self.numerator / (self.denominator + is_zero)
        )
        return quotient


def compute_weighted_mean(values: HostArray, weights: HostArray, axis: int = 0) -> Ratio:
    """Return the weighted mean along `axis`. Values with weight 0 are excluded, even NaN."""
    return Ratio((np.where(weights > 0, values, 0) * weights).sum(axis), weights.sum(axis))


type MetricAverage = Literal["micro", "macro", "weighted"]


class InferenceMethod(enum.Enum):
    """The method of a metric's interval and tests, for independent and unweighted rows."""

    INFLUENCE = enum.auto()
    DELONG = enum.auto()  # in a binary task
    WILSON = enum.auto()  # for proportions in a binary task; tests use influence values
    MCNEMAR = enum.auto()  # for the proportion of correct rows, with Wilson's interval


class MetricValues(NamedTuple):
    """The values of one metric on each subset of the rows."""

    class_values: HostArray  # (classes, subsets), or (1, subsets) if the metric is no average
    undefined_mask: HostArray  # same shape: where an included value is NaN, or 0 by convention
    mean: HostArray  # (subsets,)
    support: HostArray | None  # of an average: the weighted count of each class's true rows
    is_included: HostArray | None = None  # whether each class is included in the average
    # The false positives of the classes that are in the average only because they are predicted.
    predicted_only_counts: HostArray | None = None

    @property
    def is_average(self) -> bool:
        return self.support is not None

    @property
    def is_missing(self) -> HostArray:
        """For each subset, whether the mean is undefined or is 0 only by convention."""
        return np.isnan(self.mean) if self.is_average else self.undefined_mask[0]


@dataclass(frozen=True, eq=False)
class MetricDefinition:
    """A formula, the statistics that it takes, and the metric's properties."""

    name: str
    title: str  # a short column header
    statistics: tuple[Statistic[Any], ...]
    formula: Callable[..., HostArray | Ratio]
    """Takes the values of `statistics`, and returns NaN or 0/0 where the metric is undefined."""
    per_class: bool = False  # whether each class has a value, so that `average` can be chosen
    average: MetricAverage | None = None
    lower_is_better: bool = False
    target: float | None = None  # the best value, if it is neither the highest nor the lowest
    bounds: tuple[float, float] = (0, 1)
    # The range by task, where it is narrower than `bounds`, which set the scale of the interval.
    range_by_task: dict[TaskName, tuple[float, float]] = field(default_factory=dict)
    undefined_reason: str = "its formula gives 0/0"
    undefined_is_zero: bool = False  # so that never predicting a class is not rewarded
    ignored_class: Any = None  # the ignored label, which a model may predict but is not a class
    is_row_mean: bool = False  # whether the metric is the mean of independent per-row values
    min_class_count: int = 0  # with fewer classes, the metric is omitted without a note
    build_note: Callable[..., str | None] | None = (
        None  # takes the task and the formula's arguments
    )
    method: InferenceMethod = InferenceMethod.INFLUENCE
    adjust_interval: Callable[[BaseInterval], tuple[HostArray, HostArray]] | None = None
    is_biased_upward: bool = False  # by noise, so that a mean over folds is biased as well
    untestable_reason: str | None = None
    needs_options: bool = False  # whether the name requires options after an @
    needs_weight_scale: bool = False  # whether scaling all weights changes the value
    per_query_metric: "MetricDefinition | None" = (
        None  # the metric that this name denotes if the rows have queries
    )

    def to_cost(self, values: Any) -> Any:
        """Return `values` transformed so that lower is better."""
        if self.target is not None:
            return abs(values - self.target)
        return values if self.lower_is_better else -values

    def get_range(self, task_name: TaskName) -> tuple[float, float]:
        """Return the lowest and the highest value that the metric can have in this task."""
        return self.range_by_task.get(task_name, self.bounds)

    def get_unsupported_reason(self, task: Task) -> str | None:
        """Return why the metric does not apply to the predictions of `task`, or None if it does."""
        return next(
            filter(None, (statistic.get_unsupported_reason(task) for statistic in self.statistics)),
            None,
        )

    def get_formula_arguments(self, task: Task, statistics: StatisticValues) -> list[Any]:
        return [statistics[statistic.specialize_for_task(task)] for statistic in self.statistics]

    def compute_values(self, task: Task, statistics: StatisticValues) -> MetricValues:
        return self.apply_formula(task, *self.get_formula_arguments(task, statistics))

    def build_influence_terms(
        self, statistics: StatisticValues, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        """Return the terms whose sum is each row's influence on the metric in its subset."""
        task = context.task
        arguments = self.get_formula_arguments(task, statistics)
        gradients = compute_gradients(
            lambda *traced: self.apply_formula(task, *traced).mean, arguments
        )
        return [
            term
            for statistic, value, gradient in zip(
                self.statistics, arguments, gradients, strict=True
            )
            for term in statistic.specialize_for_task(task).build_influence_terms(
                value, gradient, context
            )
        ]

    def apply_formula(self, task: Task, *arguments: Any) -> MetricValues:
        """Apply the formula to `arguments`, and average over the classes if there are several."""
        # A binary task reports only the positive class, unless the average includes both classes.
        both_classes = self.average in ("macro", "weighted")
        result = self.formula(*arguments)
        values = arrange_by_class(
            result.compute_quotient() if isinstance(result, Ratio) else result, task, both_classes
        )
        undefined = np.isnan(values)
        if self.undefined_is_zero:
            values = np.where(undefined, 0.0, values)
        has_single_class = self.per_class and len(task.classes) == 1
        if len(values) == 1 and not has_single_class:
            return MetricValues(values, undefined, values[0], support=None)

        supports = (
            statistic.get_support(value)
            for statistic, value in zip(self.statistics, arguments, strict=True)
        )
        support = arrange_by_class(
            next(counts for counts in supports if counts is not None), task, both_classes
        )
        if self.average == "weighted":
            mean, is_included = (
                compute_weighted_mean(values, support.astype(np.float64)),
                support > 0,
            )
            return MetricValues(
                values, undefined & is_included, mean.compute_quotient(), support, is_included
            )
        is_included, counts = self._select_classes(task, arguments[0], support > 0, undefined)
        mean = compute_weighted_mean(values, is_included)
        return MetricValues(
            values, undefined & is_included, mean.compute_quotient(), support, is_included, counts
        )

    def _select_classes(
        self, task: Task, statistic_value: Any, has_true_rows: HostArray, undefined: HostArray
    ) -> tuple[HostArray, HostArray | None]:
        """Return `is_included` and `predicted_only_counts` of a macro average's `MetricValues`.

        A class with no true rows is included wherever a model can err on it.
        """
        statistic, false_positives = self.statistics[0], None
        if isinstance(statistic, RankStatistic) or has_true_rows.all():
            return has_true_rows, None
        is_measurable = ~undefined
        has_fixed_classes = task.kind == "multilabel" and not self.undefined_is_zero
        if isinstance(statistic, ConfusionCountsStatistic) and not has_fixed_classes:
            false_positives = arrange_by_class(statistic_value.fp, task, both_classes=True)
            is_measurable = (false_positives > 0) & (is_measurable | self.undefined_is_zero)
        is_class = task.kind != "multilabel" and self.ignored_class is not None
        if is_class and self.ignored_class in task.classes:
            is_measurable[task.classes.index(self.ignored_class)] = False
        if false_positives is not None:
            false_positives = np.where(is_measurable & ~has_true_rows, false_positives, 0)
        return has_true_rows | is_measurable, false_positives


def arrange_by_class(values: HostArray, task: Task, both_classes: bool = False) -> HostArray:
    """Rearrange (columns, subsets) or (columns, subsets, classes) as (classes, subsets)."""
    if values.ndim == 2:  # Each column is a class, or there is one value for all of them.
        return values
    if task.kind == "multiclass" or (task.kind == "binary" and both_classes):
        column_values: HostArray = values[0]
        return column_values.transpose()
    return values[..., -1]  # Each column has its negative class, then its positive class.


NO_WEIGHT_REASON = "the rows have no weight"
ONE_CLASS_REASON = "only one class occurs"
SIGNED_BOUNDS, NON_NEGATIVE_BOUNDS, UNBOUNDED = (-1, 1), (0, math.inf), (-math.inf, math.inf)
TASK_NAMES: tuple[TaskName, ...] = get_args(TaskName.__value__)
METRIC_REGISTRY: dict[str, MetricDefinition] = {}


def register_metric[Formula: Callable[..., HostArray | Ratio]](
    name: str, title: str, *statistics: Statistic[Any], **properties: Any
) -> Callable[[Formula], Formula]:
    """Register the decorated formula as the metric `name`, with other fields from `properties`."""

    def register(formula: Formula) -> Formula:
        METRIC_REGISTRY[name] = MetricDefinition(name, title, statistics, formula, **properties)
        return formula

    return register


register_per_class_metric = functools.partial(register_metric, per_class=True)


class MetricOptionSpec(NamedTuple):
    """One set of options that may follow the @ in a metric's name."""

    selector: (
        tuple[str, ...] | Callable[[MetricDefinition], bool]
    )  # the metric names, or a predicate
    example: str
    build_metric: Callable[..., MetricDefinition]
    """Takes the metric, and the options as keywords. An unnamed number is `count` or `percent`."""

    def applies_to(self, metric: MetricDefinition) -> bool:
        return self.selector(metric) if callable(self.selector) else metric.name in self.selector


OPTION_SPECS: list[MetricOptionSpec] = []


def register_options[Maker: Callable[..., MetricDefinition]](
    *selectors: Any, example: str
) -> Callable[[Maker], Maker]:
    """Register the decorated function's parameters as options of the metrics in `selectors`.

    `selectors` are metric names, or one predicate of a metric.
    """

    def register(build_metric: Maker) -> Maker:
        OPTION_SPECS.append(
            MetricOptionSpec(
                selectors[0] if callable(selectors[0]) else selectors, example, build_metric
            )
        )
        return build_metric

    return register


class MetricOptionError(InputError):
    """An option in a metric's name is invalid. The parser adds the name to the message."""


def validate_option(is_valid: bool, template: str, **fields: Any) -> None:
    if not is_valid:
        raise MetricOptionError("metric_option_rule", template, **fields)
