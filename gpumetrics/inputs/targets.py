"""Loading of the labels and weights that all models share, and flattening of tensors to rows.

Labels may have any number of axes. Each label element becomes a row, unless it equals
`ignore_index`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import (
    IGNORED_CLASS,
    INVALID_CLASS,
    Array,
    Backend,
    ClassScoreRows,
    RowGroups,
)
from gpumetrics.backends.value_range import UNSIGNED_DTYPES, ValueRange, is_float
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch, BatchWeights
from gpumetrics.inputs.class_scores import find_one_hot_error
from gpumetrics.inputs.columns import ScoreColumn, WeightColumn, validate_columns
from gpumetrics.inputs.conversion import is_bfloat16, to_array, validate_not_column_names
from gpumetrics.inputs.data_frames import get_column_names, match_label_columns, validate_row_order
from gpumetrics.inputs.encoding import get_categories, load_values
from gpumetrics.inputs.grouping import GroupKeys, group_by_value, is_by_argument, read_groups
from gpumetrics.inputs.labels import EncodedLabels, binarize_grades
from gpumetrics.inputs.logits import LogitColumn, LogitSummary, RowField
from gpumetrics.inputs.summary import TaskOptions
from gpumetrics.messages import Message

Shape = tuple[int, ...]


def get_shape(value: Any) -> Shape:
    if (shape := getattr(value, "shape", None)) is not None:
        return tuple(shape)
    is_nested = isinstance(value, list | tuple) and len(value) > 0
    return (len(value), *get_shape(value[0])) if is_nested else ()


def infer_class_axis(
    label_shape: Shape, score_shape: Shape, class_axis: int | None, name: str
) -> int:
    """Return the class axis of scores that have one more axis than the labels."""
    candidate_axes = [
        axis
        for axis in range(len(score_shape))
        if score_shape[:axis] + score_shape[axis + 1 :] == label_shape
    ]
    if class_axis is not None:
        if (
            not -len(score_shape) <= class_axis < len(score_shape)
            or class_axis % len(score_shape) not in candidate_axes
        ):
            raise InputError(
                "class_axis_mismatch",
                "{shapes}, which does not fit {@class_axis=}{axis}.",
                shapes=_describe_shapes(label_shape, score_shape, name),
                axis=class_axis,
            )
        return class_axis % len(score_shape)
    if len(label_shape) == 1:
        return 1
    if not candidate_axes:
        raise InputError(
            "shape_mismatch",
            "{shapes}, but the scores need that shape, or one more axis for classes. If the masks "
            "differ in resolution, resize {argument} to that of {@y_true}.",
            shapes=_describe_shapes(label_shape, score_shape, name),
            argument=name,
        )
    if len(candidate_axes) > 1 and score_shape[candidate_axes[0]] > 1:
        axes = " or ".join(map(str, candidate_axes))
        raise InputError(
            "ambiguous_class_axis",
            "{shapes}, so the classes could be on axis {axes}. Pass {@class_axis}.",
            shapes=_describe_shapes(label_shape, score_shape, name),
            axes=axes,
        )
    return candidate_axes[-1]


def _describe_shapes(label_shape: Shape, score_shape: Shape, name: str) -> Message:
    return Message(
        "input_shapes",
        "{@y_true} has shape {label_shape} and {argument} has shape {score_shape}",
        label_shape=label_shape,
        argument=name,
        score_shape=score_shape,
    )


def reshape_around_axis(scores: Array, axis: int) -> Array:
    """Reshape `scores` to (outer, classes, inner). Only a sliced or permuted array is copied."""
    return scores.reshape(math.prod(scores.shape[:axis]), scores.shape[axis], -1)


def flatten_to_matrix(scores: Array, axis: int) -> Array:
    """Reshape `scores` to a row per label element and a column per class."""
    return reshape_around_axis(scores, axis).transpose(0, 2, 1).reshape(-1, scores.shape[axis])


def is_equal_to_label(labels: Array, label: int) -> Array:
    """Return `labels == label`, where the dtype of `labels` may be unable to hold `label`."""
    dtype = np.dtype(np.uint8) if labels.dtype.kind == "b" else labels.dtype
    fits = dtype.kind not in "iu" or np.iinfo(dtype).min <= label <= np.iinfo(dtype).max
    return labels == label if fits else labels != labels


def broadcast_to_rows(xp: Any, values: Array, label_shape: Shape, name: str) -> Array:
    """Broadcast `values` along the trailing axes of `label_shape`, and flatten the result."""
    if values.shape[1:2] == (1,) and values.ndim in (2, len(label_shape) + 1):
        values = values[:, 0]
    if values.shape != label_shape[: max(values.ndim, 1)]:
        raise InputError(
            "shape_mismatch",
            "The labels have shape {label_shape}, but {argument} has {shape}.",
            label_shape=label_shape,
            argument=name,
            shape=values.shape,
        )
    expanded = values.reshape(values.shape + (1,) * (len(label_shape) - values.ndim))
    return xp.broadcast_to(expanded, label_shape).reshape(-1)


class AllIgnoredError(InputError):
    """Every row has the ignored label."""


class RawInputs(NamedTuple):
    """The unvalidated arguments of one call.

    The first model's predictions determine how the labels are interpreted.
    """

    y_true: Any
    predictions: Any
    weights: Any
    name: str = "y_score"  # of the predictions

    @property
    def by_name(self) -> dict[str, Any]:
        return {"y_true": self.y_true, self.name: self.predictions, "sample_weight": self.weights}


def summarize_logits(
    backend: Backend, inputs: RawInputs, options: TaskOptions, *, can_synchronize: bool = False
) -> LogitSummary | None:
    """Reduce logits without copying them, if the metrics need only row reductions.

    Return None for other input, including probabilities. On a GPU, detecting those requires
    `can_synchronize`.
    """
    if options.logit_fields is None or get_column_names(inputs.predictions) is not None:
        return None
    label_shape, score_shape = get_shape(inputs.y_true), get_shape(inputs.predictions)
    if not label_shape or len(score_shape) != len(label_shape) + 1 or not math.prod(score_shape):
        return None
    axis = infer_class_axis(label_shape, score_shape, options.class_axis, inputs.name)
    if score_shape[axis] <= 2 or score_shape[:axis] + score_shape[axis + 1 :] != label_shape:
        return None
    true_labels, dictionary = load_values(inputs.y_true, "y_true", backend)
    if dictionary is not None or true_labels.dtype.kind not in "iu":
        return None
    scores = to_array(inputs.predictions, inputs.name, backend)
    if not is_float(scores.dtype) or scores.itemsize > 8:
        return None
    scores = reshape_around_axis(backend.to_backend_array(scores), axis)
    true_labels = backend.to_backend_array(true_labels).reshape(scores.shape[::2])
    rows = ClassScoreRows(scores, true_labels, options.ignore_index, True)
    logit_summary = LogitSummary.from_logits(backend, rows, options.logit_fields)
    can_inspect = can_synchronize or backend.xp is np
    return (
        None if can_inspect and logit_summary.matches_probabilities(backend.xp) else logit_summary
    )


class TargetLoader:
    """Loads labels and weights once, and aligns predictions and groups with their rows."""

    def __init__(
        self,
        backend: Backend,
        inputs: RawInputs,
        options: TaskOptions,
        weights_type: type[WeightColumn] = WeightColumn,
    ) -> None:
        self._backend, self._options, self._y_true = backend, options, inputs.y_true
        self._row_arguments = inputs.by_name
        self._label_column_names = (
            None if type(inputs.y_true) is np.ndarray else get_column_names(inputs.y_true)
        )
        self._shape: Shape = ()  # of the axes that are flattened into rows
        self._label_axis: int | None = None  # of a tensor of multilabel rows
        self._valid_row_indices: Array | None = None
        self._valid_mask: Array | None = None
        labels = self._drop_ignored_labels(self._load_flat_labels(inputs))
        self.labels, self._grades = (
            binarize_grades(labels) if options.may_be_grades else (labels, None)
        )
        self.weights = None
        if inputs.weights is not None:
            weights = inputs.weights
            if self._is_reshaped:
                weights = self._align_with_rows(
                    backend.to_backend_array(to_array(weights, "sample_weight", backend)),
                    "sample_weight",
                )
            self.weights = weights_type.from_argument(backend, "sample_weight", weights)

    @property
    def row_shape(self) -> Shape:
        """The axes of the labels that are flattened into rows, such as (images, height, width)."""
        return self._shape

    @property
    def total_row_count(self) -> int:
        """The number of rows, including the ignored ones."""
        return math.prod(self._shape)

    @property
    def _is_reshaped(self) -> bool:
        return len(self._shape) > 1 or self._valid_row_indices is not None

    def _load_flat_labels(self, inputs: RawInputs) -> EncodedLabels:
        backend, options = self._backend, self._options
        values, dictionary = load_values(inputs.y_true, "y_true", backend)
        if values.ndim > 1 and values.size:
            values = self._flatten_labels(backend.to_backend_array(values), dictionary, inputs)
        labels = EncodedLabels(backend, "y_true", values, dictionary, matrix=True)
        if type(inputs.y_true) is not np.ndarray:
            labels.categories = get_categories(inputs.y_true)
        self._shape = self._shape or labels.values.shape[:1]
        if options.ignore_index is not None and dictionary is not None:
            raise InputError(
                "ignore_index_with_text",
                "{@ignore_index} is a number, but the labels in {@y_true} are text.",
            )
        return labels

    def _flatten_labels(self, values: Array, dictionary: Any, inputs: RawInputs) -> Array:
        """Flatten `values` to a label per row or, for a multilabel task, to a matrix."""
        options, score_shape = self._options, get_shape(inputs.predictions)
        if values.ndim > 2 and 1 in values.shape[1:] and score_shape != values.shape:
            values = self._squeeze_label_axis(values, score_shape)
        if values.ndim > 2 and score_shape == values.shape:
            if options.task == "multilabel" and options.class_axis is None:
                raise InputError(
                    "missing_class_axis",
                    "Say with {@class_axis} which axis of {@y_true} holds the labels.",
                )
            if options.class_axis is None and options.task != "binary":
                _validate_not_one_hot(values)
            if options.class_axis is not None and options.task != "binary":
                if not -values.ndim <= options.class_axis < values.ndim:
                    raise InputError(
                        "invalid_class_axis",
                        "{@y_true} has no axis {axis}, the {@class_axis}.",
                        axis=options.class_axis,
                    )
                axis = self._label_axis = options.class_axis % values.ndim
                self._shape = values.shape[:axis] + values.shape[axis + 1 :]
                return flatten_to_matrix(values, axis)
        elif (
            values.ndim == 2
            and len(score_shape) <= 2
            and not self._are_elements_rows(values, dictionary, inputs)
        ):
            return values
        self._shape = values.shape
        return values.reshape(-1)

    def _squeeze_label_axis(self, values: Array, score_shape: Shape) -> Array:
        """Remove an axis of length 1 where the scores have their class axis, or no axis."""
        for axis in range(1, values.ndim):
            shape = values.shape[:axis] + values.shape[axis + 1 :]
            if values.shape[axis] == 1 and shape in (
                score_shape,
                score_shape[:axis] + score_shape[axis + 1 :],
            ):
                if shape != score_shape:
                    self._options = self._options._replace(class_axis=axis)
                return values.reshape(shape)
        return values

    @property
    def has_flattened_matrix(self) -> bool:
        return len(self._shape) == 2 and self._label_axis is None

    def _are_elements_rows(self, values: Array, dictionary: Any, inputs: RawInputs) -> bool:
        """Return whether each element of 2-D labels is a row, as opposed to multilabel input."""
        task, backend = self._options.task, self._backend
        if (
            task == "multilabel"
            or values.shape[1] == 1
            or get_shape(inputs.predictions) != values.shape
        ):
            return False
        if self._options.matrix_elements_are_rows:
            return True
        if task == "binary":  # Two columns may also be the two classes.
            return values.shape[1] != 2 or (
                dictionary is None and bool((values.sum(axis=1) != 1).any())
            )
        predictions, predicted_dictionary = load_values(inputs.predictions, inputs.name, backend)
        if dictionary is not None:
            return predicted_dictionary is not None
        if predictions.dtype.kind not in "iu":
            return False
        is_other = (values != 0) & (values != 1)
        if (ignore_index := self._options.ignore_index) is not None:
            is_other &= ~is_equal_to_label(values, ignore_index)
        if not is_other.any():
            true_labels = EncodedLabels(backend, "y_true", values, matrix=True)
            return task == "multiclass" and find_one_hot_error(true_labels) is not None
        return bool((values >= 0).all() or (values > 1).any())

    def _drop_ignored_labels(self, labels: EncodedLabels) -> EncodedLabels:
        if (ignore_index := self._options.ignore_index) is None:
            return labels
        values = labels.values
        if not (is_ignored := is_equal_to_label(values, ignore_index)).any():
            return labels
        is_valid = ~is_ignored if values.ndim == 1 else ~is_ignored.all(axis=1)
        row_indices = self._backend.xp.flatnonzero(is_valid)
        if not len(row_indices):
            raise AllIgnoredError(
                "all_rows_ignored",
                "Every label in {@y_true} is the ignored one, {label}.",
                label=ignore_index,
            )
        self._valid_row_indices = row_indices
        if values.ndim == 2:
            self._valid_mask = self._select_valid_rows(~is_ignored)
            values = values * ~is_ignored
        return labels.with_values(self._backend, self._select_valid_rows(values))

    def _align_with_rows(self, values: Array, name: str) -> Array:
        return self._select_valid_rows(
            broadcast_to_rows(self._backend.xp, values, self._shape, name)
        )

    def _select_valid_rows(self, values: Array) -> Array:
        if (row_indices := self._valid_row_indices) is None:
            return values
        return (
            self._backend.gather(values, row_indices)
            if values.ndim == 1
            else values.take(row_indices, axis=0)
        )

    def load_groups(self, name: str, value: Any) -> tuple[GroupKeys, RowGroups]:
        """Return the groups of the grouping argument `name`, and the group of each valid row."""
        backend = self._backend
        validate_row_order(self._row_arguments | {name: value})
        if is_by_argument(name):
            validate_not_column_names(name, value, self._shape[0])
        if not self._is_reshaped:
            return read_groups(backend, name, value, self.labels)
        shape = get_shape(value) or (len(value),)
        flat = to_array(value, name, backend).reshape(-1) if len(shape) > 1 else value
        keys, groups = read_groups(backend, name, flat, allow_missing=True)
        codes = self._align_with_rows(groups.codes.reshape(shape), name)
        indices, groups = group_by_value(
            backend, codes, ValueRange(codes.dtype, 0, len(keys.sizes) - 1)
        )
        if indices[-1] == len(keys.keys) and not is_by_argument(name):
            row = int((codes == len(keys.keys)).argmax())
            row = row if self._valid_row_indices is None else int(self._valid_row_indices[row])
            row //= self.total_row_count // shape[0]
            raise InputError(
                "missing_value",
                "{argument} has a missing value at row {row}. Fill it, or drop the row.",
                argument=name,
                row=row,
            )
        return keys.select_groups(indices)._replace(sizes=groups.sizes), groups

    def load_batch(self, name: str, predictions: Any, *, copy: bool = False) -> Batch:
        """Return the validated batch of one model's `predictions`."""
        backend, options = self._backend, self._options
        inputs = RawInputs(self._y_true, predictions, None, name)
        logit_summary = summarize_logits(backend, inputs, options, can_synchronize=True)
        if (
            logit_summary is not None
            and not (logit_summary.fields[RowField.TRUE_CLASS] == INVALID_CLASS).any()
        ):
            return self.load_summary_batch(name, logit_summary, copy=copy)
        names = None
        if type(predictions) is not np.ndarray:
            names = get_column_names(
                predictions := match_label_columns(self._label_column_names, predictions, name)
            )
        scores_type = LogitColumn if options.from_logits else ScoreColumn
        if not self._is_reshaped and options.class_axis is None:
            scores = scores_type.from_argument(backend, name, predictions, matrix=True)
        else:
            scores = self._load_flat_scores(scores_type, name, predictions)
        batch = Batch(
            self.labels,
            scores,
            self.weights,
            names,
            self._label_column_names,
            None,
            self._grades,
            self._valid_mask,
        )
        try:
            return batch.validate_inputs(copy=copy)
        except ValueError:
            self._validate_at_original_rows(scores)
            raise

    def load_summary_batch(self, name: str, logit_summary: LogitSummary, *, copy: bool) -> Batch:
        backend = self._backend
        logit_summary.validate_finite(backend.xp, name)
        valid_summary = logit_summary.select_rows(
            backend, self._valid_row_indices, self._options.logit_fields or ()
        )
        batch = Batch(
            self.labels,
            valid_summary.create_placeholder(backend, name),
            self.weights,
            logit_summary=valid_summary,
        )
        return batch.validate_inputs(copy=copy)

    def _load_flat_scores(
        self, scores_type: type[ScoreColumn], name: str, predictions: Any
    ) -> ScoreColumn:
        backend = self._backend
        values, dictionary = load_values(predictions, name, backend)
        values = backend.to_backend_array(values) if values.dtype.kind in "biufV" else values
        if self._label_axis is not None:
            values = flatten_to_matrix(values, self._label_axis)
        elif values.shape == self._shape:
            values = values.reshape(-1)
        elif values.size and values.ndim:
            axis = infer_class_axis(self._shape, values.shape, self._options.class_axis, name)
            values = flatten_to_matrix(values, axis)
        if len(values) != (row_count := self.total_row_count):
            raise InputError(
                "row_count_mismatch",
                "{@y_true} has {row_count:,} rows, but {argument} has {score_count:,}.",
                row_count=row_count,
                argument=name,
                score_count=len(values),
            )
        values = self._select_valid_rows(values)
        if (valid_mask := self._valid_mask) is not None and values.shape == valid_mask.shape:
            # An ignored element gets the score of a valid one, which preserves the value range.
            values = _fill_ignored_elements(backend, values, valid_mask)
        if dictionary is not None:  # Some dictionary entries may no longer occur.
            used_codes, groups = group_by_value(
                backend, values, backend.compute_value_ranges(values)[0]
            )
            values, dictionary = groups.codes, dictionary[used_codes]
        return scores_type(backend, name, values, dictionary, matrix=True)

    def _validate_at_original_rows(self, scores: ScoreColumn) -> None:
        """Raise for an invalid value, with its row index from before ignored rows were dropped."""
        if (row_indices := self._valid_row_indices) is None:
            return
        for column in filter(None, (self.labels, scores, self.weights)):
            if not column.is_validated and column.dictionary is None:
                all_values = self._backend.xp.zeros(
                    (self.total_row_count, *column.values.shape[1:])
                )
                all_values[row_indices] = column.to_float64()
                validate_columns(column.with_values(self._backend, all_values))


