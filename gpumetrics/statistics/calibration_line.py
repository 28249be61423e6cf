"""Logistic calibration: the regression of the label on the logit of its predicted probability."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import Array, HostArray, Ranking, RowSum
from gpumetrics.inputs.task_inference import Task
from gpumetrics.statistics.influence_passes import (
    EPSILON,
    InfluenceContext,
    InfluenceTerm,
    RowFunctionPass,
    ScorePass,
    build_row_gradients,
)
from gpumetrics.statistics.rank_sums import RankStatistic
from gpumetrics.statistics.row_grouping import RowGrouping

# If the scores separate the classes, the slope diverges at a nearly constant rate per iteration.
_MAX_ITERATIONS = 60
# After a Newton step of this size, the remaining error is about its square.
_STEP_TOLERANCE = 1e-6


type ScoreScale = Literal["probabilities", "logarithms", "logits"]


class CalibrationFit(NamedTuple):
    """The maximum-likelihood fit. `intercept` and `slope` are NaN where no maximum exists."""

    positives: HostArray
    intercept: HostArray
    slope: HostArray
    # The inverse of the Fisher information matrix, on two additional axes.
    covariance: HostArray
    clipped_count: (
        HostArray  # weighted count of rows whose true class has a probability below EPSILON
    )


@dataclass(frozen=True, kw_only=True)
class CalibrationLineStatistic(RankStatistic[CalibrationFit]):
    """Fits by damped Newton iterations, each of which is a pass over the distinct scores."""

    needs_exact_scores = True
    fits_slope: bool  # if False, the slope is fixed at 1
    scale: ScoreScale = "probabilities"  # the scale of the sorted scores

    def specialize_for_task(self, task: Task) -> Self:
        logit_scale: ScoreScale = "logarithms" if task.kind == "multiclass" else "logits"
        return replace(self, scale=logit_scale) if task.from_logits else self

    def get_unsupported_reason(self, task: Task) -> str | None:
        return task.no_probabilities_reason

    @np.errstate(all="ignore")
    def compute_from_ranking(self, ranking: Ranking, grouping: RowGrouping) -> CalibrationFit:
        class_totals = ranking.compute_class_totals()
        coefficients, step = (
            np.array([0 * class_totals[0], 0 * class_totals[0] + 1]),
            np.zeros(class_totals.shape),
        )
        max_likelihood = np.full(class_totals[0].shape, -np.inf)
        is_active, has_converged = class_totals.all(axis=0), np.zeros(max_likelihood.shape, bool)
        covariance = np.zeros((*max_likelihood.shape, 2, 2))
        for _ in range(_MAX_ITERATIONS):
            likelihood, *sums = ranking.sum_over_scores(
                partial(_compute_likelihood_terms, self.scale), [*coefficients + step]
            )
            is_accepted = is_active & (likelihood >= max_likelihood - 1e-12 * abs(max_likelihood))
            coefficients, max_likelihood = (
                coefficients + step * is_accepted,
                np.where(is_accepted, likelihood, max_likelihood),
            )
            inverse = self._invert_information(*sums[2:])
            covariance[is_accepted] = inverse[is_accepted]
            newton_step = np.einsum("...ij,j...->i...", inverse, sums[:2])
            # Limit the step size far from the maximum, and halve a step that overshot.
            newton_step /= np.maximum(abs(newton_step / (abs(coefficients) + 4)).max(axis=0), 1)
            step = np.where(is_accepted, newton_step, step / 2)
            is_final_step = is_accepted & (
                abs(step) <= _STEP_TOLERANCE * (1 + abs(coefficients))
            ).all(axis=0)
            coefficients, has_converged = (
                coefficients + np.where(is_final_step, step, 0),
                has_converged | is_final_step,
            )
            is_active &= ~is_final_step & np.isfinite(step).all(axis=0)
            step = np.where(is_active, step, 0)
            if not is_active.any():
                break
        intercept, slope = np.where(has_converged, coefficients, np.nan)
        (clipped_count,) = ranking.sum_over_scores(partial(_count_clipped, self.scale), [])
        return CalibrationFit(
            class_totals[0],
            intercept,
            slope,
            covariance * has_converged[..., None, None],
            clipped_count,
        )

    def _invert_information(
        self, total: HostArray, first_moment: HostArray, second_moment: HostArray
    ) -> HostArray:
        """Invert the information matrix, whose entries are weighted sums of 1, x and x squared."""
        if not self.fits_slope:
            return np.asarray(np.multiply.outer(1 / total, [[1, 0], [0, 0]]))
        determinant = total * second_moment - first_moment**2
        determinant[determinant <= 1e-12 * total * second_moment] = (
            np.nan
        )  # The scores are all equal.
        inverse = np.array([[second_moment, -first_moment], [-first_moment, total]]) / determinant
        return np.asarray(np.moveaxis(inverse, (0, 1), (-2, -1)))

    def build_influence_terms(
        self, value: CalibrationFit, gradient: CalibrationFit, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        coefficient_gradients = np.broadcast_arrays(gradient.intercept, gradient.slope)
        direction = np.einsum(
            "...ij,j...->i...", np.nan_to_num(value.covariance), coefficient_gradients
        )
        parameters = [*np.nan_to_num([value.intercept, value.slope]), *direction]
        terms = [
            InfluenceTerm(
                RowFunctionPass(
                    partial(_compute_row_influences, self.scale), parameters, as_ranked=True
                ),
                np.ones(value.slope.shape),
            )
        ]
        if isinstance(count_gradient := gradient.positives, np.ndarray):  # They weight an average.
            terms.append(
                InfluenceTerm(
                    ScorePass(uses_threshold=False),
                    build_row_gradients(
                        count_gradient.shape, {RowSum.WEIGHTED_COUNT: (0, count_gradient)}
                    ),
                )
            )
        return terms


def _to_probabilities(scale: ScoreScale, xp: Any, scores: Array) -> Array:
    return xp.exp(scores) if scale == "logarithms" else scores


def _to_logits(scale: ScoreScale, xp: Any, scores: Array) -> Array:
    if scale == "logits":
        return scores
    clipped = xp.minimum(xp.maximum(_to_probabilities(scale, xp, scores), EPSILON), 1 - EPSILON)
    return xp.log(clipped / (1 - clipped))


def _count_clipped(
    scale: ScoreScale, xp: Any, scores: Array, positives: Array, negatives: Array
) -> list[Array]:
    """Return the weighted count of the rows whose true class has a clipped probability."""
    if scale == "logits":
        return [0.0 * positives]
    probabilities = _to_probabilities(scale, xp, scores)
    return [1.0 * positives * (probabilities < EPSILON) + negatives * (probabilities > 1 - EPSILON)]


def _compute_sigmoid_terms(xp: Any, logits: Array) -> tuple[Array, Array, Array]:
    """Return sigmoid(logits), sigmoid(-logits) and the negative log of the larger, stably."""
    min_odds = xp.exp(-abs(logits))
    min_probability, is_positive = min_odds / (1 + min_odds), logits > 0
    return (
        abs(is_positive - min_probability),
        abs(~is_positive - min_probability),
        xp.log1p(min_odds),
    )


def _compute_likelihood_terms(
    scale: ScoreScale,
    xp: Any,
    scores: Array,
    positives: Array,
    negatives: Array,
    intercept: Array,
    slope: Array,
) -> list[Array]:
    """Return each score's terms of the log-likelihood, its gradient and the information matrix."""
    logits = _to_logits(scale, xp, scores)
    fitted = intercept + slope * logits
    positive_probability, negative_probability, min_loss = _compute_sigmoid_terms(xp, fitted)
    weighted_counts, residuals = (
        positives + negatives,
        positives * negative_probability - negatives * positive_probability,
    )
    hinge_loss = negatives * xp.maximum(fitted, 0) - positives * xp.minimum(fitted, 0)
    information = weighted_counts * positive_probability * negative_probability
    first_moment = information * logits
    return [
        -weighted_counts * min_loss - hinge_loss,
        residuals,
        residuals * logits,
        information,
        first_moment,
        first_moment * logits,
    ]


def _compute_row_influences(
    scale: ScoreScale, xp: Any, labels: Array, scores: Array, *parameters: Array
) -> Array:
    """Return each row's likelihood score, projected on the direction of the metric's gradient."""
    intercept, slope, intercept_direction, slope_direction = parameters
    logits = _to_logits(scale, xp, scores)
    return (intercept_direction + slope_direction * logits) * (
        labels - _compute_sigmoid_terms(xp, intercept + slope * logits)[0]
    )
