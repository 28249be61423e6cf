"""The `Backend` and `Ranking` protocols, and the types that their primitives exchange.

A *weighted count* is an int64 row count for unweighted rows, and otherwise a float64 sum of
weights. A *segment* is one group of rows in one column of scores; classes, labels and models are
all columns. Results by segment have the shape (columns, groups). With `Resamples`, they are float64
of shape (columns, resamples * groups), with the groups of a resample adjacent.

A metric is a formula over sums. A row's *influence* on it is the row's weight, times the formula's
gradient, times the derivative of each sum by that weight. The caller passes gradients of shape
(metrics, columns, groups, 2, sums), whose axis of length 2 is negative, then positive.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.value_range import ValueRange
from gpumetrics.exceptions import InputError

type Array = Any  # a NumPy or CuPy array
type HostArray = NDArray[Any]

# Up to this row count, twice the number of positive-negative pairs fits an int64.
MAX_ROWS = 2**32 - 1
# Up to this row count, a placement value fits a uint32.
MAX_PLACEMENT_ROWS = 2**31 - 1
# The kernels index the elements of a result with 32 bits.
MAX_INFLUENCE_ELEMENTS = 2**32 - 1
# Shifts the steps of `RankingSums.curve_samples`, so that no simple fraction lies on a boundary.
CURVE_STEP_OFFSET = 0.318
# Sentinel class indices: the row has the ignored label, or a label that is not a class.
IGNORED_CLASS, INVALID_CLASS = -1, -2
# The value of the `RankingSums` fields that were not requested.
NOT_COMPUTED = np.zeros((0, 0))
_INITIAL_ELEMENT_COUNT = 1 << 16


def to_host(array: Array) -> HostArray:
    """Return `array` in host memory. For a device array, this synchronizes its stream."""
    host_array: HostArray = array if isinstance(array, np.ndarray) else array.get()
    return host_array


class LabelPairs(NamedTuple):
    """True and predicted integer labels of one dtype. Each value in `classes` is a class."""

    true_labels: Array
    predicted_labels: Array
    classes: range
    weights: Array | None = None


class RowGroups(NamedTuple):
    """A partition of the rows. `build_ranking` requires non-empty groups and exact `sizes`."""

    codes: Array  # uint32, contiguous
    sizes: HostArray


class BinaryScores(NamedTuple):
    """Columns of finite scores for the same rows, each defining a binary problem.

    A row is positive where its label equals `positive_label` or, with `one_vs_rest`,
    `positive_label` plus the column index.
    """

    scores: Array  # (rows, columns)
    value_range: ValueRange  # bounds all the scores
    labels: Array  # integers, (rows, 1) or (rows, columns)
    positive_label: int
    one_vs_rest: bool = False
    weights: Array | None = None  # float64, by row; or by element, before `split_columns`
    groups: RowGroups | None = None

    @property
    def group_count(self) -> int:
        return 1 if self.groups is None else len(self.groups.sizes)

    @property
    def has_element_weights(self) -> bool:
        return self.weights is not None and self.weights.ndim == 2

    def split_by_weight_column(self) -> Iterator[tuple[slice, "BinaryScores"]]:
        """Yield (columns, scores) once for all columns, or per column if the weights are 2-D."""
        if not self.has_element_weights:
            return iter([(slice(None), self)])
        return (
            (slice(index, index + 1), column) for index, column in enumerate(self.split_columns(1))
        )

    def compute_segment_offsets(self) -> HostArray:
        """Return the start of each segment in segment order, followed by the total length."""
        row_count, column_count = self.scores.shape
        if self.groups is None:
            return np.arange(0, row_count * column_count + 1, row_count)
        return np.concatenate([[0], np.tile(self.groups.sizes, column_count).cumsum()])

    def split_columns(self, max_elements: int) -> Iterator["BinaryScores"]:
        """Yield batches of consecutive columns, each with about `max_elements` scores."""
        row_count, column_count = self.scores.shape
        width = 1 if self.has_element_weights else max(1, max_elements // row_count)
        for start in range(0, column_count, width):
            columns = slice(start, start + width)
            yield self._replace(
                scores=self.scores[:, columns],
                labels=self.labels[:, columns] if self.labels.shape[1] > 1 else self.labels,
                positive_label=self.positive_label + start * self.one_vs_rest,
                weights=self.weights[:, start] if self.has_element_weights else self.weights,  # type: ignore[index]
            )


class ClassScoreRows(NamedTuple):
    """Scores with a class axis. Each (outer, inner) index is a row, in row-major order.

    For a 2-D matrix, the inner axis has length 1.
    """

    scores: Any  # (outer, classes, inner), with any strides
    true_labels: Any = None  # (outer, inner) class indices; None means all zeros
    ignored_label: int | None = None
    are_logits: bool = False
    prefer_last_on_tie: bool = False  # whether a later class outranks the true class on a tie


class RowReductions(Protocol):
    """Reductions over the class axis, with one value per row.

    Rows whose `true_class` is `IGNORED_CLASS` or `INVALID_CLASS` have that sentinel as `top_class`
    too, and 0 elsewhere. A NaN in a row propagates to `top_score` or `lowest_score`, and leaves the
    row's other values undefined.
    """

    @property
    def top_score_propagates_nan(self) -> bool:
        """Whether `top_score` alone detects every NaN, without `lowest_score`."""

    @property
    def true_class(self) -> Any:
        """The index of the true class, as int32."""

    @property
    def top_class(self) -> Any:
        """The argmax of the scores, as int32. On a tie it is the first index."""

    @property
    def classes_ahead(self) -> Any:
        """The number of classes that outrank the true class, as int32."""

    @property
    def true_score(self) -> Any:
        """The score of the true class. It is float64, as are the properties below."""

    @property
    def top_score(self) -> Any: ...

    @property
    def lowest_score(self) -> Any: ...

    @property
    def score_sum(self) -> Any:
        """The sum of the scores or, for logits, of `exp(score - top_score)`."""

    @property
    def sum_of_squares(self) -> Any:
        """The sum of the squares of the terms of `score_sum`."""


class RowBuffer:
    """Growable arrays that accumulate batches of rows, one array per argument.

    Every batch must have the same arguments, at most three, with the same dtypes and columns.
    """

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self._arrays: list[Any] = []
        self.row_count = 0

    def append(self, *batch: Any) -> None:
        """Copy a batch of at least one row. On CUDA this is one launch, without synchronizing."""
        end = self.row_count + len(batch[0])
        if not self._arrays:
            self._arrays = [
                self._xp.empty((0, *values.shape[1:]), values.dtype) for values in batch
            ]
        for values, array in zip(batch, self._arrays, strict=True):
            if values.dtype != array.dtype or values.shape != (
                end - self.row_count,
                *array.shape[1:],
            ):
                raise InputError(
                    "row_buffer_mismatch",
                    "An array of dtype {dtype} and shape {shape} does not fit this buffer. Pass "
                    "dtype {expected_dtype} and shape {expected_shape}.",
                    dtype=str(values.dtype),
                    shape=tuple(values.shape),
                    expected_dtype=str(array.dtype),
                    expected_shape=(end - self.row_count, *array.shape[1:]),
                )
        if end > len(self._arrays[0]):
            row_elements = max(values.size for values in batch) // len(batch[0])
            self._grow_capacity(max(2 * end, _INITIAL_ELEMENT_COUNT // row_elements))
        self._copy_batch(batch)
        self.row_count = end

    @property
    def arrays(self) -> list[Any]:
        return [array[: self.row_count] for array in self._arrays]

    def _copy_batch(self, batch: tuple[Any, ...]) -> None:
        for array, values in zip(self._arrays, batch, strict=True):
            array[self.row_count : self.row_count + len(values)] = values

    def _grow_capacity(self, capacity: int) -> None:
        new_arrays = [
            self._xp.empty((capacity, *old_array.shape[1:]), old_array.dtype)
            for old_array in self._arrays
        ]
        if self.row_count:
            for new_array, old_array in zip(new_arrays, self.arrays, strict=True):
                new_array[: self.row_count] = old_array  # On CUDA this is a memcpy, not a kernel.
        self._arrays = new_arrays


class LossRequest(NamedTuple):
    """Which `LossTotals` to compute. The others may be left at 0."""

    epsilon: float = 0  # Log loss clips scores to [epsilon, 1 - epsilon]; 0 skips log loss.
    squared_error: bool = False
    bin_count: int = 0


class LossTotals(NamedTuple):
    """Weighted sums over the rows of each segment, whose scores are clamped to [0, 1]."""

    log_loss: HostArray
    squared_error: HostArray
    clipped_row_count: HostArray  # rows whose true class has a probability below epsilon
    # These have a last axis of equal-width probability bins.
    bin_negatives: HostArray
    bin_positives: HostArray
    bin_probability: HostArray

    @classmethod
    def from_packed_sums(cls, sums: HostArray) -> Self:
        """Unpack a last axis that holds the three totals, then three sums for each bin."""
        return cls(*(sums[..., i] for i in range(3)), *(sums[..., i::3] for i in range(3, 6)))


class RankingFields(enum.IntEnum):
    """Which fields of `RankingSums` to compute. The value is the number of leading fields."""

    U_STATISTIC = 3
    PRECISION = 4
    ALL = 6


class RankingSums(NamedTuple):
    """Sums over the distinct scores of each segment.

    In the comments below, tp and fp are the weighted counts at or above a score.
    """

    positives: HostArray
    negatives: HostArray
    twice_u_statistic: HostArray  # Mann-Whitney U, doubled: 2 per concordant pair, 1 per tied pair
    precision_sum: HostArray = NOT_COMPUTED  # each score's positives times tp / (tp + fp)
    break_even_tp: HostArray = NOT_COMPUTED  # tp at the point where tp + fp equals `positives`
    ks_numerator: HostArray = NOT_COMPUTED  # max |tp * negatives - fp * positives|
    # Shape (columns, groups, steps + 1, 5). The ROC curve is divided into equal steps of TPR + FPR.
    # The first score in a step stores the previous tp and fp, then its tp, fp and score. Steps
    # without a score hold zeros.
    curve_samples: HostArray = NOT_COMPUTED


class ScoreCounts(NamedTuple):
    """The distinct scores of each segment in descending order, with their class counts."""

    scores: Array
    positives: Array
    negatives: Array
    offsets: HostArray  # the start of each segment, followed by the total length


class CountRatio(NamedTuple):
    """A ratio of two linear functions of TP and FP at a threshold.

    The numerator is `numerator_tp * TP + numerator_fp * FP`, and the denominator is `denominator_tp
    * TP + denominator_fp * FP + denominator_constant`. Each coefficient is a scalar or has the
    shape (columns, groups).
    """

    numerator_tp: ArrayLike = 0.0
    numerator_fp: ArrayLike = 0.0
    denominator_tp: ArrayLike = 0.0
    denominator_fp: ArrayLike = 0.0
    denominator_constant: ArrayLike = 1.0


class ThresholdQuery(NamedTuple):
    """The argmax of `objective` over thresholds where `constraint >= min_constraint`.

    Among equal objectives, the highest threshold is selected. Scores with a weighted count of 0, or
    a ratio of 0 / 0, are skipped. With weights, objectives within a relative 1e-12 count as equal,
    because their sums are rounded.
    """

    objective: CountRatio
    constraint: CountRatio = CountRatio()
    min_constraint: ArrayLike = 0.0


class OperatingPoints(NamedTuple):
    """The result of each `ThresholdQuery`, by (query, column, group).

    All counts are 0 where no threshold satisfies the constraint.
    """

    tp: NDArray[np.float64]  # at or above the threshold
    fp: NDArray[np.float64]
    positives: NDArray[np.float64]  # exactly at the threshold
    negatives: NDArray[np.float64]
    scores: NDArray[Any]  # undefined where no threshold satisfies the constraint


def pack_query_coefficients(
    queries: list[ThresholdQuery], shape: tuple[int, int]
) -> NDArray[np.float64]:
    """Return the coefficients of `queries` in the shape (segments, queries, 11).

    The first axis has length 1 if all coefficients are scalars.
    """
    fields = [
        np.asarray(coefficient, float)
        for query in queries
        for coefficient in (*query.objective, *query.constraint, query.min_constraint)
    ]
    table_shape = shape if any(field.size > 1 for field in fields) else (1, 1)
    table = np.stack([np.broadcast_to(field, table_shape) for field in fields], axis=-1)
    return table.reshape(-1, len(queries), 11)


def select_influence_dtype(element_count: int) -> type[np.floating[Any]]:
    """Return float32 for large arrays, which keeps about seven digits of a standard error."""
    return np.float64 if element_count <= 1 << 16 else np.float32


class SamplingUnits(NamedTuple):
    """The independent sampling units: clusters, queries, hash buckets or single rows."""

    size: int
    codes: Any = None  # each row's unit as contiguous uint32; None if each row is a unit
    leverage_corrections: Any = None  # contiguous float64 multipliers of each row's influence

    def validate_metric_count(self, metric_count: int) -> None:
        if self.size * metric_count > MAX_INFLUENCE_ELEMENTS:
            raise InputError(
                "too_many_influence_values",
                "{unit_count:,} sampling units times {metric_count:,} metrics is more than the "
                "limit of {limit:,} influence values. Request fewer metrics.",
                unit_count=int(self.size),
                metric_count=metric_count,
                limit=MAX_INFLUENCE_ELEMENTS,
            )


class RowSum(enum.IntEnum):
    """The sums that `Backend.compute_row_influences` differentiates, each over one class."""

    WEIGHTED_COUNT = 0
    PREDICTED_POSITIVE = 1  # the weighted count at or above the threshold
    LOG_LOSS = 2
    SQUARED_ERROR = 3
    PROBABILITY = 4


class RankSum(enum.IntEnum):
    """The sums that `Ranking.compute_influences` differentiates.

    They are the weighted count of the row's class, and two fields of `RankingSums`.
    """

    WEIGHTED_COUNT = 0
    TWICE_U_STATISTIC = 1
    PRECISION_SUM = 2


type ScoreCountFunction = Callable[..., Sequence[Array]]
"""Takes `xp`, then float64 arrays by distinct score: scores, positives, negatives, parameters."""


class Ranking(Protocol):
    """Segments sorted by descending score. One sort serves any number of passes."""

    shape: tuple[int, int]  # columns and groups

    def compute_class_totals(self) -> HostArray:
        """Return the positives and the negatives of each segment, as float64."""

    def compute_sums(self, fields: RankingFields, curve_steps: int = 0) -> RankingSums:
        """Return the sums up to `fields`, with curve samples if `curve_steps` is nonzero."""

    def compute_score_counts(self, *, narrow: bool = False) -> ScoreCounts:
        """Return the class counts of each distinct score.

        With `narrow`, counts may have any integer dtype that holds them.
        """

    def find_operating_points(self, queries: list[ThresholdQuery]) -> OperatingPoints:
        """Return the threshold that solves each query in each segment."""

    def sum_over_scores(
        self, function: ScoreCountFunction, parameters: Sequence[HostArray] = ()
    ) -> HostArray:
        """Return each segment's sum of each array that `function` returns.

        Each array in `parameters` has one value per segment.
        """

    def compute_partial_areas(self, max_fpr: float) -> HostArray:
        """Return each segment's unnormalized ROC area (tp against fp), up to `max_fpr`."""

    def compute_dcg(self, discounts: HostArray, gains: Array | None = None) -> HostArray:
        """Return each segment's discounted cumulative gain (DCG) over its positives.

        Tied rows receive the mean of their discounts, and ranks past the last discount receive 0.
        The ranking must be unweighted. `gains` defaults to 1; float64 gains by row require
        `return_indices=True`.
        """

    def compute_resampled_sums(self, fields: RankingFields, resamples: Resamples) -> RankingSums:
        """Return the sums of each bootstrap resample. Requires `return_indices=True`."""

    def iterate_resamples(self, resamples: Resamples) -> Iterator["Ranking"]:
        """Yield the ranking of each bootstrap resample. Requires `return_indices=True`."""

    def compute_placements(self) -> Array:
        """Return twice the unnormalized placement value of each (column, row).

        Each row of the other class in the same segment adds 2 if its score is higher, and 1 if it
        is tied. Requires an unweighted ranking with `return_indices=True`.
        """

    def compute_influences(
        self, gradients: HostArray, units: SamplingUnits, corners: HostArray | None = None
    ) -> Array:
        """Return influence values by (metric, unit), for `gradients` by `RankSum`.

        `corners` truncates each segment's U statistic at a point (tp, fp) of its ROC curve: the
        count above a negative is clipped to that tp, and the count above a positive to that fp.
        Requires `return_indices=True`.
        """


