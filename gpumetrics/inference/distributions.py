"""Quantiles, tail probabilities and Holm's adjustment. SciPy is imported on first use."""

import sys

import numpy as np

from gpumetrics.backends.protocol import HostArray

MIN_P_VALUE = sys.float_info.min
"""A p-value that underflows is reported as this, since 0 would claim certainty."""


def compute_critical_z(confidence: float) -> float:
    """Return the two-sided critical value of the normal distribution."""
    from scipy import special

    return float(-special.ndtri((1 - confidence) / 2))


def compute_critical_t(confidence: float, degrees: HostArray) -> HostArray:
    """Return the two-sided critical value of Student's t. `degrees` may be infinite."""
    from scipy import special

    # The quantile is slow, and many models and groups have the same degrees as the first.
    distinct, indices = np.unique(degrees[0], return_inverse=True)
    quantiles = np.empty(degrees.shape)
    quantiles[:] = -special.stdtrit(distinct, (1 - confidence) / 2)[indices]
    differs_from_first = (degrees != degrees[0]) & ~np.isnan(degrees)
    quantiles[differs_from_first] = -special.stdtrit(
        degrees[differs_from_first], (1 - confidence) / 2
    )
    return np.where(np.isnan(degrees), np.nan, quantiles)


def compute_t_survival(statistics: HostArray, degrees: HostArray | float) -> HostArray:
    """Return P(T > statistic) under Student's t, and never exactly 0."""
    from scipy import special

    return np.asarray(np.maximum(special.stdtr(degrees, -statistics), MIN_P_VALUE / 2))


def compute_binomial_cdf(successes: HostArray, trials: HostArray) -> HostArray:
    """Return P(X <= successes) for X ~ Binomial(trials, 0.5)."""
    from scipy import special

    return np.asarray(special.bdtr(successes, trials.astype(np.int64), 0.5))


def adjust_holm(p_values: HostArray, untested: int = 0) -> HostArray:
    """Return Holm's adjusted p-values. NaN is skipped; `untested` adds tests with p = 1."""
    test_count = untested + np.count_nonzero(~np.isnan(p_values))
    # Once one adjusted p-value reaches 1, all larger ones do, so only the small ones are sorted.
    order = np.flatnonzero(p_values * (untested + np.count_nonzero(p_values > 0.5)) < 1)
    order = order[p_values[order].argsort()]
    adjusted = np.where(np.isnan(p_values), np.nan, 1)
    adjusted[order] = np.maximum.accumulate(p_values[order] * (test_count - np.arange(len(order))))
    return adjusted.clip(max=1)
