"""Metrics of the ranking of the scores: areas under curves, and data-dependent thresholds."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from gpumetrics.backends.protocol import HostArray, RankingFields, RankingSums
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.classification import NO_POSITIVES_REASON
from gpumetrics.metrics.registry import (
    METRIC_REGISTRY,
    ONE_CLASS_REASON,
    SIGNED_BOUNDS,
    InferenceMethod,
    MetricDefinition,
    Ratio,
    adjust_auc_interval,
    adjust_ks_interval,
    register_options,
    register_per_class_metric,
    validate_option,
)
from gpumetrics.metrics.retrieval import build_query_metric, compute_query_mean
from gpumetrics.statistics.base import Statistic
from gpumetrics.statistics.confusion_counts import ConfusionCounts
from gpumetrics.statistics.operating_points import (
    ConstrainedRateStatistic,
    PartialAreaStatistic,
    PartialAreaSums,
    RateName,
    TopRowsByCountStatistic,
    TopRowsStatistic,
)
from gpumetrics.statistics.rank_sums import RankingSumsStatistic
from gpumetrics.statistics.retrieval import HitFractionStatistic, QueryRankingSumsStatistic

_register_auc_metric = functools.partial(
    register_per_class_metric,
    undefined_reason=ONE_CLASS_REASON,
    method=InferenceMethod.DELONG,
    adjust_interval=adjust_auc_interval,
)


@_register_auc_metric("roc_auc", "ROC AUC", RankingSumsStatistic())
def compute_roc_auc(sums: RankingSums) -> HostArray:
    pair_count = sums.positives * sums.negatives
    return _divide_exactly(sums.twice_u_statistic, pair_count + pair_count)


@_register_auc_metric("gini", "Gini", RankingSumsStatistic(), bounds=SIGNED_BOUNDS)
def compute_gini(sums: RankingSums) -> HostArray:
    coefficient: HostArray = 2 * compute_roc_auc(sums) - 1
    return coefficient


@register_per_class_metric(
    "average_precision",
    "AP",
    RankingSumsStatistic(ranking_fields=RankingFields.PRECISION),
    undefined_reason=NO_POSITIVES_REASON,
)
def compute_average_precision(sums: RankingSums) -> HostArray:
    return _divide_exactly(sums.precision_sum, sums.positives)


@register_per_class_metric(
    "ks",
    "KS",
    RankingSumsStatistic(ranking_fields=RankingFields.ALL),
    undefined_reason=ONE_CLASS_REASON,
    adjust_interval=adjust_ks_interval,
    is_biased_upward=True,
)
def compute_ks(sums: RankingSums) -> HostArray:
    return _divide_exactly(sums.ks_numerator, sums.positives * sums.negatives)


@register_per_class_metric(
    "break_even",
    "break-even",
    RankingSumsStatistic(ranking_fields=RankingFields.ALL),
    undefined_reason=NO_POSITIVES_REASON,
)
def compute_break_even(sums: RankingSums) -> HostArray:
    return _divide_exactly(sums.break_even_tp, sums.positives)


def weight_aucs_by_size(sums: RankingSums) -> Ratio:
    """Return each group's AUC times its weighted count, and that count, or 0 for one class."""
    aucs = compute_roc_auc(sums)
    is_defined = ~np.isnan(aucs)
    sizes = (sums.positives + sums.negatives).astype(np.float64) * is_defined
    return Ratio(np.where(is_defined, aucs, 0) * sizes, sizes)


METRIC_REGISTRY["group_roc_auc"] = MetricDefinition(
    "group_roc_auc",
    "group AUC",
    (QueryRankingSumsStatistic(compute_weighted_values=weight_aucs_by_size),),
    compute_query_mean,
    undefined_reason="no group has both classes",
)


def _divide_exactly(numerator: HostArray, denominator: HostArray) -> HostArray:
    """Return the correctly rounded quotient, or NaN where `denominator` is 0.

    It is clipped to 1, which rounded sums of weights can exceed.
    """
    if not isinstance(denominator, np.ndarray):  # The operands are traced for differentiation.
        return Ratio(numerator, denominator).compute_quotient()
    if denominator.size == 1:  # Python is faster than NumPy for one element.
        return np.array(
            min(numerator.item() / denominator.item(), 1.0) if denominator.item() else np.nan,
            ndmin=2,
        )
    if denominator.dtype.kind == "O" or (numerator.dtype.kind == "i" and denominator.max() > 2**53):
        # Python divides integers exactly even where a float64 cannot represent them.
        operands = zip(numerator.ravel().tolist(), denominator.ravel().tolist(), strict=True)
        return np.reshape(
            [dividend / divisor if divisor else np.nan for dividend, divisor in operands],
            denominator.shape,
        )
    quotients: HostArray = np.divide(
        numerator, denominator, out=np.full(denominator.shape, np.nan), where=denominator != 0
    )
    return quotients.clip(max=1.0)


