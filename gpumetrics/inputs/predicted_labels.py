"""Confusion counts of predicted labels: class labels, or dense or sparse indicator matrices."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from gpumetrics.backends.cpu.threads import get_host_memory_limit
from gpumetrics.backends.interop import get_library_name
from gpumetrics.backends.protocol import (
    Array,
    Backend,
    BinaryScores,
    HostArray,
    LabelPairs,
    to_host,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import (
    WeightColumn,
    load_optional_weights,
    validate_columns,
    validate_equal_lengths,
)
from gpumetrics.inputs.data_frames import align_column_order
from gpumetrics.inputs.labels import (
    EncodedLabels,
    apply_lookup_table,
    compute_sorted_distinct,
    is_narrow_range,
    select_integer_dtype,
    to_label_array,
)
from gpumetrics.utils.formatting import format_list

# The kernels index the matrix elements with 32 bits.
MAX_MATRIX_CLASSES = 65_534
_ELEMENT_BYTES = 8

# Most labels are small non-negative integers. A speculative count assumes this range and verifies
# it in the same pass, so the rows are read only once.
_SPECULATIVE_CLASSES = range(100)
_MIN_SPECULATIVE_ROWS = 1 << 15


class EncodedLabelPairs:
    """True and predicted labels, encoded as indices into the sorted `candidates`.

    Not every candidate occurs. Weighted counts are sums of scaled weights.
    """

    def __init__(
        self, true_labels: EncodedLabels, predicted: EncodedLabels, weights: WeightColumn | None
    ) -> None:
        self.backend = true_labels.backend
        self.true_labels, self.predicted_labels, self.weights = true_labels, predicted, weights
        validate_equal_lengths(true_labels, predicted)
        self._matrix = None
        if _should_count_speculatively(true_labels, predicted, weights):
            speculative_classes = (
                range(2) if true_labels.dtype.kind == "b" else _SPECULATIVE_CLASSES
            )
            self._pairs = LabelPairs(true_labels.values, predicted.values, speculative_classes)
            self.candidates: HostArray = np.arange(len(speculative_classes))
            self._matrix = self.backend.count_label_pairs(self._pairs)
        if self._matrix is None:
            validate_columns(true_labels, predicted, weights)
            pairs, self.candidates = _align_labels(true_labels, predicted)
            self._pairs = pairs._replace(weights=None if weights is None else weights.to_scaled())

    @cached_property
    def class_counts(self) -> HostArray:
        """An array with the rows tp, fn and fp, and a column per candidate."""
        if len(self.candidates) > len(_SPECULATIVE_CLASSES):
            return self.backend.count_class_outcomes(self._pairs)
        errors = to_host(self._get_full_matrix()).copy()
        tp = errors.diagonal().copy()
        np.fill_diagonal(errors, 0)
        return np.array([tp, errors.sum(axis=1), errors.sum(axis=0)])

    @cached_property
    def occurrences(self) -> HostArray:
        """Two masks over the candidates: true in some row, and predicted in some row.

        Rows with zero weight count too.
        """
        if self.weights is not None and self.weights.has_zeros:
            tp, fn, fp = self.backend.count_class_outcomes(self._pairs._replace(weights=None))
        elif self._matrix is not None:
            return np.array([to_host(self._matrix.any(axis=axis)) for axis in (1, 0)])
        else:
            tp, fn, fp = self.class_counts
        return np.array([tp + fn > 0, tp + fp > 0])

    @cached_property
    def present_indices(self) -> HostArray:
        """The indices of the classes that occur."""
        if isinstance(self._matrix, np.ndarray) and self._matrix.diagonal().all():
            return np.arange(len(self.candidates))
        return np.flatnonzero(self.occurrences.any(axis=0))

    @property
    def classes(self) -> list[Any]:
        """The labels that occur, with the type of the input."""
        labels = self.candidates[self.present_indices]
        kinds = {self.true_labels.dtype.kind, self.predicted_labels.dtype.kind}
        is_bool = self.true_labels.dtype.kind == "b" and set(labels.tolist()) <= {0, 1}
        input_dtype = bool if is_bool else float if "f" in kinds else labels.dtype
        return list(labels.astype(input_dtype).tolist())

    def find_class_indices(self, labels: Any) -> HostArray:
        """Return the class index of each of `labels`, or -1 if it is not a candidate."""
        requested = to_label_array(labels)
        if (requested.dtype.kind in "US") != (self.candidates.dtype.kind in "US"):
            raise InputError(
                "label_type_mismatch",
                "labels ({labels}) and {@y_true} ({classes}) must both be text, or both be "
                "numbers.",
                labels=format_list(requested.tolist()),
                classes=format_list(self.classes),
            )
        if requested.dtype.kind in "iu" and np.array_equal(
            requested.astype(self.candidates.dtype), requested
        ):
            requested = requested.astype(self.candidates.dtype)  # Avoids promotion to float64.
        indices = np.minimum(self.candidates.searchsorted(requested), len(self.candidates) - 1)
        return np.where(self.candidates[indices] == requested, indices, -1)

    def compute_confusion_matrix(self, class_indices: HostArray | None = None) -> Array:
        """Return the confusion matrix of `class_indices`, by default of the classes that occur."""
        candidate_count, row_count = len(self.candidates), len(self._pairs.true_labels)
        if candidate_count <= len(_SPECULATIVE_CLASSES) or candidate_count**2 <= row_count:
            full_matrix = self._get_full_matrix()
            class_indices = self.present_indices if class_indices is None else class_indices
            if (
                len(class_indices) == candidate_count
                and (class_indices == np.arange(candidate_count)).all()
            ):
                return full_matrix
            return _select_submatrix(to_host(full_matrix), class_indices)

        class_indices = self.present_indices if class_indices is None else class_indices
        size = _validate_matrix_size(len(class_indices))
        if size == candidate_count and (class_indices == np.arange(candidate_count)).all():
            return self._get_full_matrix()
        # The excluded classes get one more row and column, which are dropped.
        pairs = self.remap_pairs(class_indices)._replace(
            classes=range(size + (class_indices is not self.present_indices))
        )
        matrix: Array = self.backend.count_label_pairs(pairs)
        return matrix if len(matrix) == size else matrix[:size, :size].copy()

    def remap_pairs(self, class_indices: HostArray) -> LabelPairs:
        """Return the label pairs with `class_indices` renumbered from 0.

        Every other class gets the index `len(class_indices)`.
        """
        pairs, size = self._pairs._replace(classes=range(len(class_indices))), len(class_indices)
        low = self._pairs.classes.start
        if (
            low == 0
            and np.array_equal(class_indices, self.present_indices)
            and class_indices[-1] == size - 1
        ):
            return pairs
        renumbering = np.full(len(self.candidates) + 1, size, np.min_scalar_type(size))
        renumbering[class_indices] = np.arange(size)
        true_labels, predicted = (
            apply_lookup_table(self.backend, renumbering, column, low) for column in pairs[:2]
        )
        return pairs._replace(true_labels=true_labels, predicted_labels=predicted)

    def _get_full_matrix(self) -> Array:
        if self._matrix is None:
            self._matrix = self.backend.count_label_pairs(self._pairs)
        return self._matrix


def _should_count_speculatively(
    true_labels: EncodedLabels, predicted: EncodedLabels, weights: WeightColumn | None
) -> bool:
    return (
        len(true_labels.values) >= _MIN_SPECULATIVE_ROWS
        and weights is None
        and true_labels.dictionary is None
        and predicted.dictionary is None
        and true_labels.values.dtype == predicted.values.dtype
        and true_labels.values.dtype.kind != "f"
    )


def _align_labels(
    true_labels: EncodedLabels, predicted: EncodedLabels
) -> tuple[LabelPairs, HostArray]:
    """Return both label arrays in one dtype over one narrow range, and each code's label."""
    backend, columns = true_labels.backend, (true_labels, predicted)
    if true_labels.dictionary is not None and predicted.dictionary is not None:
        dictionary = np.union1d(true_labels.dictionary, predicted.dictionary)
        dtype = np.min_scalar_type(len(dictionary))
        codes = [
            column.values
            if len(column_dictionary) == len(dictionary)
            else backend.to_backend_array(
                dictionary.searchsorted(column_dictionary).astype(dtype)
            ).take(column.values)
            for column, column_dictionary in (
                (true_labels, true_labels.dictionary),
                (predicted, predicted.dictionary),
            )
        ]
        return LabelPairs(codes[0], codes[1], range(len(dictionary))), dictionary
    if true_labels.dictionary is not None or predicted.dictionary is not None:
        raise InputError(
            "label_type_mismatch",
            "{true_argument} ({true_classes}) and {predicted_argument} ({predicted_classes}) must "
            "both be text, or both be numbers.",
            true_argument=true_labels.name,
            true_classes=format_list(true_labels.classes),
            predicted_argument=predicted.name,
            predicted_classes=format_list(predicted.classes),
        )

    low, high = (
        min(column.value_range.min_bits for column in columns),
        max(column.value_range.max_bits for column in columns),
    )
    codes = [column.values for column in columns]
    names = f"{true_labels.name} and {predicted.name}"
    if codes[0].dtype != codes[1].dtype:
        codes = [
            values.astype(select_integer_dtype(low, high, names), copy=False) for values in codes
        ]
    if is_narrow_range(low, high, len(codes[0])):
        candidates = np.arange(low, high + 1, dtype=np.int64 if high < 2**63 else np.uint64)
        return LabelPairs(codes[0], codes[1], range(low, high + 1)), candidates
    xp = backend.xp
    distinct = compute_sorted_distinct(
        xp, xp.concatenate([compute_sorted_distinct(xp, column) for column in codes])
    )
    codes = [
        backend.map_row_blocks(lambda rows: xp.searchsorted(distinct, rows), column)
        for column in codes
    ]
    return LabelPairs(codes[0], codes[1], range(len(distinct))), to_host(distinct)