class Backend(Protocol):
    """The primitives. They run inside `with backend:`, on arrays from `to_backend_array`."""

    name: str
    xp: Any  # NumPy or CuPy
    sort_batch_elements: int  # the number of scores to sort at once
    block_elements: int  # the number of values per block of elementwise operations

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def from_foreign_array(self, value: Any, device_id: int) -> Array:
        """Return another library's CUDA array in a form that `to_backend_array` accepts."""

    def to_backend_array(self, array: Array) -> Array:
        """Return `array` in this backend's memory, copying it only if it is elsewhere."""

    def to_output_array(self, array: Array) -> Array:
        """Return `array` on the device where the caller expects results."""

    def compute_value_ranges(self, *arrays: Array) -> list[ValueRange]:
        """Return the `ValueRange` of each non-empty numeric 1-D or 2-D array."""

    def reduce_rows(self, rows: ClassScoreRows, *, with_sums: bool = False) -> RowReductions:
        """Return reductions over the class axis. The two sums require `with_sums`."""

    def create_row_buffer(self) -> RowBuffer: ...

    def to_float64(self, values: Array) -> Array:
        """Return `values` as float64, preserving subnormals."""

    def transpose(self, matrix: Array) -> Array:
        """Return `matrix.T` with contiguous rows."""

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """Concatenate arrays of one dtype along their first axis."""

    def gather(self, values: Array, indices: Array) -> Array:
        """Return `values[indices]` for 1-D arrays."""

    def compute_dense_ranks(self, values: Array, value_range: ValueRange) -> tuple[Array, Array]:
        """Return the sorted distinct values of a 1-D array, and each row's uint32 rank."""

    def compute_inclusive_sum(self, weighted_counts: Array) -> Array:
        """Return the inclusive prefix sum, which is non-decreasing despite rounding."""

    def sum_by_key(self, values: Array, codes: Array, length: int) -> Array:
        """Return the float64 sum of the float `values` for each code in `range(length)`.

        `codes` must be contiguous uint32.
        """

    def sum_squares(
        self, vectors: Sequence[Array], origins: Sequence[Array | None], groups: RowGroups | None
    ) -> HostArray:
        """Return the sum of `(vector - origin) ** 2` by (vector, group).

        All vectors are floats of one length. An origin has its vector's dtype, or is None for 0.
        """

    def count_label_pairs(self, pairs: LabelPairs) -> Array | None:
        """Return the confusion matrix, or None if a label is outside `pairs.classes`.

        A small matrix is returned in host memory.
        """

    def count_class_outcomes(
        self, pairs: LabelPairs, resamples: Resamples | None = None
    ) -> HostArray:
        """Return tp, fn and fp by class, in the shape (3, classes) or (3, resamples, classes)."""

    def count_binary_confusion(
        self, binary_scores: BinaryScores, threshold: int, resamples: Resamples | None = None
    ) -> HostArray:
        """Return each segment's [[tn, fp], [fn, tp]], for `threshold` in ordered bits.

        `resamples` cannot be combined with groups.
        """

    def sum_losses(
        self, binary_scores: BinaryScores, request: LossRequest, resamples: Resamples | None = None
    ) -> LossTotals:
        """Return each segment's loss sums. `resamples` cannot be combined with groups."""

    def compute_row_influences(
        self,
        binary_scores: BinaryScores,
        threshold: int,
        epsilon: float,
        gradients: HostArray,
        units: SamplingUnits,
    ) -> Array:
        """Return influence values by (metric, unit), for `gradients` by `RowSum`.

        The sums are those of `count_binary_confusion` and `sum_losses`.
        """

    def map_parallel[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(item)` for each item in order, in parallel if that is faster."""

    def map_row_blocks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply `function` to blocks of rows, with floats as float64, and concatenate."""

    def build_ranking(
        self, binary_scores: BinaryScores, *, return_indices: bool = False
    ) -> Ranking:
        """Sort each segment by score. With `return_indices`, retain the sort permutation."""
