"""A batch interpreted under its task, which is the input of every statistic."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpumetrics.backends.protocol import Array, BinaryScores, LabelPairs
from gpumetrics.backends.value_range import UNIT_INTERVAL, ValueRange
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import compute_class_indices
from gpumetrics.inputs.class_scores import ClassScores
from gpumetrics.inputs.columns import ScoreColumn
from gpumetrics.inputs.logits import logit, sigmoid
from gpumetrics.inputs.task_inference import PredictionFormat, Task


class TaskBatch:
    """The scores, probabilities, decisions and class indices that a task derives from a batch."""

    # Each of these is set only if the task defines it.
    scores: ScoreColumn  # the values that are compared with a threshold
    class_scores: ClassScores  # a column per class, if each row has exactly one class

    def __init__(self, batch: Batch, task: Task, *, return_indices: bool = False) -> None:
        """With `return_indices`, sorts keep their permutation for the influence pass."""
        self.batch, self.task, self.backend, self.return_indices = (
            batch,
            task,
            batch.backend,
            return_indices,
        )
        self.weights: Array | None = batch.scaled_weights
        self.sort_cache: dict[Hashable, Any] = {}  # shared by the statistics
        self.scores = batch.scores
        if task.class_mapping is not None:
            self.class_scores = ClassScores(
                batch,
                task.class_mapping.classes,
                are_logits=task.from_logits,
                logit_summary=batch.logit_summary,
            )
        if task.kind == "multilabel":
            self.binary_scores = batch.to_multilabel()
            if (valid_mask := batch.valid_mask) is not None:
                row_weights = 1.0 if self.weights is None else self.weights[:, None]
                self.binary_scores = self.binary_scores._replace(weights=valid_mask * row_weights)
        elif task.kind == "multiclass":
            pass
        elif task.prediction_format is PredictionFormat.TWO_LOGITS:
            self.scores, self.binary_scores = self.class_scores.compute_margin(task.positive_column)
        elif task.prediction_format is PredictionFormat.TWO_PROBABILITIES:
            self.binary_scores = self.class_scores.select_column(task.positive_column)
        else:
            if task.prediction_format is PredictionFormat.LABELS:
                self.scores = _labels_to_scores(batch, task.classes[1])
            self.binary_scores = replace(batch, scores=self.scores).to_binary(
                batch.true_labels.get_code(task.classes[1])
            )

    @cached_property
    def binary_scores(self) -> BinaryScores:
        """The score column of each ranked class. This lazy path serves only multiclass tasks."""
        problems = self.class_scores.binary_scores
        if not self.task.from_logits:
            return problems
        log_probabilities = self.class_scores.softmax.compute_log_softmax(self.scores)
        return problems._replace(
            scores=log_probabilities.values, value_range=log_probabilities.value_range
        )

    @cached_property
    def probabilities(self) -> BinaryScores:
        """The columns of `binary_scores`, as probabilities."""
        if not self.task.from_logits:
            return self.binary_scores
        convert = functools.partial(to_probabilities, self.task, self.backend.xp)
        scores = self.backend.map_row_blocks(convert, self.binary_scores.scores)
        return self.binary_scores._replace(scores=scores, value_range=UNIT_INTERVAL)

    def _compute_threshold_bits(self, threshold: float) -> int:
        if self.task.from_logits:
            return self.scores.compute_ceiling_bits(logit(threshold))
        return self.scores.compute_threshold_bits(threshold)

    def resolve_threshold(self, threshold: float | None) -> tuple[BinaryScores, int, bool]:
        """Return the scores, the threshold's ordered bits, and whether any score reaches it.

        The bits are clipped to those of the highest score.
        """
        effective_threshold = self.task.threshold if threshold is None else threshold
        if isinstance(effective_threshold, tuple):
            decisions = self.compute_predicted_positive(None).view(np.uint8)
            value_range = ValueRange(decisions.dtype, 0, 1)
            return self.binary_scores._replace(scores=decisions, value_range=value_range), 1, True
        threshold_bits, max_bits = (
            self._compute_threshold_bits(effective_threshold),
            self.binary_scores.value_range.max_bits,
        )
        return self.binary_scores, min(threshold_bits, max_bits), threshold_bits <= max_bits

    def compute_predicted_positive(self, threshold: float | None) -> Array:
        """Return whether each score reaches its threshold."""
        effective = self.task.threshold if threshold is None else threshold
        thresholds = effective if isinstance(effective, tuple) else (effective,)
        threshold_bits = list(map(self._compute_threshold_bits, thresholds))
        dtype, max_bits = (
            self.binary_scores.value_range.dtype,
            self.binary_scores.value_range.max_bits,
        )
        min_scores: Any = [
            ValueRange(dtype, min(bits, max_bits), max_bits).minimum for bits in threshold_bits
        ]
        is_reached: Any = [bits <= max_bits for bits in threshold_bits]
        if len(thresholds) == 1:
            min_scores, is_reached = min_scores[0], is_reached[0]
        else:
            min_scores = self.backend.to_backend_array(np.array(min_scores))
            is_reached = self.backend.to_backend_array(np.array(is_reached))
        return self.backend.map_row_blocks(
            lambda block: (block >= min_scores) & is_reached, self.binary_scores.scores
        )

    def iterate_columns(
        self, *, as_ranked: bool = False
    ) -> Iterator[tuple[Array, Array, Array | None]]:
        """Yield each column's labels as 0.0 or 1.0, its scores as float64, and its weights."""
        for column in (self.binary_scores if as_ranked else self.probabilities).split_columns(1):
            labels = (column.labels[:, 0] == column.positive_label).astype(np.float64)
            yield labels, self.backend.to_float64(column.scores[:, 0]), column.weights

    @property
    def true_classes(self) -> tuple[Array, int]:
        """Each row's class index, and the class count. Multilabel rows are all of class 0."""
        if self.task.kind == "binary":
            return self.binary_scores.labels[:, 0] == self.binary_scores.positive_label, 2
        if self.task.kind == "multiclass":
            return self.class_pairs.true_labels, len(self.task.classes)
        return self.backend.xp.zeros(len(self.binary_scores.scores), np.uint8), 1

    @cached_property
    def class_pairs(self) -> LabelPairs:
        """Each row's true and predicted class index in a multiclass task."""
        classes = self.task.classes
        if self.task.prediction_format is PredictionFormat.SCORES:
            class_indices = [self.class_scores.true_columns, self.class_scores.top_columns]
        else:
            class_indices = [
                compute_class_indices(labels, classes)
                for labels in (self.batch.true_labels, self.batch.predicted_labels)
            ]
            if class_indices[0].dtype != class_indices[1].dtype:
                class_indices = [
                    indices.astype(np.min_scalar_type(len(classes))) for indices in class_indices
                ]
        return LabelPairs(class_indices[0], class_indices[1], range(len(classes)), self.weights)


def to_probabilities(task: Task, xp: Any, ranking_scores: Array) -> Array:
    """Convert the ranking scores of `task` to probabilities."""
    if not task.from_logits:
        return ranking_scores
    return (
        xp.exp(ranking_scores) if task.kind == "multiclass" else sigmoid(xp, 1.0 * ranking_scores)
    )


def _labels_to_scores(batch: Batch, positive: Any) -> ScoreColumn:
    """Return predicted labels as scores: 1 for the class `positive`, and otherwise 0."""
    predicted = batch.predicted_labels
    values = predicted.remap_codes([int(label == positive) for label in predicted.classes])
    decisions = ScoreColumn(batch.backend, predicted.name, values)
    decisions.validate_range(ValueRange(decisions.dtype, 0, 1))
    return decisions