def _select_submatrix(matrix: HostArray, class_indices: HostArray) -> HostArray:
    _validate_matrix_size(len(class_indices))
    selected: HostArray = matrix.take(class_indices, axis=0).take(class_indices, axis=1)
    selected[class_indices < 0] = selected[:, class_indices < 0] = 0
    return selected


def _validate_matrix_size(class_count: int) -> int:
    # Normalizing or weighting the matrix takes a second matrix.
    max_class_count = int(
        min(MAX_MATRIX_CLASSES, (get_host_memory_limit() / (2 * _ELEMENT_BYTES)) ** 0.5)
    )
    if class_count > max_class_count:
        raise InputError(
            "confusion_matrix_too_large",
            "A confusion matrix of {class_count:,} classes would take {gigabytes:,.1f} GB. On "
            "this machine it may have {max_class_count:,} classes. Choose some with labels, or "
            "use per-class scores such as f1_score.",
            class_count=class_count,
            gigabytes=class_count**2 * _ELEMENT_BYTES / 1e9,
            max_class_count=max_class_count,
        )
    return class_count


class IndicatorMatrices(ABC):
    """True and predicted multilabel indicator matrices.

    Each table of counts has the rows tp, fn, fp and tn.
    """

    def __init__(
        self, backend: Backend, true_labels: Any, predicted: Any, weights: WeightColumn | None
    ) -> None:
        if true_labels.shape != predicted.shape:
            raise InputError(
                "shape_mismatch",
                "y_true has shape {true_shape}, but y_pred has shape {predicted_shape}. Both must "
                "be labels, or both matrices of 0 and 1 with a column for each label.",
                true_shape=true_labels.shape,
                predicted_shape=predicted.shape,
            )
        self.backend, self.true_labels, self.predicted_labels, self.weights = (
            backend,
            true_labels,
            predicted,
            weights,
        )

    def get_column_indices(self, labels: Any) -> HostArray:
        column_count = self.true_labels.shape[1]
        columns = np.arange(column_count) if labels is None else to_label_array(labels)
        if columns.dtype.kind not in "iu" or columns.min() < 0 or columns.max() >= column_count:
            raise InputError(
                "invalid_label_columns",
                "For multilabel input, labels must be column numbers below {column_count}.",
                column_count=column_count,
            )
        return columns

    def get_host_weights(self) -> HostArray | None:
        return None if self.weights is None else to_host(self.weights.to_scaled())

    @abstractmethod
    def count_by_label(self) -> HostArray:
        """Return the confusion counts of each column, as sums of scaled weights."""

    def count_by_row(self, labels: Any = None) -> HostArray:
        """Return the unweighted confusion counts of each row, over `labels` or all columns."""
        true_labels, predicted = self.true_labels, self.predicted_labels
        if labels is not None:
            columns = self.get_column_indices(labels)
            true_labels, predicted = true_labels[:, columns], predicted[:, columns]
        tp, true_counts, predicted_counts = self._count_row_labels(true_labels, predicted)
        return np.array(
            [
                tp,
                true_counts - tp,
                predicted_counts - tp,
                true_labels.shape[1] - true_counts - predicted_counts + tp,
            ]
        )

    @abstractmethod
    def _count_row_labels(self, true_labels: Any, predicted: Any) -> HostArray:
        """Return three arrays: each row's count of correct, true and predicted labels."""


