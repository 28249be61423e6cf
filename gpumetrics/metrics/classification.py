"""Metrics of the confusion counts, including misclassification cost and net benefit."""

import functools
from dataclasses import replace

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.registry import (
    METRIC_REGISTRY,
    NO_WEIGHT_REASON,
    NON_NEGATIVE_BOUNDS,
    ONE_CLASS_REASON,
    SIGNED_BOUNDS,
    TASK_NAMES,
    UNBOUNDED,
    InferenceMethod,
    MetricDefinition,
    Ratio,
    register_metric,
    register_options,
    register_per_class_metric,
    validate_option,
)
from gpumetrics.statistics.confusion_counts import (
    ConfusionCounts,
    ConfusionCountsStatistic,
    TopKHitsStatistic,
)

NO_POSITIVES_REASON = "no row is positive"
_NO_NEGATIVES_REASON = "no row is negative"
_EMPTY_UNION_REASON = "no row is positive or predicted positive"


@register_per_class_metric(
    "precision",
    "precision",
    ConfusionCountsStatistic(),
    undefined_reason="no row is predicted positive",
    undefined_is_zero=True,
    method=InferenceMethod.WILSON,
)
def compute_precision(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tp, counts.tp + counts.fp)


@register_per_class_metric(
    "recall",
    "recall",
    ConfusionCountsStatistic(),
    undefined_reason=NO_POSITIVES_REASON,
    method=InferenceMethod.WILSON,
)
def compute_recall(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tp, counts.tp + counts.fn)


@register_per_class_metric(
    "specificity",
    "specificity",
    ConfusionCountsStatistic(),
    undefined_reason=_NO_NEGATIVES_REASON,
    method=InferenceMethod.WILSON,
)
def compute_specificity(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tn, counts.tn + counts.fp)


@register_per_class_metric(
    "fpr",
    "FPR",
    ConfusionCountsStatistic(),
    undefined_reason=_NO_NEGATIVES_REASON,
    lower_is_better=True,
    method=InferenceMethod.WILSON,
)
def compute_fpr(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.fp, counts.tn + counts.fp)


@register_per_class_metric(
    "npv",
    "NPV",
    ConfusionCountsStatistic(),
    undefined_reason="no row is predicted negative",
    method=InferenceMethod.WILSON,
)
def compute_npv(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tn, counts.tn + counts.fn)


@register_per_class_metric(
    "youden",
    "Youden",
    ConfusionCountsStatistic(),
    bounds=SIGNED_BOUNDS,
    undefined_reason=ONE_CLASS_REASON,
)
def compute_youden(counts: ConfusionCounts) -> Ratio:
    """Return Youden's J: recall minus the false positive rate."""
    return Ratio(
        _multiply_as_floats(counts.tp, counts.tn) - _multiply_as_floats(counts.fp, counts.fn),
        _multiply_as_floats(counts.tp + counts.fn, counts.fp + counts.tn),
    )


@register_per_class_metric(
    "lift",
    "lift",
    ConfusionCountsStatistic(),
    bounds=NON_NEGATIVE_BOUNDS,
    undefined_reason="no row is positive, or none is predicted so",
)
def compute_lift(counts: ConfusionCounts) -> Ratio:
    """Return the precision divided by the fraction of positives among all rows."""
    return Ratio(
        _multiply_as_floats(counts.tp, counts.tp + counts.fn + counts.fp + counts.tn),
        _multiply_as_floats(counts.tp + counts.fp, counts.tp + counts.fn),
    )


@register_per_class_metric(
    "jaccard",
    "Jaccard",
    ConfusionCountsStatistic(),
    undefined_reason=_EMPTY_UNION_REASON,
    undefined_is_zero=True,
)
def compute_jaccard(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tp, counts.tp + counts.fn + counts.fp)


