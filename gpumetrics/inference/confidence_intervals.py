"""Confidence intervals on the linear, log or logit scale, as a metric's bounds require."""

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inference.distributions import compute_critical_t, compute_critical_z
from gpumetrics.inference.estimates import Estimate, InferenceMetadata, add_run_variance
from gpumetrics.metrics.registry import BaseInterval, MetricDefinition, compute_wilson_interval
from gpumetrics.utils.tables import Columns

# Sums of the same numbers in another order can differ by this much, which is no difference.
ROUNDING_TOLERANCE = 1e-12


@np.errstate(all="ignore")
def compute_intervals(
    metric: MetricDefinition,
    models: Estimate,
    metadata: InferenceMetadata,
    confidence: float,
    value_range: tuple[float, float],
) -> Columns:
    """Return the columns `low`, `high` and `standard_error`, by (model, subset)."""
    error, degrees = add_run_variance(
        models.variance + models.rare_event_variance, models.degrees_of_freedom, models
    )
    critical, z = compute_critical_t(confidence, degrees), compute_critical_z(confidence)
    lower_bound, upper_bound = metric.bounds
    if lower_bound == -np.inf:
        low, high = models.value - critical * error, models.value + critical * error
    elif upper_bound == np.inf:
        excess = models.value - lower_bound
        ratio = np.exp(critical * error / excess)
        low, high = (
            np.where(excess > 0, excess / ratio, 0),
            np.where(excess > 0, excess * ratio, np.inf),
        )
        low, high = _limit_half_width(excess, low, high, critical, error)
        low, high = lower_bound + low, lower_bound + high
    else:
        width = upper_bound - lower_bound
        fraction, scaled_error = ((models.value - lower_bound) / width).clip(0, 1), error / width
        low, high = _compute_logit_interval(
            fraction, scaled_error, critical, z, models.trials_at_bound
        )
        if metric.adjust_interval is not None and metadata.positives.size:
            default_interval = BaseInterval(
                fraction, low, high, scaled_error, critical, z, confidence, *metadata[2:]
            )
            low, high = metric.adjust_interval(default_interval)
        elif metric.is_biased_upward:
            low = 0 * low
        low, high = lower_bound + width * low.clip(0, 1), lower_bound + width * high.clip(0, 1)
    if (is_binomial := models.trials > 0).any():
        binomial = compute_wilson_interval(models.value, models.trials, z)
        low, high = np.where(is_binomial, binomial, (low, high))
    low, high = np.clip([low, high], *value_range)
    return {"low": low, "high": high, "standard_error": np.where(np.isnan(low), np.nan, error)}


def _compute_logit_interval(
    fraction: HostArray, error: HostArray, critical: HostArray, z: float, trials_at_bound: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the Wald interval on the logit scale, or Wilson's where `fraction` is 0 or 1."""
    odds, ratio = fraction / (1 - fraction), np.exp(critical * error / (fraction * (1 - fraction)))
    low, high = odds / (odds + ratio), 1 - 1 / (1 + odds * ratio)
    logit_interval = _limit_half_width(fraction, low, high, critical, error)
    is_at_bound = (np.minimum(fraction, 1 - fraction) <= ROUNDING_TOLERANCE) & ~np.isnan(critical)
    low, high = np.where(
        is_at_bound, compute_wilson_interval(fraction, trials_at_bound, z), logit_interval
    )
    return low, high


def _limit_half_width(
    value: HostArray, low: HostArray, high: HostArray, critical: HostArray, error: HostArray
) -> tuple[HostArray, HostArray]:
    """Limit the half-width to Wilson's largest, since a log scale diverges at a bound."""
    half_width = critical * (1 + critical) * error
    return np.maximum(low, value - half_width), np.minimum(high, value + half_width)
