"""Sums of per-row losses: log loss, squared error, calibration bins and custom functions."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    HostArray,
    LossRequest,
    LossTotals,
    RowSum,
    SamplingUnits,
    to_host,
)
from gpumetrics.backends.value_range import UNIT_INTERVAL
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.logits import RowField, compute_binary_log_loss
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import PredictionFormat, Task
from gpumetrics.statistics.base import Statistic, declare_output_option
from gpumetrics.statistics.influence_passes import (
    EPSILON,
    InfluenceContext,
    InfluencePass,
    InfluenceTerm,
    LookupIndices,
    LookupPass,
    RowFunctionPass,
    ScorePass,
    build_row_gradients,
    compute_rare_event_variance,
    subdivide_groups,
)
from gpumetrics.statistics.row_grouping import ALL_ROWS, RowGrouping
from gpumetrics.statistics.sorting import concatenate_fields

CALIBRATION_BIN_COUNT = 10
# A small log loss depends on few rows. Its rare event is a true class with a probability of 1%.
_RARE_EVENT_LOG_LOSS = -math.log(0.01)


@dataclass(frozen=True)
class LossSumsStatistic(Statistic[LossTotals]):
    """The sums behind the metrics of probabilities. One pass computes all selected outputs."""

    with_log_loss: bool = declare_output_option(False)
    with_bins: bool = declare_output_option(False)
    with_squared_error: bool = declare_output_option(False)
    with_curves: bool = declare_output_option(
        False
    )  # requires the bins of all rows, but not of each subset
    one_vs_rest: bool = False  # bins each class's probability, not only the top class's

    def specialize_for_task(self, task: Task) -> Self:
        return self if task.kind == "multiclass" else replace(self, one_vs_rest=False)

    def get_required_reductions(self) -> tuple[RowField, ...] | None:
        if self.one_vs_rest:
            return None
        fields = RowField.TRUE_SCORE, RowField.TOP_SCORE, RowField.SUM
        return (*fields, RowField.SUM_OF_SQUARES) if self.with_squared_error else fields

    def get_unsupported_reason(self, task: Task) -> str | None:
        return task.no_probabilities_reason

    def get_support(self, value: LossTotals) -> HostArray | None:
        return value.bin_positives.sum(axis=-1) if value.bin_positives.shape[-1] else None

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> LossTotals:
        is_overall = grouping.groups is None and grouping.resamples is None
        bin_count = (
            CALIBRATION_BIN_COUNT if self.with_bins or (self.with_curves and is_overall) else 0
        )
        in_log_space = self.with_log_loss and batch.task.from_logits
        epsilon = EPSILON * (self.with_log_loss and not in_log_space)
        losses = self._sum_clipped_losses(
            batch, grouping, LossRequest(epsilon, self.with_squared_error, bin_count)
        )
        if not in_log_space:
            return losses
        backend = batch.backend
        if batch.task.kind == "multiclass":
            sums = [
                grouping.sum_by_subset(backend, batch.class_scores.softmax.log_loss, batch.weights)
            ]
        else:
            sums = [
                grouping.sum_by_subset(
                    backend,
                    backend.map_row_blocks(partial(compute_binary_log_loss, backend.xp), *arrays),
                    weights,
                )
                for *arrays, weights in batch.iterate_columns(as_ranked=True)
            ]
        return losses._replace(
            log_loss=np.array(sums), clipped_row_count=0 * losses.clipped_row_count
        )

    def _sum_clipped_losses(
        self, batch: TaskBatch, grouping: RowGrouping, requested: LossRequest
    ) -> LossTotals:
        backend = batch.backend
        if batch.task.kind == "multiclass" and not self.one_vs_rest:
            losses = sum_multiclass_losses(
                batch.class_scores, requested.epsilon, requested.bin_count, grouping
            )
            if not self.with_squared_error:
                return losses
            errors = grouping.sum_by_subset(
                backend, batch.class_scores.compute_squared_errors(), batch.weights
            )
            return losses._replace(squared_error=errors[None])

        binary_scores = batch.probabilities._replace(groups=grouping.groups)
        chunk_losses = [
            backend.sum_losses(chunk, requested, grouping.resamples)
            for _, chunk in binary_scores.split_by_weight_column()
        ]
        losses = concatenate_fields(chunk_losses, axis=0)
        if (
            batch.task.prediction_format is PredictionFormat.TWO_PROBABILITIES
        ):  # 1 - p would round a small probability.
            by_true_class = sum_multiclass_losses(
                batch.class_scores, requested.epsilon, grouping=grouping
            )
            return losses._replace(
                log_loss=by_true_class.log_loss, clipped_row_count=by_true_class.clipped_row_count
            )
        if (row_counts := batch.batch.row_counts) is not None:
            # Only integer scores are deduplicated, so a row is clipped iff its squared error is 1.
            by_row_count = binary_scores._replace(weights=1.0 * row_counts)
            row_count_losses = backend.sum_losses(by_row_count, LossRequest(squared_error=True))
            return losses._replace(clipped_row_count=row_count_losses.squared_error)
        return losses

    def build_influence_terms(
        self, value: LossTotals, gradient: LossTotals, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        task, shape, terms = context.task, value.log_loss.shape, []
        if isinstance(sum_gradient := gradient.log_loss, np.ndarray):
            rare_outcome = (
                value.log_loss[..., None] / _RARE_EVENT_LOG_LOSS,
                sum_gradient[..., None] * _RARE_EVENT_LOG_LOSS,
            )
            rare_variance = compute_rare_event_variance(context.row_weights.T, rare_outcome)
            terms.append(
                _build_log_loss_term(task, sum_gradient)._replace(rare_event_variance=rare_variance)
            )
        if isinstance(sum_gradient := gradient.squared_error, np.ndarray):
            terms.append(
                InfluenceTerm(
                    LookupPass(_index_squared_errors),
                    sum_gradient[0, :, None, None].repeat(2, axis=-1),
                )
                if task.kind == "multiclass"
                else InfluenceTerm(
                    ScorePass(uses_threshold=False),
                    build_row_gradients(
                        shape, {RowSum.SQUARED_ERROR: (sum_gradient, sum_gradient)}
                    ),
                )
            )
        if isinstance(sum_gradient := gradient.bin_probability, np.ndarray):
            count_gradients = gradient.bin_negatives, gradient.bin_positives
            gradients = build_row_gradients(
                sum_gradient.shape,
                {
                    RowSum.WEIGHTED_COUNT: count_gradients,
                    RowSum.PROBABILITY: (sum_gradient, sum_gradient),
                },
            )
            rare_variance = (
                sum_gradient**2
                * _compute_variance_deficit(value)
                * context.row_weights.max(axis=0)[:, None]
            )
            terms.append(
                InfluenceTerm(
                    _CalibrationBinPass(task.kind == "multiclass" and not self.one_vs_rest),
                    gradients,
                    rare_variance.sum(axis=(0, 2)),
                )
            )
        return terms


def _build_log_loss_term(task: Task, sum_gradient: HostArray) -> InfluenceTerm:
    if task.from_logits and task.kind == "multiclass":
        return InfluenceTerm(
            LookupPass(_index_log_losses), sum_gradient[0, :, None, None].repeat(2, axis=-1)
        )
    if task.from_logits:
        return InfluenceTerm(RowFunctionPass(compute_binary_log_loss, as_ranked=True), sum_gradient)
    has_columns = (
        task.kind == "multiclass" or task.prediction_format is PredictionFormat.TWO_PROBABILITIES
    )
    influence_pass = _TrueClassPass() if has_columns else ScorePass(uses_threshold=False)
    return InfluenceTerm(
        influence_pass,
        build_row_gradients(sum_gradient.shape, {RowSum.LOG_LOSS: (sum_gradient, sum_gradient)}),
    )


def _index_log_losses(batch: TaskBatch, _: None) -> LookupIndices:
    losses = batch.class_scores.softmax.log_loss
    return LookupIndices(losses > 0, multipliers=losses)


def _compute_variance_deficit(losses: LossTotals) -> HostArray:
    """Return by how much each bin's squared error is below that of calibrated probabilities."""
    positives, negatives = losses.bin_positives, losses.bin_negatives
    mean = losses.bin_probability / np.maximum(positives + negatives, 1e-290)
    observed_error = positives * (1 - mean) ** 2 + negatives * mean**2
    return np.asarray(np.maximum(losses.bin_probability * (1 - mean) - observed_error, 0))