@register_per_class_metric(
    "f1",
    "F1",
    ConfusionCountsStatistic(),
    undefined_reason=_EMPTY_UNION_REASON,
    undefined_is_zero=True,
)
def compute_f_score(counts: ConfusionCounts, beta: float = 1) -> Ratio:
    if beta > 1e100:  # beta**2 would overflow, and the F-score has converged to the recall.
        return compute_recall(counts)
    return Ratio(
        (1 + beta**2) * counts.tp, beta**2 * (counts.tp + counts.fn) + (counts.tp + counts.fp)
    )


def build_f_beta_metric(beta: float) -> MetricDefinition:
    """Return the F-score in which recall has `beta` times the weight of precision."""
    formula = functools.partial(compute_f_score, beta=beta)
    return replace(METRIC_REGISTRY["f1"], name=f"f{beta:g}", title=f"F{beta:g}", formula=formula)


# The following metrics have one value for all classes.
_register_row_mean = functools.partial(
    register_metric, undefined_reason=NO_WEIGHT_REASON, is_row_mean=True
)


@_register_row_mean(
    "accuracy",
    "accuracy",
    ConfusionCountsStatistic(exact_match=True),
    method=InferenceMethod.MCNEMAR,
)
def compute_accuracy(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.tp.sum(axis=-1), counts.tp.sum(axis=-1) + counts.fn.sum(axis=-1))


@_register_row_mean(
    "error_rate",
    "error",
    ConfusionCountsStatistic(exact_match=True),
    lower_is_better=True,
    method=InferenceMethod.MCNEMAR,
)
def compute_error_rate(counts: ConfusionCounts) -> Ratio:
    return Ratio(counts.fn.sum(axis=-1), counts.tp.sum(axis=-1) + counts.fn.sum(axis=-1))


def build_top_k_accuracy_metric(k: int) -> MetricDefinition:
    """Return the metric of how often the true class is among the `k` highest scores.

    Ties are broken as they are for the predicted class.
    """
    if k == 1:
        return METRIC_REGISTRY["accuracy"]
    statistics = TopKHitsStatistic(k), ConfusionCountsStatistic()
    return MetricDefinition(
        f"top_{k}_accuracy",
        f"top-{k} accuracy",
        statistics,
        _compute_hit_fraction,
        undefined_reason=NO_WEIGHT_REASON,
        is_row_mean=True,
        min_class_count=k + 1,
        method=InferenceMethod.MCNEMAR,
    )


def _compute_hit_fraction(hits: HostArray, counts: ConfusionCounts) -> Ratio:
    return Ratio(hits, counts.weighted_count)


def _build_one_class_note(task: Task, counts: ConfusionCounts) -> str | None:
    if task.kind == "binary" and not counts.support.all():
        return "balanced_accuracy is the recall of the one class that occurs."
    return None


@register_metric(
    "balanced_accuracy",
    "bal. acc.",
    ConfusionCountsStatistic(),
    undefined_reason=NO_WEIGHT_REASON,
    average="macro",
    build_note=_build_one_class_note,
)
def compute_balanced_accuracy(counts: ConfusionCounts) -> Ratio:
    recalls = compute_recall(counts)
    return Ratio(recalls.compute_quotient(0).sum(axis=-1), (~recalls.is_undefined).sum(axis=-1))


@register_metric(
    "mcc",
    "MCC",
    ConfusionCountsStatistic(),
    bounds=SIGNED_BOUNDS,
    undefined_reason="only one class occurs, or only one is predicted",
    undefined_is_zero=True,
)
def compute_mcc(counts: ConfusionCounts) -> Ratio:
    """Return the multiclass Matthews correlation, which for two classes is the binary one."""
    true_variance = _multiply_as_floats(counts.tp + counts.fn, counts.fp + counts.tn).sum(axis=-1)
    predicted_variance = _multiply_as_floats(counts.tp + counts.fp, counts.fn + counts.tn).sum(
        axis=-1
    )
    return Ratio(_compute_covariance(counts), (true_variance * predicted_variance) ** 0.5)