def _replace_statistic(
    metric: MetricDefinition, statistic: Statistic[Any], title_suffix: str
) -> MetricDefinition:
    """Return `metric` with its formula applied to the confusion counts of `statistic`."""
    title = f"{metric.title} {title_suffix}"
    return replace(metric, title=title, statistics=(statistic,), method=InferenceMethod.INFLUENCE)


def _apply_rate_constraint(
    metric: MetricDefinition, constrained_rate: RateName, min_rate: float, title_suffix: str
) -> MetricDefinition:
    validate_option(0 <= min_rate <= 1, "the limit must be from 0 to 1")
    objective_rate: RateName = {"fpr": "specificity"}.get(metric.name, metric.name)  # type: ignore[assignment]
    return replace(
        _replace_statistic(
            metric,
            ConstrainedRateStatistic(
                objective_rate=objective_rate, constrained_rate=constrained_rate, min_rate=min_rate
            ),
            f"at {title_suffix}",
        ),
        formula=functools.partial(_mask_undefined_constraint, metric.formula, constrained_rate),
        undefined_reason=ONE_CLASS_REASON,
        undefined_is_zero=False,
    )


def _mask_undefined_constraint(
    formula: Any, constrained_rate: RateName, counts: ConfusionCounts
) -> Ratio:
    is_defined = (
        counts.fp + counts.tn if constrained_rate == "specificity" else counts.support
    ) > 0
    return Ratio(*(operand * is_defined for operand in formula(counts)))


@register_options("recall", example="fpr=0.001")
def apply_max_fpr(metric: MetricDefinition, fpr: float) -> MetricDefinition:
    return _apply_rate_constraint(metric, "specificity", 1 - fpr, f"FPR {fpr:g}")


@register_options("recall", example="specificity=0.95")
def apply_min_specificity(metric: MetricDefinition, specificity: float) -> MetricDefinition:
    return _apply_rate_constraint(
        metric, "specificity", specificity, f"specificity {specificity:g}"
    )


@register_options("recall", example="precision=0.9")
def apply_min_precision(metric: MetricDefinition, precision: float) -> MetricDefinition:
    return _apply_rate_constraint(metric, "precision", precision, f"precision {precision:g}")


@register_options("precision", "fpr", "specificity", example="recall=0.8")
def apply_min_recall(metric: MetricDefinition, recall: float) -> MetricDefinition:
    return _apply_rate_constraint(metric, "recall", recall, f"recall {recall:g}")


def _build_oversized_top_note(count: int, task: Task, counts: ConfusionCounts) -> str | None:
    if (total := (counts.tp + counts.fn + counts.fp + counts.tn).max()) >= count:
        return None
    return f"The top {count:,} holds all the rows, whose number or total weight is {total:g}."


@register_options("precision", "recall", "lift", example="10")
def apply_top_count(metric: MetricDefinition, count: int) -> MetricDefinition:
    statistic = TopRowsStatistic(size=count, is_padded=metric.name == "precision")
    top_metric = _replace_statistic(metric, statistic, f"in top {count:,}")
    top_metric = replace(
        top_metric,
        build_note=functools.partial(_build_oversized_top_note, count),
        needs_weight_scale=True,
    )
    if metric.name == "lift":
        return top_metric
    hits = HitFractionStatistic(count, per_relevant=metric.name == "recall")
    return replace(
        top_metric, per_query_metric=build_query_metric(metric.name, top_metric.title, hits)
    )


@register_options("precision", "recall", "lift", example="10%")
def apply_top_percent(metric: MetricDefinition, percent: float) -> MetricDefinition:
    validate_option(0 < percent <= 100, "the percentage must be above 0% and at most 100%")
    return _replace_statistic(
        metric, TopRowsStatistic(fraction=percent / 100), f"in top {percent:g}%"
    )


def select_top_by_count(metric: MetricDefinition) -> MetricDefinition:
    """Return `metric` with its top, if it has one, selected by counting rows and not weights."""
    if not isinstance(top := metric.statistics[0], TopRowsStatistic):
        return metric
    by_count = TopRowsByCountStatistic(
        top.micro, size=top.size, fraction=top.fraction, is_padded=top.is_padded
    )
    return replace(metric, statistics=(by_count,), build_note=None, needs_weight_scale=False)


def compute_partial_roc_auc(sums: PartialAreaSums, max_fpr: float) -> Ratio:
    """Return the partial AUC with McClish's standardization: 0.5 at chance, and 1 if perfect."""
    pair_count, chance_area = sums.positives * sums.negatives, max_fpr**2 / 2
    return Ratio(
        pair_count + (sums.area - chance_area * pair_count) / (max_fpr - chance_area),
        pair_count + pair_count,
    )


@register_options("roc_auc", example="fpr=0.1")
def apply_partial_auc(metric: MetricDefinition, fpr: float) -> MetricDefinition:
    validate_option(0 < fpr <= 1, "fpr must be above 0 and at most 1")
    partial_metric = _replace_statistic(
        metric, PartialAreaStatistic(max_fpr=fpr), f"to FPR {fpr:g}"
    )
    return replace(partial_metric, formula=functools.partial(compute_partial_roc_auc, max_fpr=fpr))