class DenseIndicatorMatrices(IndicatorMatrices):
    def __init__(
        self, true_labels: EncodedLabels, predicted: EncodedLabels, weights: WeightColumn | None
    ) -> None:
        super().__init__(true_labels.backend, true_labels.values, predicted.values, weights)
        validate_columns(true_labels, predicted, weights)
        true_labels.validate_indicators()
        predicted.validate_indicators()
        self.true_labels, self.predicted_labels, self._value_range = (
            true_labels.values,
            predicted.values,
            predicted.value_range,
        )

    def count_by_label(self) -> HostArray:
        weights = None if self.weights is None else self.weights.to_scaled()
        binary_scores = BinaryScores(
            self.predicted_labels, self._value_range, self.true_labels, 1, weights=weights
        )
        return np.asarray(
            self.backend.count_binary_confusion(binary_scores, 1).reshape(-1, 4).T[::-1]
        )

    def _count_row_labels(self, true_labels: Any, predicted: Any) -> HostArray:
        xp = self.backend.xp

        def count_block(true_labels: Any, predicted: Any) -> Any:
            masks = (true_labels != 0) & (predicted != 0), true_labels, predicted
            return xp.stack([mask.sum(axis=1, dtype=np.int64) for mask in masks], axis=1)

        return to_host(self.backend.map_row_blocks(count_block, true_labels, predicted)).T