def _index_squared_errors(batch: TaskBatch, _: None) -> LookupIndices:
    errors = batch.class_scores.compute_squared_errors()
    return LookupIndices(errors > 0, multipliers=errors)


@dataclass(frozen=True)
class _TrueClassPass(InfluencePass):
    """A pass over the probability of each row's true class."""

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        binary_scores = _get_true_class_scores(batch.class_scores)._replace(groups=grouping.groups)
        return batch.backend.compute_row_influences(binary_scores, 0, EPSILON, gradients, units)


@dataclass(frozen=True)
class _CalibrationBinPass(InfluencePass):
    """A pass with gradients of shape (columns, subsets, bins)."""

    uses_top_class: bool

    def compute_influences(
        self, batch: TaskBatch, grouping: RowGrouping, gradients: HostArray, units: SamplingUnits
    ) -> Array:
        backend, total = batch.backend, 0
        binary_scores = (
            get_top_class_scores(batch.class_scores) if self.uses_top_class else batch.probabilities
        )
        for column_index, column in enumerate(binary_scores.split_columns(1)):
            scaled_scores = backend.to_float64(column.scores[:, 0]) * CALIBRATION_BIN_COUNT
            bin_indices = backend.xp.minimum(
                backend.xp.maximum(scaled_scores, 0), CALIBRATION_BIN_COUNT - 1
            )
            binned = column._replace(
                groups=subdivide_groups(grouping, bin_indices, CALIBRATION_BIN_COUNT)
            )
            column_gradients = gradients[:, column_index].reshape(
                len(gradients), 1, -1, *gradients.shape[-2:]
            )
            total = total + backend.compute_row_influences(
                binned, 0, EPSILON, column_gradients, units
            )
        return total


