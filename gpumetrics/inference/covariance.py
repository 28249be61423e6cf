"""The variances of differences between models, from their deviations.

Deviations are vectors, or one bit per row: on unweighted independent binary rows, a row's influence
on any metric of the confusion matrix depends only on its true and its predicted class.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpumetrics.backends.bootstrap import hash_splitmix64
from gpumetrics.backends.protocol import Array, Backend, BinaryScores, HostArray, to_host
from gpumetrics.backends.value_range import ValueRange

# Below this fraction of the two variances, that of a difference suffers from cancellation.
_CANCELLATION_RATIO = 1e-5
# The blocks are distributed over this many tasks, which may run in parallel.
_TASK_COUNT = 8
_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 2048, 1 << 24


def compute_gram_matrix(
    backend: Backend,
    vectors: Sequence[Array],
    to_floats: Callable[[list[Array]], Array],
    floats_per_element: int = 1,
) -> HostArray:
    """Return the inner products of all pairs of `vectors`, in one blocked pass.

    `to_floats` joins a block of each vector into one array, with `floats_per_element` per element.
    """
    size = min(max(_MIN_BLOCK_LENGTH, backend.block_elements // len(vectors)), _MAX_BLOCK_LENGTH)
    size //= floats_per_element
    blocks = [slice(start, start + size) for start in range(0, len(vectors[0]), size)]

    def multiply_block(block_slice: slice) -> Array:
        block = to_floats([vector[block_slice] for vector in vectors]).reshape(len(vectors), -1)
        return (block @ block.T).astype(np.float64, copy=False)

    def sum_blocks(task_blocks: list[slice]) -> Array:
        return functools.reduce(backend.xp.add, map(multiply_block, task_blocks))

    tasks = [blocks[first::_TASK_COUNT] for first in range(min(_TASK_COUNT, len(blocks)))]
    return to_host(functools.reduce(backend.xp.add, backend.map_parallel(sum_blocks, tasks)))


def compute_pair_variances(
    backend: Backend, deviations: Sequence[Array], *, center_on_first: bool = False
) -> HostArray:
    """Return the variance of each pairwise difference, as a matrix of models by models."""

    def to_float64(chunks: list[Array]) -> Array:
        block = backend.xp.concatenate(chunks, dtype=np.float64).reshape(len(chunks), -1)
        return block - block[0] if center_on_first else block

    covariances = compute_gram_matrix(backend, deviations, to_float64)
    variance_sums = covariances.diagonal() + covariances.diagonal()[:, None]
    variances: HostArray = variance_sums - 2 * covariances
    # Nearly identical models are recomputed after subtracting one of them, which is exact.
    cancelled = np.triu(variances < _CANCELLATION_RATIO * variance_sums, 1)
    for first in np.flatnonzero(cancelled.any(axis=1)).tolist():
        if cancelled[first].any():
            similar_models = [first, *np.flatnonzero(cancelled[first]).tolist()]
            pairs = np.ix_(similar_models, similar_models)
            similar_deviations = [deviations[model] for model in similar_models]
            variances[pairs] = compute_pair_variances(
                backend, similar_deviations, center_on_first=True
            )
            cancelled[pairs] = False
    return variances


class BinaryDecisions:
    """One model's binary decisions at one threshold."""

    def __init__(self, backend: Backend, scored: BinaryScores, predicted_positive: Array) -> None:
        self._backend, self._predicted_positive = backend, predicted_positive
        self._scored = scored._replace(
            scores=None, value_range=ValueRange(np.dtype(np.uint8), 0, 1)
        )
        self.counts = self._count_confusion(
            predicted_positive
        )  # by (subset, true class, predicted class)
        self._joint_counts = WeakKeyDictionary["BinaryDecisions", HostArray]()

    def _count_confusion(self, predicted_positive: Array) -> HostArray:
        scored = self._scored._replace(scores=predicted_positive.view(np.uint8)[:, None])
        return np.asarray(self._backend.count_binary_confusion(scored, 1)[0])

    def count_joint_positives(self, reference: "BinaryDecisions") -> HostArray:
        """Count by (subset, class) the rows that both models predict positive."""
        if reference not in self._joint_counts:
            both = self._predicted_positive & reference._predicted_positive
            self._joint_counts[reference] = self._count_confusion(both)[..., 1]
        return self._joint_counts[reference]

    def find_class_indices(self) -> list[Array]:
        is_positive = self._scored.labels[:, 0] == self._scored.positive_label
        return [self._backend.xp.flatnonzero(mask) for mask in (~is_positive, is_positive)]

    def pack_bits(self, class_indices: list[Array]) -> "PackedDecisions":
        xp = self._backend.xp
        return PackedDecisions(
            [xp.packbits(self._predicted_positive.take(rows)) for rows in class_indices],
            self.counts,
        )


class PackedDecisions(NamedTuple):
    bits: list[Array]  # by class
    counts: HostArray


