"""Paired tests of the difference between two models on the same rows."""

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inference.confidence_intervals import ROUNDING_TOLERANCE
from gpumetrics.inference.distributions import (
    compute_binomial_cdf,
    compute_critical_t,
    compute_critical_z,
    compute_t_survival,
)
from gpumetrics.inference.estimates import Estimate, add_run_variance
from gpumetrics.inference.sampling_design import MIN_UNIT_COUNT
from gpumetrics.metrics.registry import MetricDefinition
from gpumetrics.utils.tables import Columns

# With fewer discordant rows than this, McNemar's test is exact.
MIN_ASYMPTOTIC_DISCORDANT = 25
# From this many rows of each class, DeLong's test takes the normal tail, as pROC does. Holm's
# adjustment for many groups goes far into the tail, where that is too thin for much longer.
MIN_NORMAL_CLASS_SIZE, MIN_NORMAL_GROUP_CLASS_SIZE = 20, 200
# A difference below this fraction of a model's own standard error counts as rounding. The error of
# a sum grows with its rows and with cancellation, so a fixed tolerance does not bound it.
_NEGLIGIBLE_FRACTION = 1e-6


@np.errstate(all="ignore")
def run_paired_tests(
    metric: MetricDefinition,
    method: str,
    pair: tuple[Estimate, Estimate],
    variance: HostArray,
    confidence: float,
    min_normal_size: int,
    range_width: float,
) -> Columns:
    """Test model minus baseline, by (pair, subset). `variance` is that from the rows."""
    model, baseline = pair
    difference = model.value - baseline.value
    loss = metric.to_cost(model.value) - metric.to_cost(baseline.value)
    if method == "mcnemar":
        columns = _run_mcnemar_test(difference, variance, model.trials, confidence)
        losses = _build_loss_columns((loss, columns["standard_error"]))
        return columns | {"difference": difference, "baseline_value": baseline.value, **losses}
    # Both the difference and its error are then rounding noise, and their quotient means nothing.
    tolerance = ROUNDING_TOLERANCE * np.maximum(abs(model.value), 1e-3)
    if method != "delong":  # Its sums are exact integers.
        tolerance = np.fmax(tolerance, _NEGLIGIBLE_FRACTION * np.sqrt(model.variance))
    is_equal = abs(difference) <= tolerance
    loss = np.where(is_equal, 0, loss)
    unshared_variance = variance + model.run_variance + baseline.run_variance
    degrees = np.minimum(model.degrees_of_freedom, baseline.degrees_of_freedom)
    error, degrees = add_run_variance(
        variance + model.rare_event_variance + baseline.rare_event_variance, degrees, *pair
    )
    if (width := metric.bounds[1] - metric.bounds[0]) < np.inf:
        # A perfect model against a constant one shows no variance, but one more row could.
        one_unit_effect = width / np.minimum(model.trials_at_bound, baseline.trials_at_bound)
        error = np.where(
            (error <= ROUNDING_TOLERANCE) & ~is_equal, np.nan_to_num(one_unit_effect), error
        )
    if metric.untestable_reason is not None:
        degrees = degrees * np.nan
    error = np.where(np.isnan(degrees), np.nan, error)
    degrees = np.where((error == 0) & ~is_equal, np.nan, degrees)
    statistic = np.where(is_equal, 0, difference / error) + 0 * degrees

    is_normal = method == "delong" and degrees > min_normal_size - 1 - 1e-6
    tail_degrees = np.where(is_normal, np.inf, degrees)
    half_width = np.maximum(
        compute_critical_t(confidence, tail_degrees) * error, abs(difference) * is_equal
    )
    losses = _build_loss_columns((loss, error))
    if metric.target is not None:
        # One is nearer to the target only if the two differ and their mean is off it too.
        offset = model.value + baseline.value - 2 * metric.target
        sum_variance = np.maximum(2 * (model.variance + baseline.variance) - variance, 0)
        sum_error, _ = add_run_variance(
            sum_variance + model.rare_event_variance + baseline.rare_event_variance, degrees, *pair
        )
        sign = np.where(model.value < metric.target, -1, 1)
        losses = _build_loss_columns(
            (sign * difference * ~is_equal, error), (sign * offset, sum_error)
        )
        weaker = np.minimum(abs(statistic), np.nan_to_num(abs(offset) / sum_error, posinf=np.inf))
        statistic = np.sign(statistic) * weaker
    return {
        "difference": difference,
        "low": np.maximum(difference - half_width, -range_width),
        "high": np.minimum(difference + half_width, range_width),
        "statistic": statistic,
        "p_value": 2 * compute_t_survival(abs(statistic), tail_degrees),
        "standard_error": error,
        "degrees_of_freedom": degrees,
        "baseline_value": baseline.value,
        "is_identical": is_equal & (unshared_variance <= _NEGLIGIBLE_FRACTION**2 * model.variance),
        **losses,
    }


def _build_loss_columns(*losses_and_errors: tuple[HostArray, HostArray]) -> Columns:
    """Return the loss columns. The model is worse by the lesser of the first and the last loss."""
    names = "loss", "loss_error", "other_loss", "other_loss_error"
    return dict(zip(names, (*losses_and_errors[0], *losses_and_errors[-1]), strict=True))


def _run_mcnemar_test(
    difference: HostArray, variance: HostArray, row_count: HostArray, confidence: float
) -> Columns:
    """Run McNemar's test. The discordant counts are recovered from `difference` and `variance`."""
    net_wins = np.round(difference * row_count)
    minority_count = np.round(
        (variance * row_count**2 + net_wins**2 / row_count - abs(net_wins)) / 2
    ).clip(min=0)
    discordant = 2 * minority_count + abs(net_wins)
    chi_squared = np.maximum(abs(net_wins) - 1, 0) ** 2 / np.maximum(discordant, 1)
    p_values = 2 * compute_t_survival(np.sqrt(chi_squared), np.inf)
    is_exact = discordant < MIN_ASYMPTOTIC_DISCORDANT
    p_values[is_exact] = np.minimum(
        2 * compute_binomial_cdf(minority_count[is_exact], discordant[is_exact]), 1
    )

    # Bonett and Price's interval: Wald's, after adding one row to each discordant count.
    centre = net_wins / (row_count + 2)
    error = np.sqrt(((discordant + 2) / (row_count + 2) - centre**2) / (row_count + 2))
    half_width = compute_critical_z(confidence) * error
    return {
        "low": np.maximum(centre - half_width, -1),
        "high": np.minimum(centre + half_width, 1),
        "statistic": chi_squared,
        "is_identical": discordant == 0,
        "p_value": p_values,
        "standard_error": error,
        "degrees_of_freedom": np.where(row_count >= MIN_UNIT_COUNT, row_count - 1, np.nan),
    }