def sum_multiclass_losses(
    class_scores: ClassScores, epsilon: float, bin_count: int = 0, grouping: RowGrouping = ALL_ROWS
) -> LossTotals:
    """Sum the losses of the true class's probability, and bin the top class's by correctness."""

    def sum_losses(binary_scores: BinaryScores, requested: LossRequest) -> LossTotals:
        return class_scores.backend.sum_losses(
            binary_scores._replace(groups=grouping.groups), requested, grouping.resamples
        )

    losses = sum_losses(_get_true_class_scores(class_scores), LossRequest(epsilon))
    if not bin_count:
        return losses
    return LossTotals(
        *losses[:3],
        *sum_losses(get_top_class_scores(class_scores), LossRequest(bin_count=bin_count))[3:],
    )


def sum_quantile_bins(backend: Backend, binary_scores: BinaryScores, bin_count: int) -> LossTotals:
    """Bin one column like scikit-learn's quantile `calibration_curve`, with frequency weights."""
    scores = backend.to_float64(binary_scores.scores)
    score_counts = backend.build_ranking(
        binary_scores._replace(scores=scores, value_range=backend.compute_value_ranges(scores)[0])
    ).compute_score_counts()
    scores, positives, negatives = map(backend.to_float64, score_counts[:3])
    xp, weighted_counts = backend.xp, positives + negatives
    prefix_sums, min_weight = backend.compute_inclusive_sum(weighted_counts), 1.0
    if binary_scores.weights is not None:
        min_weight = float(xp.where(binary_scores.weights > 0, binary_scores.weights, np.inf).min())
    total = float(prefix_sums[-1])
    bin_positions = (total - prefix_sums) * (
        bin_count * (1 - 1e-12) / max(total - min_weight, min_weight)
    )
    codes = xp.minimum(xp.maximum(bin_positions, 0), bin_count - 1).astype(np.uint32)
    probability = xp.minimum(xp.maximum(scores, 0), 1) * weighted_counts
    sums = (
        to_host(backend.sum_by_key(summands, codes, bin_count))
        for summands in (negatives, positives, probability)
    )
    return LossTotals(*np.zeros((3, 1, 1)), *(summands[None, None] for summands in sums))


