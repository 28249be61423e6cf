"""A metric's value in each subset of the rows, with the inputs of its interval and tests."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import Array, HostArray, RowGroups


class Estimate(NamedTuple):
    """Each array is by subset or, once the models are stacked, by (model, subset)."""

    value: HostArray
    variance: HostArray  # from the rows, which the models share
    variance_from_reference: HostArray  # the same, of the difference from the reference model
    rare_event_variance: HostArray  # added for outcomes too rare for the sample to show
    run_variance: HostArray  # of the mean of several runs
    run_satterthwaite_term: HostArray  # `run_variance` squared, over its degrees of freedom
    degrees_of_freedom: HostArray  # NaN where there is no valid interval or test
    trials: HostArray  # where the value is a binomial proportion; else NaN
    trials_at_bound: HostArray  # the effective sample size of a value at a bound of its range

    @classmethod
    def from_value(cls, value: HostArray) -> Self:
        """Return an estimate whose variance is unknown."""
        zero = np.zeros(value.shape)
        unknown = zero + np.nan
        return cls(value, unknown, unknown, zero, zero, zero, unknown, unknown, unknown)

    @classmethod
    def stack_models(cls, models: Iterable[Self]) -> Self:
        return cls(*map(np.array, zip(*models, strict=True)))

    @classmethod
    def from_runs(cls, runs: list[Self]) -> Self:
        """Average the runs of one configuration. The caller computes `variance`."""
        stacked_runs, run_count = cls.stack_models(runs), len(runs)
        run_variance = stacked_runs.value.var(axis=0, ddof=1) / run_count
        return runs[0]._replace(
            value=stacked_runs.value.mean(axis=0),
            rare_event_variance=stacked_runs.rare_event_variance.mean(axis=0),
            run_variance=run_variance,
            run_satterthwaite_term=run_variance**2 / (run_count - 1),
            degrees_of_freedom=np.fmin.reduce(stacked_runs.degrees_of_freedom),
            trials_at_bound=np.fmin.reduce(stacked_runs.trials_at_bound),
        )

    def select_models(self, models: HostArray) -> Self:
        return type(self)(*(field[models] for field in self))


class InferenceMetadata(NamedTuple):
    """What the estimates of all models have in common, for one metric."""

    method: str  # of its tests
    suppressed_reasons: dict[
        str, HostArray
    ]  # by reason, the subsets that get no interval and no test
    # The effective units, by (class that is averaged, subset).
    positives: HostArray
    negatives: HostArray


class MetricEstimate(NamedTuple):
    """One model's estimate, and the deviations whose inner products are its covariances."""

    estimate: Estimate
    metadata: InferenceMetadata | None = None
    deviations: Array | None = None  # one for each unit, resample or fold; or `DecisionDeviations`
    subsets: RowGroups | None = None  # that of each deviation


def add_run_variance(
    row_variance: HostArray, degrees: HostArray, *models: Estimate
) -> tuple[Array, Array]:
    """Add the variance between runs, and return the standard error and Satterthwaite's degrees."""
    variance = row_variance + sum(model.run_variance for model in models)
    run_term = sum(model.run_satterthwaite_term for model in models)
    with np.errstate(all="ignore"):
        effective_degrees = variance**2 / (row_variance**2 / degrees + run_term)
    return np.sqrt(variance), np.where(np.greater(run_term, 0), effective_degrees, degrees)