class DecisionDeviations(NamedTuple):
    decisions: BinaryDecisions
    table: HostArray  # the influence by (subset, true class, predicted class)

    def compute_variance(self) -> HostArray:
        return np.asarray((self.table**2 * self.decisions.counts).sum(axis=(-2, -1)))

    def compute_paired_variance(self, reference: "DecisionDeviations") -> HostArray:
        both = self.decisions.count_joint_positives(reference.decisions)
        counts = self.decisions.counts, reference.decisions.counts
        return compute_difference_variance((self.table, reference.table), counts, both)


def compute_difference_variance(
    tables: Sequence[HostArray], counts: Sequence[HostArray], both_positive: HostArray
) -> HostArray:
    """Return the variance of a difference of two models from their 2 x 2 joint counts.

    `tables` and `counts` end in the axes (true class, predicted class), and `both_positive`
    in the true class.
    """
    only_first, only_second = (model_counts[..., 1] - both_positive for model_counts in counts)
    joint_counts = [[counts[0][..., 0] - only_second, only_second], [only_first, both_positive]]
    first, second = tables
    terms = (
        joint_counts[a][b] * (first[..., a] - second[..., b]) ** 2 for a in (0, 1) for b in (0, 1)
    )
    return np.asarray(np.sum(list(terms), axis=(0, -1)))


def count_pairwise_positives(backend: Backend, models: Sequence[PackedDecisions]) -> HostArray:
    """Count by (model, model, class) the rows that both models predict positive."""

    def unpack_bits(chunks: list[Array]) -> Array:
        # Sums of a block's ones are exact in float32, which is twice as fast.
        return backend.xp.unpackbits(backend.xp.concatenate(chunks)).astype(np.float32)

    counts = np.zeros((len(models), len(models), 2))
    for binary_class in (0, 1):
        if len(models[0].bits[binary_class]):
            counts[..., binary_class] = compute_gram_matrix(
                backend, [m.bits[binary_class] for m in models], unpack_bits, 8
            )
    return counts


# With B buckets, a standard error moves by about 1 / sqrt(2 B): 1.1% here.
MIN_BUCKET_COUNT = 4096


class DeviationStore:
    """Stores all models' deviations for the pairwise tests, hashed into buckets if too long.

    Influences sum to 0, so buckets of random units give an unbiased variance.
    """

    def __init__(self, backend: Backend, bytes_per_vector: int) -> None:
        self._backend, self._max_length = backend, max(bytes_per_vector // 4, MIN_BUCKET_COUNT)
        self._buckets: dict[int, Array] = {}
        self._class_indices: list[Array] = []
        self._by_model: dict[str, dict[str, Array]] = {}
        self._joint_counts: dict[tuple[int, ...], HostArray] = {}

    @property
    def bucket_count(self) -> int | None:
        """The number of buckets, or None if nothing was hashed."""
        return self._max_length if self._buckets else None

    def add_model(self, model: str, by_metric: dict[str, Array | DecisionDeviations]) -> None:
        stored, packed = {}, dict[BinaryDecisions, PackedDecisions]()
        for name, deviations in by_metric.items():
            if isinstance(deviations, DecisionDeviations):
                if deviations.decisions not in packed:
                    self._class_indices = (
                        self._class_indices or deviations.decisions.find_class_indices()
                    )
                    packed[deviations.decisions] = deviations.decisions.pack_bits(
                        self._class_indices
                    )
                stored[name] = packed[deviations.decisions], deviations.table
            else:
                stored[name] = self._hash_into_buckets(deviations)
        self._by_model[model] = stored

    def get_pair_variances(self, metric: str, models: list[str]) -> HostArray:
        """Return the variance of each pairwise difference in `metric`, as a matrix of `models`."""
        deviations = [self._by_model[model][metric] for model in models]
        if not isinstance(deviations[0], tuple):
            return compute_pair_variances(self._backend, deviations)
        packed, tables = zip(*deviations, strict=True)
        if (key := tuple(map(id, packed))) not in self._joint_counts:
            self._joint_counts[key] = count_pairwise_positives(self._backend, packed)
        arrays = np.array(tables), np.array([decisions.counts for decisions in packed])
        as_pairs = [(array, array.swapaxes(0, 1)) for array in arrays]
        return compute_difference_variance(as_pairs[0], as_pairs[1], self._joint_counts[key])

    def _hash_into_buckets(self, deviations: Array) -> Array:
        xp, length = self._backend.xp, len(deviations)
        if length <= self._max_length:
            return deviations
        if length not in self._buckets:
            hashes = hash_splitmix64(xp.arange(length, dtype=np.uint64), 0) >> np.uint64(32)
            self._buckets[length] = (hashes % np.uint64(self._max_length)).astype(np.uint32)
        sums = self._backend.sum_by_key(deviations, self._buckets[length], self._max_length)
        return sums.astype(np.float32)