def _get_true_class_scores(class_scores: ClassScores) -> BinaryScores:
    hits = class_scores.backend.xp.ones(len(class_scores.true_columns), np.bool_)
    return _build_binary_scores(class_scores, class_scores.true_probabilities, hits)


def get_top_class_scores(class_scores: ClassScores) -> BinaryScores:
    return _build_binary_scores(
        class_scores,
        class_scores.top_probabilities,
        class_scores.top_columns == class_scores.true_columns,
    )


def _build_binary_scores(
    class_scores: ClassScores, probabilities: Array, hits: Array
) -> BinaryScores:
    batch = class_scores.batch
    value_range = UNIT_INTERVAL if class_scores.are_logits else batch.scores.value_range
    return BinaryScores(
        probabilities[:, None], value_range, hits[:, None], 1, False, batch.scaled_weights
    )


class CustomFunction:
    """A custom metric's function of arrays, with the metric's name for error messages."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(
                "invalid_metric_name",
                "A metric's name must be a non-empty string, not {name}.",
                name=repr(name),
            )
        if not callable(function):
            raise TypeError(
                f"The function of {name!r} must be callable, not {type(function).__name__}."
            )
        self.name, self._function = name, function

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CustomFunction):
            return NotImplemented
        return (other.name, other._function) == (self.name, self._function)

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, xp: Any, *arrays: Array) -> Array:
        """Return one float64 for each element of `arrays`, which the function cannot modify."""
        try:
            with np.errstate(all="ignore"):
                result = self._call_with_fallbacks(xp, arrays)
        except MemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(
                "custom_metric_failed",
                "The function of the metric {name!r} raised {cause}",
                name=self.name,
                cause=cause,
            ) from error
        if result.shape != arrays[0].shape:
            raise InputError(
                "custom_metric_shape",
                "The function of the metric {name!r} must return a number for each element of "
                "its arguments, but returned the shape {shape} for {expected_shape}.",
                name=self.name,
                shape=result.shape,
                expected_shape=arrays[0].shape,
            )
        return result

    def _call_with_fallbacks(self, xp: Any, arrays: tuple[Array, ...]) -> Array:
        """Call the function on device arrays, else on host arrays, else element by element."""
        try:
            return xp.asarray(self._function(*(values.copy() for values in arrays))).astype(
                np.float64
            )
        except (TypeError, ValueError):
            if xp is not np:  # The function accepts only NumPy arrays.
                return xp.asarray(self._call_with_fallbacks(np, tuple(map(to_host, arrays))))
            # The function accepts only scalars.
            elements = zip(*(values.ravel() for values in arrays), strict=True)
            return np.reshape(
                [float(self._function(*values)) for values in elements], arrays[0].shape
            )


@dataclass(frozen=True)
class CustomSumStatistic(Statistic[HostArray]):
    """The weighted sum of a custom function of each row's label and score."""

    function: CustomFunction

    @cached_property
    def sharing_key(self) -> Hashable:
        """Uses the name, which is unique within a call, since unpickling may copy the function."""
        return type(self), self.function.name

    def get_unsupported_reason(self, task: Task) -> str | None:
        return task.no_scores_reason

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> HostArray:
        backend, sums = batch.backend, []
        for labels, scores, weights in batch.iterate_columns():
            values = self.function(backend.xp, labels, scores)
            if not (is_finite := backend.xp.isfinite(values)).all():
                row_index = int((~is_finite).argmax())
                raise InputError(
                    "custom_metric_not_finite",
                    "The function of the metric {name!r} returned {value} for the label {label} "
                    "and the score {score:g}. It must return a finite number.",
                    name=self.function.name,
                    value=float(values[row_index]),
                    label=int(labels[row_index]),
                    score=float(scores[row_index]),
                )
            sums.append(grouping.sum_by_subset(backend, values, weights))
        return np.array(sums)

    def build_influence_terms(
        self, value: HostArray, gradient: HostArray, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        return [InfluenceTerm(RowFunctionPass(self.function), gradient)]
