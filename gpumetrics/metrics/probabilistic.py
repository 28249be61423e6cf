"""Metrics of predicted probabilities."""

import functools

import numpy as np

from gpumetrics.backends.protocol import HostArray, LossTotals
from gpumetrics.inputs.task_inference import Task
from gpumetrics.metrics.classification import NO_POSITIVES_REASON
from gpumetrics.metrics.registry import (
    NO_WEIGHT_REASON,
    NON_NEGATIVE_BOUNDS,
    ONE_CLASS_REASON,
    UNBOUNDED,
    Ratio,
    adjust_ece_interval,
    register_metric,
    register_per_class_metric,
)
from gpumetrics.statistics.calibration_line import CalibrationFit, CalibrationLineStatistic
from gpumetrics.statistics.confusion_counts import ConfusionCounts, ConfusionCountsStatistic
from gpumetrics.statistics.influence_passes import EPSILON
from gpumetrics.statistics.loss_sums import LossSumsStatistic
from gpumetrics.utils.formatting import format_count

_register_loss = functools.partial(
    register_metric,
    lower_is_better=True,
    bounds=NON_NEGATIVE_BOUNDS,
    undefined_reason=NO_WEIGHT_REASON,
)


def _build_clipping_note(task: Task, losses: LossTotals, counts: ConfusionCounts) -> str | None:
    if not (clipped_count := int(losses.clipped_row_count.sum())):
        return None
    rows_text = format_count(clipped_count, "row")
    return f"Log loss clipped the true class's probability to {EPSILON:.1e} in {rows_text}."


@_register_loss(
    "log_loss",
    "log loss",
    LossSumsStatistic(with_log_loss=True),
    ConfusionCountsStatistic(),
    build_note=_build_clipping_note,
    is_row_mean=True,
)
def compute_log_loss(losses: LossTotals, counts: ConfusionCounts) -> Ratio:
    return Ratio(losses.log_loss, counts.weighted_count)


@_register_loss(
    "normalized_entropy",
    "NE",
    LossSumsStatistic(with_log_loss=True),
    ConfusionCountsStatistic(),
    build_note=_build_clipping_note,
    undefined_reason=ONE_CLASS_REASON,
)
def compute_normalized_entropy(losses: LossTotals, counts: ConfusionCounts) -> Ratio:
    """Return the log loss divided by that of a model that always predicts the class frequencies."""
    support = counts.support
    frequencies = Ratio(support, counts.weighted_count[..., None]).compute_quotient()
    return Ratio(
        losses.log_loss, -(support * np.log(np.where(support > 0, frequencies, 1))).sum(axis=-1)
    )


@_register_loss(
    "brier",
    "Brier",
    LossSumsStatistic(with_squared_error=True),
    ConfusionCountsStatistic(),
    is_row_mean=True,
    range_by_task={"binary": (0, 1), "multiclass": (0, 2), "multilabel": (0, 1)},
)
def compute_brier_score(losses: LossTotals, counts: ConfusionCounts) -> Ratio:
    return Ratio(losses.squared_error, counts.weighted_count)


@_register_loss(
    "calibration_error",
    "ECE",
    LossSumsStatistic(with_bins=True),
    bounds=(0, 1),
    adjust_interval=adjust_ece_interval,
    is_biased_upward=True,
    untestable_reason="noise inflates it, and by more for some models than for others",
)
def compute_calibration_error(losses: LossTotals) -> Ratio:
    bin_errors = np.abs(losses.bin_positives - losses.bin_probability)
    return Ratio(
        bin_errors.sum(axis=-1), (losses.bin_positives + losses.bin_negatives).sum(axis=-1)
    )


@register_per_class_metric(
    "calibration_ratio",
    "cal. ratio",
    LossSumsStatistic(with_bins=True, one_vs_rest=True),
    target=1,
    bounds=NON_NEGATIVE_BOUNDS,
    undefined_reason=NO_POSITIVES_REASON,
)
def compute_calibration_ratio(losses: LossTotals) -> Ratio:
    """Return the sum of the predicted probabilities divided by the observed positives."""
    return Ratio(losses.bin_probability.sum(axis=-1), losses.bin_positives.sum(axis=-1))


_NO_FIT_REASON = "only one class occurs, the scores are all equal, or they separate the classes"


def _build_clipped_logit_note(task: Task, fit: CalibrationFit) -> str | None:
    return (
        f"Some rows give their true class a probability of 0. The calibration line clips it to "
        f"{EPSILON:.1e}, so these rows have a large influence on the fit."
        if fit.clipped_count.any()
        else None
    )


_register_fit_metric = functools.partial(
    register_per_class_metric, bounds=UNBOUNDED, build_note=_build_clipped_logit_note
)


@_register_fit_metric(
    "calibration_slope",
    "cal. slope",
    CalibrationLineStatistic(fits_slope=True),
    target=1,
    undefined_reason=_NO_FIT_REASON,
)
def get_calibration_slope(fit: CalibrationFit) -> HostArray:
    return fit.slope


@_register_fit_metric(
    "calibration_intercept",
    "cal. intercept",
    CalibrationLineStatistic(fits_slope=False),
    target=0,
    undefined_reason=ONE_CLASS_REASON,
)
def get_calibration_intercept(fit: CalibrationFit) -> HostArray:
    return fit.intercept
