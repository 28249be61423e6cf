"""Effective sample sizes and degrees of freedom, which all models and metrics share.

A sampling unit is a cluster, or else a row. A stratum is one class within one subset of the rows.
A unit's leverage is its fraction of a stratum's weight. Multilabel rows count as one class.
"""

from typing import NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import (
    Array,
    Backend,
    HostArray,
    RowGroups,
    SamplingUnits,
    to_host,
)

# Below these sizes, no method reached its nominal coverage in simulation.
MIN_UNITS_PER_CLASS, MIN_UNIT_COUNT = 3, 6
_MAX_LEVERAGE = 0.75


class StratumSums(NamedTuple):
    """Sums over the sampling units of each stratum."""

    weighted_counts: HostArray
    unit_counts: HostArray  # of those with a positive weight
    squared_leverages: HostArray
    corrected_squared_leverages: HostArray  # each times its squared HC2 correction

    @classmethod
    def from_row_counts(cls, counts: HostArray) -> tuple[Self, HostArray]:
        """Return the sums and each stratum's HC2 correction, for unweighted independent rows."""
        leverages = 1 / np.maximum(counts, 1)
        corrections, squares = compute_leverage_corrections(np, leverages), counts * leverages**2
        return cls(counts, counts, squares, squares * corrections**2), corrections

    @classmethod
    def from_unit_weights(
        cls, backend: Backend, weighted_counts: Array, strata: Array, stratum_count: int
    ) -> tuple[Self, Array]:
        """Return the sums and each unit's HC2 correction, from its weight in its stratum."""
        totals = backend.sum_by_key(weighted_counts, strata, stratum_count)
        leverages = weighted_counts / backend.xp.maximum(totals, 1e-300).take(strata)
        corrections, squares = (
            compute_leverage_corrections(backend.xp, leverages),
            leverages * leverages,
        )
        terms = (
            (weighted_counts > 0).astype(np.float64),
            squares,
            squares * corrections * corrections,
        )
        sums = totals, *(backend.sum_by_key(term, strata, stratum_count) for term in terms)
        return cls(*map(to_host, sums)), corrections


def compute_leverage_corrections(xp: Array, leverages: Array) -> Array:
    """Return the HC2 correction `1 / sqrt(1 - leverage)`, with a leverage of at most 0.75."""
    return 1 / xp.sqrt(1 - xp.minimum(leverages, _MAX_LEVERAGE))


class SamplingDesign(NamedTuple):
    """The sampling units and their effective counts. Arrays are by (class, subset) or by subset."""

    units: SamplingUnits
    groups: RowGroups | None  # the subset of each unit
    effective_class_sizes: HostArray  # Kish's effective size; 0 for an absent class
    row_weights: HostArray  # that of a typical row
    units_per_row: HostArray  # effective units over effective rows, of the class with the fewest
    degrees_of_freedom: HostArray  # NaN where there are too few units
    mean_correction: HostArray  # the mean effect of HC2 on a standard error
    requirement: str  # why a subset with NaN degrees of freedom has no interval

    @classmethod
    def from_stratum_sums(
        cls,
        units: SamplingUnits,
        groups: RowGroups | None,
        stratum_sums: StratumSums,
        squared_weights: HostArray,
        *,
        are_clusters: bool,
    ) -> Self:
        """Derive the design. `squared_weights` are summed over the rows of each stratum."""
        sizes = np.array([units.size]) if groups is None else groups.sizes
        weighted_counts, unit_counts, squares, corrected_squares, squared_weights = (
            field.reshape(len(sizes), -1).T for field in (*stratum_sums, squared_weights)
        )
        is_present = weighted_counts > 0
        effective_sizes = np.divide(
            1, squares, out=np.zeros(weighted_counts.shape), where=is_present
        )
        row_weights = squared_weights / np.where(is_present, weighted_counts, 1)
        units_per_row = np.where(is_present, effective_sizes * row_weights, 1) / (
            weighted_counts + ~is_present
        )

        has_too_few = np.minimum(sizes, unit_counts.sum(axis=0)) < MIN_UNIT_COUNT
        requirement = f"it takes at least {MIN_UNIT_COUNT} {'clusters' if are_clusters else 'rows'}"
        requirement += f", {MIN_UNITS_PER_CLASS} of each class," * (len(weighted_counts) == 2)
        requirement += " and none that holds most of the weight"
        if len(weighted_counts) <= 2:
            degrees = np.where(is_present, effective_sizes, np.inf).min(axis=0) - 1
            has_too_few |= (is_present & (unit_counts < MIN_UNITS_PER_CLASS)).any(axis=0) | (
                degrees < 1
            )
        else:
            degrees = compute_macro_degrees(effective_sizes)
            has_too_few |= effective_sizes.sum(axis=0) < MIN_UNIT_COUNT
            if are_clusters:
                median_degrees = _compute_nonzero_median(effective_sizes) - 1
                degrees = np.minimum(degrees, median_degrees.clip(min=1))
        mean_correction = np.sqrt(
            corrected_squares.sum(axis=0) / squares.sum(axis=0).clip(min=1e-300)
        )
        degrees = np.where(has_too_few, np.nan, degrees)
        min_units_per_row = units_per_row.min(axis=0)
        return cls(
            units,
            groups,
            effective_sizes,
            row_weights,
            min_units_per_row,
            degrees,
            mean_correction,
            requirement,
        )


def compute_macro_degrees(effective_sizes: HostArray) -> HostArray:
    """Return Satterthwaite's degrees of freedom for a macro average over the present classes."""
    is_present = effective_sizes > 0
    noise = (is_present / np.maximum(effective_sizes - 1, 1)).sum(axis=0)
    return np.asarray(is_present.sum(axis=0) ** 2 / np.maximum(noise, 1e-300))


def _compute_nonzero_median(effective_sizes: HostArray) -> HostArray:
    descending, class_counts = (
        np.sort(effective_sizes, axis=0)[::-1],
        np.count_nonzero(effective_sizes, axis=0),
    )
    middle_indices = np.array([np.maximum(class_counts - 1, 0) // 2, class_counts // 2])
    return np.asarray(np.take_along_axis(descending, middle_indices, axis=0).mean(axis=0))
