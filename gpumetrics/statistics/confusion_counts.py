"""Statistics of predicted classes: confusion counts, top-k hits and label pair counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import Array, HostArray, RowSum, to_host
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.inputs.batch import Batch, BatchWeights
from gpumetrics.inputs.class_mapping import MappingAgreement
from gpumetrics.inputs.columns import ScoreColumn
from gpumetrics.inputs.encoding import to_exact_array
from gpumetrics.inputs.grouping import group_by_value
from gpumetrics.inputs.labels import EncodedLabels
from gpumetrics.inputs.logits import RowField
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import PredictionFormat, Task
from gpumetrics.statistics.base import Statistic, declare_output_option
from gpumetrics.statistics.influence_passes import (
    InfluenceContext,
    InfluenceTerm,
    LookupIndices,
    LookupPass,
    ScorePass,
    build_row_gradients,
    compute_rare_event_variance,
)
from gpumetrics.statistics.row_grouping import RowGrouping


class ConfusionCounts(NamedTuple):
    """The weighted one-vs-rest counts of each class. The last axis is the classes."""

    tp: HostArray
    fn: HostArray
    fp: HostArray
    tn: HostArray

    @classmethod
    def from_class_counts(cls, tp: HostArray, fn: HostArray, fp: HostArray) -> Self:
        """Derive `tn` from the counts of all classes of a single-label task."""
        # The two differences are equal up to rounding, and one is exactly 0 where tn must be 0.
        tn = np.minimum(_sum_other_classes(tp + fn) - fp, _sum_other_classes(tp + fp) - fn)
        return cls(tp, fn, fp, np.maximum(tn, 0))

    @classmethod
    def from_binary_matrices(cls, matrices: HostArray) -> Self:
        """Convert matrices [[tn, fp], [fn, tp]]. The negative class gets index 0."""
        hits, misses = matrices[..., (0, 1), (0, 1)], matrices[..., (0, 1), (1, 0)]
        return cls(hits, misses, misses[..., ::-1], hits[..., ::-1])

    def to_binary_matrices(self) -> HostArray:
        """Return the matrix [[tn, fp], [fn, tp]] of each class."""
        return np.stack(self[::-1], axis=-1).reshape(*self.tp.shape, 2, 2)

    @property
    def support(self) -> HostArray:
        support: HostArray = self.tp + self.fn
        return support

    @property
    def weighted_count(self) -> HostArray:
        weighted_count: HostArray = self.support.sum(axis=-1)
        return weighted_count

    def map_fields(self, function: Callable[[HostArray], HostArray]) -> "ConfusionCounts":
        return ConfusionCounts(*map(function, self))

    def sum_over_classes(self) -> "ConfusionCounts":
        """Return the counts of a micro average, with a class axis of length 1."""
        return self.map_fields(lambda weighted_counts: weighted_counts.sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class ConfusionCountsStatistic(Statistic[ConfusionCounts]):
    """Counts of shape (columns, subsets, classes). A thresholded column has two classes."""

    threshold: float | None = None  # overrides the task's threshold
    exact_match: bool = False  # whether a multilabel row is correct only if all its labels are
    micro: bool = False  # whether the counts are summed over the classes or labels
    threshold_is_risk: bool = False  # requires probabilities, or binary predictions as 0 and 1
    support_only: bool = declare_output_option(False)  # whether only tp + fn is used

    def get_required_reductions(self) -> tuple[RowField, ...]:
        return ()

    def get_unsupported_reason(self, task: Task) -> str | None:
        if self.support_only:
            return None
        if (
            self.threshold_is_risk
            and task.prediction_format is PredictionFormat.LABELS
            and task.kind != "multiclass"
        ):
            return None
        if self.threshold_is_risk and task.no_probabilities_reason:
            return task.no_probabilities_reason
        return (
            task.no_decisions_reason
            if self.threshold is None
            else task.find_threshold_error(self.threshold)
        )

    def specialize_for_task(self, task: Task) -> Self:
        has_no_effect = self.exact_match and task.kind != "multilabel"
        return replace(self, exact_match=False) if has_no_effect else self

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> ConfusionCounts:
        if self.exact_match:
            is_correct = self.compute_correct_mask(batch)
            tp, fn = (
                grouping.sum_by_subset(batch.backend, mask, batch.weights)
                for mask in (is_correct, ~is_correct)
            )
            return ConfusionCounts(tp, fn, fn, tp).map_fields(
                lambda weighted_counts: weighted_counts[None, :, None]
            )
        if batch.task.kind == "multiclass":
            counts = ConfusionCounts.from_class_counts(
                *grouping.count_classes(batch.backend, batch.class_pairs)[:, None]
            )
        else:
            counts = ConfusionCounts.from_binary_matrices(
                self._count_binary_matrices(batch, grouping)
            )
        if self.micro and batch.task.kind == "multilabel":
            return counts.map_fields(
                lambda weighted_counts: weighted_counts.sum(axis=0, keepdims=True)
            )
        return counts.sum_over_classes() if self.micro else counts

    def get_support(self, value: ConfusionCounts) -> HostArray:
        return value.support

    def compute_correct_mask(self, batch: TaskBatch) -> Array:
        """Return for each row whether all of its predictions equal its labels."""
        if batch.task.kind == "multiclass":
            pairs = batch.class_pairs
            return pairs.true_labels == pairs.predicted_labels
        binary_scores = batch.binary_scores
        is_correct = batch.compute_predicted_positive(self.threshold) == (
            binary_scores.labels == binary_scores.positive_label
        )
        if batch.batch.valid_mask is not None:
            is_correct |= ~batch.batch.valid_mask
        return is_correct.all(axis=1) if is_correct.shape[1] > 1 else is_correct[:, 0]

    def _count_binary_matrices(self, batch: TaskBatch, grouping: RowGrouping) -> HostArray:
        binary_scores, threshold_bits, is_reached = batch.resolve_threshold(self.threshold)
        binary_scores = binary_scores._replace(groups=grouping.groups)
        count_matrices = batch.backend.count_binary_confusion
        matrices = np.concatenate(
            [
                count_matrices(chunk, threshold_bits, grouping.resamples)
                for _, chunk in binary_scores.split_by_weight_column()
            ]
        )
        return matrices if is_reached else np.asarray(matrices.sum(axis=-1, keepdims=True) * [1, 0])

    def build_influence_terms(
        self, value: ConfusionCounts, gradient: ConfusionCounts, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        task, weights = context.task, context.row_weights.T
        column_count = len(task.classes) if task.kind == "multilabel" else 1
        class_count = len(task.classes) if task.kind == "multiclass" else 2
        shape = (
            value.tp.shape if self.exact_match else (column_count, value.tp.shape[1], class_count)
        )
        zeros = np.zeros(shape)
        tp, fn, fp, tn = (zeros + gradients for gradients in gradient)
        if self.exact_match:
            if_correct, if_incorrect = tp + tn, fn + fp
            rare_variance = compute_rare_event_variance(
                weights, (value.tp, if_correct), (value.fn, if_incorrect)
            )
            return [
                InfluenceTerm(
                    LookupPass(_index_by_correctness, self),
                    np.stack([if_incorrect, if_correct], -1)[0],
                    rare_variance,
                )
            ]
        if task.kind != "multiclass":
            if_correct, if_incorrect = tp + tn[..., ::-1], fn + fp[..., ::-1]
            if_negative = if_correct[..., 0], if_incorrect[..., 1]
            positive_increment = (
                if_incorrect[..., 0] - if_correct[..., 0],
                if_correct[..., 1] - if_incorrect[..., 1],
            )
            gradients = build_row_gradients(
                shape[:2],
                {RowSum.WEIGHTED_COUNT: if_negative, RowSum.PREDICTED_POSITIVE: positive_increment},
            )
            if not np.any(positive_increment):  # The metric depends only on the class sizes.
                return [InfluenceTerm(ScorePass(uses_threshold=False), gradients)]
            rare_variance = compute_rare_event_variance(
                weights, (value.tp, if_correct), (value.fn, if_incorrect)
            )
            return [InfluenceTerm(ScorePass(self.threshold), gradients, rare_variance)]
        # A row is a true negative of every class except its true class and its predicted class.
        other_tn = tn.sum(axis=-1, keepdims=True) - tn
        if_correct, if_incorrect, if_predicted = other_tn + tp, other_tn + fn, fp - tn
        outcomes = (value.tp, if_correct), (value.fn, if_incorrect), (value.fp, if_predicted)
        uses_predictions = if_predicted.any() or (if_correct != if_incorrect).any()
        rare_variance = (
            compute_rare_event_variance(weights, *outcomes)
            if uses_predictions
            else np.zeros(shape[1])
        )
        terms = [
            InfluenceTerm(
                LookupPass(_index_by_true_class),
                np.stack([if_incorrect, if_correct], -1)[0],
                rare_variance,
            )
        ]
        if if_predicted.any():
            terms.append(
                InfluenceTerm(
                    LookupPass(_index_by_predicted_class), np.stack([if_predicted, zeros], -1)[0]
                )
            )
        return terms


def _index_by_correctness(batch: TaskBatch, statistic: ConfusionCountsStatistic) -> LookupIndices:
    return LookupIndices(statistic.compute_correct_mask(batch))


def _index_by_true_class(batch: TaskBatch, _: None) -> LookupIndices:
    pairs = batch.class_pairs
    return LookupIndices(pairs.true_labels == pairs.predicted_labels, pairs.true_labels)


def _index_by_predicted_class(batch: TaskBatch, _: None) -> LookupIndices:
    pairs = batch.class_pairs
    return LookupIndices(pairs.true_labels == pairs.predicted_labels, pairs.predicted_labels)


@dataclass(frozen=True)
class ConfusionMatrixStatistic(Statistic[HostArray]):
    """The full confusion matrix of a multiclass task, always over all rows."""

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> HostArray:
        matrix: Array = batch.backend.count_label_pairs(pairs := batch.class_pairs)
        if isinstance(matrix, np.ndarray) or 4 * len(pairs.true_labels) > matrix.size:
            return to_host(matrix)
        # A large matrix is sparse, so only its nonzero elements are copied from the GPU.
        nonzero_indices, host_matrix = (
            batch.backend.xp.flatnonzero(matrix),
            np.zeros(matrix.shape, matrix.dtype),
        )
        host_matrix.ravel()[to_host(nonzero_indices.astype(np.uint32))] = to_host(
            matrix.take(nonzero_indices)
        )
        return host_matrix


@dataclass(frozen=True)
class TopKHitsStatistic(Statistic[HostArray]):
    """The weighted count of the rows whose true class is among their `k` highest scores."""

    k: int

    def get_required_reductions(self) -> tuple[RowField, ...]:
        return (RowField.TRUE_CLASS_RANK,)

    def get_unsupported_reason(self, task: Task) -> str | None:
        if task.kind != "multiclass":
            return f"the task is {task.kind}"
        if task.prediction_format is PredictionFormat.LABELS:
            return task.no_scores_reason
        return (
            f"there are only {len(task.classes)} classes" if len(task.classes) <= self.k else None
        )

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> HostArray:
        return grouping.sum_by_subset(
            batch.backend, batch.class_scores.is_in_top_k(self.k), batch.weights
        )[None]

    def build_influence_terms(
        self, value: HostArray, gradient: HostArray, context: InfluenceContext
    ) -> list[InfluenceTerm]:
        gradients = np.stack([0 * gradient, gradient], axis=-1)[0, :, None]
        return [InfluenceTerm(LookupPass(_index_by_top_k_hit, self.k), gradients)]


def _index_by_top_k_hit(batch: TaskBatch, k: int) -> LookupIndices:
    return LookupIndices(batch.class_scores.is_in_top_k(k))


@dataclass(frozen=True)
class MappingAgreementStatistic(Statistic[MappingAgreement]):
    """How well the rows agree with an alternative column-to-class mapping, if there is one."""

    def compute_value(self, batch: TaskBatch, grouping: RowGrouping) -> MappingAgreement:
        assert batch.task.class_mapping is not None
        return batch.class_scores.count_agreement(batch.task.class_mapping)


def _sum_other_classes(weighted_counts: HostArray) -> HostArray:
    """Return for each class the sum over all other classes.

    Prefix and suffix sums avoid the cancellation that subtracting from the total would cause.
    """
    sums = np.zeros_like(weighted_counts)
    sums[..., 1:] = weighted_counts[..., :-1].cumsum(axis=-1)
    sums[..., :-1] += weighted_counts[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return sums


# With two true classes, integer predictions with more distinct values than this are scores.
MAX_BINARY_PREDICTED_LABELS = 1 << 20


class LabelPairTable(NamedTuple):
    """A sparse contingency table of true and predicted labels.

    An evaluator accumulates it while the predictions may be labels whose classes are not yet known.
    Each distinct pair is one weighted row, from which any statistic can be computed later.
    """

    true_labels: HostArray
    predicted_labels: HostArray
    weighted_counts: HostArray  # integers if the rows are unweighted
    row_counts: HostArray  # the number of rows with a nonzero weight
    min_distinct_count: int  # a lower bound on the number of distinct pairs

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        backend, labels, scores = batch.backend, batch.true_labels, batch.scores
        value_range = (
            scores.value_range if scores.dictionary is None else batch.predicted_labels.value_range
        )
        values, value_groups = group_by_value(backend, scores.values, value_range)
        values = values.astype(scores.dtype) if scores.dictionary is None else scores.dictionary
        classes = to_exact_array(labels.classes)
        pair_codes = labels.remap_codes(list(range(len(classes)))).astype(np.int64) * len(values)
        pair_codes += value_groups.codes
        distinct_codes, groups = group_by_value(
            backend, pair_codes, ValueRange(pair_codes.dtype, 0, len(classes) * len(values) - 1)
        )
        weighted_counts = row_counts = groups.sizes
        if (weights := batch.weights) is not None:
            rows_per_pair = weights.values > 0 if batch.row_counts is None else batch.row_counts
            weighted_counts, row_counts = (
                RowGrouping(groups).sum_by_subset(backend, summands, None)
                for summands in (weights.values, rows_per_pair)
            )
            weighted_counts = (
                weighted_counts.astype(np.int64) if weights.are_counts else weighted_counts
            )
        true_classes, predicted = (
            classes[distinct_codes // len(values)],
            values[distinct_codes % len(values)],
        )
        return cls(true_classes, predicted, weighted_counts, row_counts, len(distinct_codes))

    @classmethod
    def from_chunks(cls, chunks: Sequence[Self], name: str) -> "LabelPairTable":
        distinct_count = max(chunk.min_distinct_count for chunk in chunks)
        true_labels, predicted, weighted_counts, row_counts = map(
            _concatenate_exactly, zip(*(chunk[:4] for chunk in chunks), strict=True)
        )
        concatenated = cls(true_labels, predicted, weighted_counts, row_counts, distinct_count)
        # Deduplication requires sorting, so it is deferred until the number of pairs has doubled.
        return (
            concatenated
            if len(weighted_counts) < 2 * distinct_count
            else LabelPairTable.from_batch(concatenated.to_batch(name))
        )

    @property
    def exceeds_label_limit(self) -> bool:
        """Whether predictions of two true classes have so many values that they are scores."""
        return len(self.weighted_counts) > MAX_BINARY_PREDICTED_LABELS and (
            len(np.unique(self.predicted_labels)) > MAX_BINARY_PREDICTED_LABELS
        )

    def to_batch(self, name: str) -> Batch:
        cpu = CpuBackend()
        labels, scores = (
            EncodedLabels.from_argument(cpu, "y_true", self.true_labels),
            ScoreColumn.from_argument(cpu, name, self.predicted_labels),
        )
        weights = BatchWeights.from_argument(cpu, "sample_weight", self.weighted_counts)
        return Batch(labels, scores, weights, row_counts=self.row_counts).validate_inputs()


def _concatenate_exactly(arrays: Sequence[HostArray]) -> HostArray:
    """Concatenate `arrays` without promoting a mix of int64 and uint64 to float64."""
    if {array.dtype.kind for array in arrays} >= {"i", "u"}:
        return to_exact_array([value for array in arrays for value in array.tolist()])
    return np.concatenate(arrays)
