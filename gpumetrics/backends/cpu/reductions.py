"""Reductions on the host: the value range of an array, and reductions over a class axis."""

import functools
from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpumetrics.backends.cpu.threads import (
    BLOCK_SIZE,
    parallel_map,
    split_into_blocks,
    split_into_tiles,
)
from gpumetrics.backends.protocol import IGNORED_CLASS, INVALID_CLASS, ClassScoreRows, HostArray
from gpumetrics.backends.value_range import (
    SIGNED_DTYPES,
    UNSIGNED_DTYPES,
    ValueRange,
    get_sign_mask,
    is_float,
)


def compute_value_range(array: HostArray) -> ValueRange:
    if array.size <= BLOCK_SIZE:
        return _compute_block_range(array)
    if array.ndim == 1:
        chunks = [
            array[rows] for rows in split_into_blocks(len(array), 8 * BLOCK_SIZE // array.itemsize)
        ]
    else:
        chunks = [array[tile] for tile in split_into_tiles(array)]
    return functools.reduce(ValueRange.merge, parallel_map(_compute_block_range, chunks))


def _compute_block_range(block: HostArray) -> ValueRange:
    values = block.ravel("K")
    dtype = values.dtype
    if not is_float(dtype):
        integers = values.view(np.uint8) if dtype.kind == "b" else values
        return ValueRange(dtype, find_minimum(integers), find_maximum(integers))

    # As a bit pattern, NaN is an ordinary extreme, and float16 reductions are vectorized.
    bits, sign = values.view(UNSIGNED_DTYPES[dtype.itemsize]), get_sign_mask(dtype)
    min_bits, max_bits = find_minimum(bits), find_maximum(bits)
    min_magnitude_bits = min_bits
    if min_bits == 0 or max_bits >= sign:
        # The shift drops the sign, and the subtraction wraps zero around to the maximum.
        doubled = bits << 1
        doubled -= 1
        min_magnitude_bits = (find_minimum(doubled) + 1) // 2 % sign
    if max_bits >= sign:
        signed_max_bits = (
            sign - min_bits
            if min_bits >= sign
            else find_maximum(bits.view(SIGNED_DTYPES[dtype.itemsize]))
        )
        min_bits, max_bits = sign - max_bits, signed_max_bits
    # In most input, one of these samples has its lowest bit set, which saves a reduction.
    used_bits = (min_bits | max_bits | bits.item(0) | bits.item(-1) | bits.item(len(bits) // 2)) & 1
    used_bits = used_bits or int(np.bitwise_or.reduce(bits)) | sign
    value_range = ValueRange(
        dtype, min_bits, max_bits, min_magnitude_bits, False, used_bits & -used_bits
    )
    if values.item(0).is_integer() and value_range.is_finite and (np.floor(values) == values).all():
        return value_range._replace(is_integral=True)
    return value_range


# argmin and argmax are as fast as min and max, and cost a quarter as much to call.
def find_minimum(values: HostArray) -> int:
    return int(values.item(values.argmin()))


def find_maximum(values: HostArray) -> int:
    return int(values.item(values.argmax()))


class CpuRowReductions:
    """The `RowReductions` of host arrays. Each is computed on first access."""

    top_score_propagates_nan = True

    def __init__(self, rows: ClassScoreRows) -> None:
        self._rows = rows
        self._outer_size, self._class_count, self._inner_size = rows.scores.shape

    @cached_property
    def true_class(self) -> HostArray:
        if self._rows.true_labels is None:
            return np.zeros(self._outer_size * self._inner_size, np.int32)
        labels = self._rows.true_labels.ravel()
        labels = labels.view(np.uint8) if labels.dtype.kind == "b" else labels
        classes: HostArray = labels.astype(np.int32)
        if find_maximum(labels) >= self._class_count or find_minimum(labels) < 0:
            classes[(labels < 0) | (labels >= self._class_count)] = INVALID_CLASS
        if self._rows.ignored_label is not None:
            classes[labels == self._rows.ignored_label] = IGNORED_CLASS
        return classes

    @cached_property
    def top_class(self) -> HostArray:
        reverse_indices = np.arange(
            self._class_count, 0, -1, dtype=np.min_scalar_type(self._class_count)
        )

        def find_top_class(scores: HostArray, top_scores: HostArray) -> HostArray:
            if scores.ndim == 2:
                return np.asarray(scores.argmax(axis=1).astype(np.int32))
            # Over any axis but the last, argmax is many times slower than max.
            top_scores[:] = top_score = scores.max(axis=1, keepdims=True)
            from_end = ((scores == top_score).view(np.uint8) * reverse_indices[:, None]).max(axis=1)
            return np.asarray(self._class_count - from_end.astype(np.int32))

        self._top_scores = np.empty(self._outer_size * self._inner_size)
        classes = self._map_row_blocks(find_top_class, self._top_scores)
        if self._excluded_rows is not None:
            classes[self._excluded_rows] = self.true_class[self._excluded_rows]
        return classes

    @cached_property
    def classes_ahead(self) -> HostArray:
        def count_block(
            scores: HostArray, true_score: HostArray, true_class: HostArray
        ) -> HostArray:
            ahead_count = _count_over_classes(scores > true_score)
            is_tied = scores == true_score
            if np.count_nonzero(is_tied) > true_score.size:
                classes = np.arange(self._class_count, dtype=np.int32).reshape(
                    -1, *[1] * (scores.ndim - 2)
                )
                ahead_count += _count_over_classes(
                    is_tied
                    & (
                        classes > true_class
                        if self._rows.prefer_last_on_tie
                        else classes < true_class
                    )
                )
            return ahead_count

        return self._map_row_blocks(count_block, self._true_class_scores, self.true_class)

    @cached_property
    def true_score(self) -> HostArray:
        return self._to_float64_result(self._true_class_scores)

    @cached_property
    def top_score(self) -> HostArray:
        if self._inner_size == 1:  # On the last axis argmax is faster, and stops at a NaN.
            return self._to_float64_result(self._gather_scores(self.top_class))
        self.top_class  # noqa: B018  Computing it fills `_top_scores`.
        return self._zero_excluded_rows(self._top_scores)

    @cached_property
    def lowest_score(self) -> HostArray:
        return self._to_float64_result(self._map_row_blocks(lambda scores: scores.min(axis=1)))

    @cached_property
    def score_sum(self) -> HostArray:
        return self._sum_over_classes(lambda terms: np.einsum("ij...->i...", terms))

    @cached_property
    def sum_of_squares(self) -> HostArray:
        return self._sum_over_classes(lambda terms: np.einsum("ij...,ij...->i...", terms, terms))

    @cached_property
    def _true_class_scores(self) -> HostArray:
        return self._gather_scores(self.true_class)

    @cached_property
    def _excluded_rows(self) -> HostArray | None:
        """The indices of the rows with an ignored or invalid label, or None if there are none."""
        if self._rows.true_labels is None or find_minimum(self.true_class) >= 0:
            return None
        return np.flatnonzero(self.true_class < 0)

    def _sum_over_classes(self, sum_terms: Callable[[HostArray], HostArray]) -> HostArray:
        if not self._rows.are_logits:
            return self._map_row_blocks(
                lambda scores: sum_terms(scores.astype(np.float64, copy=False))
            )
        return self._map_row_blocks(
            lambda scores, top_score: sum_terms(np.exp(terms := scores - top_score, out=terms)),
            self.top_score,
        )

    def _gather_scores(self, classes: HostArray) -> HostArray:
        indices = np.minimum(classes, self._class_count - 1, dtype=np.intp).reshape(
            self._outer_size, -1
        )
        indices = indices if self._excluded_rows is None else np.maximum(indices, 0)
        outer, inner = np.arange(self._outer_size)[:, None], np.arange(self._inner_size)
        if self._inner_size == 1:
            return _upcast_half_precision(self._rows.scores[outer[:, 0], indices[:, 0], 0])
        return _upcast_half_precision(self._rows.scores[outer, indices, inner].ravel())

    def _to_float64_result(self, scores: HostArray) -> HostArray:
        return self._zero_excluded_rows(scores.astype(np.float64))

    def _zero_excluded_rows(self, values: HostArray) -> HostArray:
        if self._excluded_rows is not None:
            values[self._excluded_rows] = 0
        return values

    def _map_row_blocks(
        self, function: Callable[..., HostArray], *row_arrays: HostArray
    ) -> HostArray:
        """Concatenate `function` over blocks of rows. An inner axis of length 1 is dropped."""
        size = max(1, 4 * BLOCK_SIZE // self._class_count)
        arrays = [
            self._rows.scores,
            *(values.reshape(self._outer_size, 1, self._inner_size) for values in row_arrays),
        ]
        inner_slices: list[slice] | list[int] = (
            [0] if self._inner_size == 1 else split_into_blocks(self._inner_size, size)
        )
        outer_slices = split_into_blocks(self._outer_size, max(1, size // self._inner_size))

        def apply_to_block(index: tuple[slice, slice | int]) -> HostArray:
            scores, *row_values = (array[index[0], :, index[1]] for array in arrays)
            with np.errstate(all="ignore"):  # The scores are not validated yet.
                return function(_upcast_half_precision(scores), *row_values).ravel()

        results = parallel_map(
            apply_to_block, [(outer, inner) for outer in outer_slices for inner in inner_slices]
        )
        return self._zero_excluded_rows(
            results[0] if len(results) == 1 else np.concatenate(results)
        )


def _count_over_classes(mask: HostArray) -> HostArray:
    """Count true values along the class axis. A narrow dtype is several times faster."""
    count_dtype = np.min_scalar_type(mask.shape[1])
    return np.asarray(mask.view(np.uint8).sum(axis=1, dtype=count_dtype).astype(np.int32))


def _upcast_half_precision(scores: HostArray) -> HostArray:
    """Return 16-bit floats as float32, since NumPy does not vectorize their loops."""
    return scores.astype(np.float32) if scores.itemsize == 2 and is_float(scores.dtype) else scores