class SparseIndicatorMatrices(IndicatorMatrices):
    """SciPy sparse matrices, counted on the host in time and memory linear in their nonzeros."""

    def count_by_label(self) -> HostArray:
        weights = self.get_host_weights()
        row_weights = np.ones(self.true_labels.shape[0], np.int64) if weights is None else weights
        intersection = self.true_labels.multiply(self.predicted_labels)
        tp, fn, fp = (
            matrix.T @ row_weights
            for matrix in (
                intersection,
                self.true_labels - intersection,
                self.predicted_labels - intersection,
            )
        )
        return np.array([tp, fn, fp, np.maximum(row_weights.sum() - tp - fn - fp, 0)])

    def _count_row_labels(self, true_labels: Any, predicted: Any) -> HostArray:
        ones = np.ones(true_labels.shape[1], np.int64)
        return np.array(
            [matrix @ ones for matrix in (true_labels.multiply(predicted), true_labels, predicted)]
        )


def load_labels_or_indicators(
    backend: Backend, y_true: Any, y_pred: Any, sample_weight: Any
) -> EncodedLabelPairs | IndicatorMatrices:
    """Load predicted class labels or, for 2-D input, indicator matrices."""
    weights = load_optional_weights(backend, sample_weight)
    arguments = {"y_true": y_true, "y_pred": align_column_order(y_true, y_pred)}
    sparse = [value for value in arguments.values() if get_library_name(value) == "scipy"]
    if sparse and sparse[0].shape[1:] > (1,):
        matrices = [
            _to_sparse_indicators(backend, name, value, type(sparse[0].tocsr()))
            for name, value in arguments.items()
        ]
        if weights is not None:
            validate_columns(EncodedLabels(backend, "y_true", np.diff(matrices[0].indptr)), weights)
        return SparseIndicatorMatrices(backend, matrices[0], matrices[1], weights)
    true_labels, predicted = (
        EncodedLabels.from_argument(backend, name, value, matrix=True)
        for name, value in arguments.items()
    )
    if true_labels.values.ndim == predicted.values.ndim == 1:
        return EncodedLabelPairs(true_labels, predicted, weights)
    return DenseIndicatorMatrices(true_labels, predicted, weights)


def load_label_pairs(
    backend: Backend,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    names: tuple[str, str] = ("y_true", "y_pred"),
) -> EncodedLabelPairs:
    """Load predicted class labels, for a metric that has no multilabel form."""
    true_labels, predicted = (
        EncodedLabels.from_argument(backend, names[0], y_true),
        EncodedLabels.from_argument(backend, names[1], y_pred),
    )
    return EncodedLabelPairs(true_labels, predicted, load_optional_weights(backend, sample_weight))


def _to_sparse_indicators(backend: Backend, name: str, value: Any, csr_type: type) -> Any:
    if get_library_name(value) != "scipy":
        labels = EncodedLabels.from_argument(backend, name, value, matrix=True)
        validate_columns(labels)
        labels.validate_indicators()
        return csr_type(to_host(labels.values).reshape(len(labels.values), -1), dtype=np.int8)
    if not value.shape[0]:
        raise InputError("empty_input", "{argument} has no rows.", argument=name)
    matrix = csr_type(value, copy=True)
    matrix.sum_duplicates()
    if (is_invalid := (matrix.data != 0) & (matrix.data != 1)).any():
        first = is_invalid.argmax()
        row = matrix.indptr.searchsorted(first, "right") - 1
        raise InputError(
            "not_indicator_matrix",
            "{argument} must hold only 0 and 1, but has {value} at row {row}.",
            argument=name,
            value=matrix.data[first],
            row=int(row),
        )
    return matrix.astype(np.int8)