@register_metric(
    "kappa",
    "kappa",
    ConfusionCountsStatistic(),
    bounds=SIGNED_BOUNDS,
    undefined_reason="only one class occurs and is predicted",
)
def compute_kappa(counts: ConfusionCounts) -> Ratio:
    return Ratio(
        _compute_covariance(counts),
        _multiply_as_floats(counts.tp + counts.fn, counts.fn + counts.tn).sum(axis=-1),
    )


def _accepts_threshold(metric: MetricDefinition) -> bool:
    return not metric.needs_options and all(
        isinstance(s, ConfusionCountsStatistic) for s in metric.statistics
    )


@register_options(_accepts_threshold, example="threshold=0.3")
def apply_threshold(metric: MetricDefinition, threshold: float) -> MetricDefinition:
    statistics = [
        replace(s, threshold=threshold)
        for s in metric.statistics
        if isinstance(s, ConfusionCountsStatistic)
    ]
    return replace(metric, title=f"{metric.title} at {threshold:g}", statistics=tuple(statistics))


def _compute_covariance(counts: ConfusionCounts) -> HostArray:
    """Return the unnormalized covariance of the one-hot labels and predictions."""
    difference: HostArray = _multiply_as_floats(counts.tp, counts.tn).sum(
        axis=-1
    ) - _multiply_as_floats(counts.fp, counts.fn).sum(axis=-1)
    return difference


def _multiply_as_floats(a: HostArray, b: HostArray) -> HostArray:
    """Multiply as float64, since products of integer counts can overflow."""
    product: HostArray = a.astype(np.float64) * b
    return product


_register_utility_metric = functools.partial(
    register_metric, undefined_reason=NO_WEIGHT_REASON, needs_options=True, is_row_mean=True
)


@_register_utility_metric(
    "cost", "cost", ConfusionCountsStatistic(), lower_is_better=True, bounds=NON_NEGATIVE_BOUNDS
)
def compute_cost(counts: ConfusionCounts, fp: float, fn: float) -> Ratio:
    return Ratio(fp * counts.fp + fn * counts.fn, counts.tp + counts.fn + counts.fp + counts.tn)


@register_options("cost", example="fp=1,fn=20")
def apply_costs(
    metric: MetricDefinition, fp: float, fn: float, threshold: float | None = None
) -> MetricDefinition:
    validate_option(min(fp, fn) >= 0 and fp + fn > 0, "the costs must be 0 or more, and not both 0")
    formula = functools.partial(compute_cost, fp=fp, fn=fn)
    cost_metric = replace(metric, title=f"cost {fp:g}:{fn:g}", formula=formula)
    cost_metric = _replace_range(cost_metric, 0, max(fp, fn))
    return cost_metric if threshold is None else apply_threshold(cost_metric, threshold)


@_register_utility_metric(
    "net_benefit", "net benefit", ConfusionCountsStatistic(threshold_is_risk=True), bounds=UNBOUNDED
)
def compute_net_benefit(counts: ConfusionCounts, threshold: float) -> Ratio:
    """Return the net benefit, in which a false positive costs the odds of `threshold`."""
    return Ratio(
        counts.tp - counts.fp * (threshold / (1 - threshold)),
        counts.tp + counts.fn + counts.fp + counts.tn,
    )


@register_options("net_benefit", example="threshold=0.1")
def apply_risk_threshold(metric: MetricDefinition, threshold: float) -> MetricDefinition:
    validate_option(0 < threshold < 1, "the threshold is a risk, so it must lie between 0 and 1")
    formula = functools.partial(compute_net_benefit, threshold=threshold)
    metric = replace(apply_threshold(metric, threshold), formula=formula)
    return _replace_range(metric, -threshold / (1 - threshold), 1)


def _replace_range(metric: MetricDefinition, lowest: float, highest: float) -> MetricDefinition:
    return replace(metric, range_by_task=dict.fromkeys(TASK_NAMES, (lowest, highest)))