def _fill_ignored_elements(backend: Backend, scores: Array, valid_mask: Array) -> Array:
    """Select bit patterns, because `cupy.where` would promote bfloat16 to float32."""
    bits = scores.view(UNSIGNED_DTYPES[scores.itemsize]) if is_bfloat16(scores.dtype) else scores
    filler = bits.reshape(-1)[int(valid_mask.argmax())]
    return backend.xp.where(valid_mask, bits, filler).view(scores.dtype)


def _validate_not_one_hot(labels: Array) -> None:
    total = int((labels != 0).sum())  # A sum in a 16-bit float type would be inexact.
    for axis, length in enumerate(labels.shape[1:], start=1):
        if length > 1 and total * length == labels.size and (labels.sum(axis) == 1).all():
            raise InputError(
                "one_hot_tensor",
                "{@y_true} is one-hot along axis {axis}. If that holds the classes, pass "
                "{@class_axis=}{axis} and task='multiclass'. For one binary mask, pass "
                "task='binary'.",
                axis=axis,
            )


def read_batch(
    backend: Backend, inputs: RawInputs, options: TaskOptions, *, copy: bool
) -> tuple[Batch, TargetLoader]:
    """Return one validated batch of a stream, and the loader of its labels."""
    if type(inputs.y_true) is not np.ndarray or type(inputs.predictions) is not np.ndarray:
        validate_row_order(inputs.by_name)
    if isinstance(logit_summary := inputs.predictions, LogitSummary):
        if (is_invalid := logit_summary.fields[RowField.TRUE_CLASS] == INVALID_CLASS).any():
            raise InputError(
                "label_out_of_range",
                "{@y_true} has a label at row {row} that is neither one of the {class_count:,} "
                "classes from 0 nor {@ignore_index}. For others, pass labels.",
                row=int(is_invalid.argmax()),
                class_count=logit_summary.class_count,
            )
        options = options._replace(ignore_index=IGNORED_CLASS)
        loader = TargetLoader(
            backend,
            inputs._replace(y_true=logit_summary.fields[RowField.TRUE_CLASS]),
            options,
            BatchWeights,
        )
        return loader.load_summary_batch(inputs.name, logit_summary, copy=False), loader
    loader = TargetLoader(backend, inputs, options, BatchWeights)
    return loader.load_batch(inputs.name, inputs.predictions, copy=copy), loader
