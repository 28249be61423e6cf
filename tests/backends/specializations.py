"""Lists every specialization of every kernel file."""

import itertools

from gpumetrics.backends.cuda.launch import KERNEL_DIRECTORY, KernelSpecialization

BITS = {"bits_size": [1, 2, 4, 8]}
KEYS = {"key_size": [4, 8]}
COUNTS = {"weighted": [False, True]}
UNWEIGHTED_COUNTS = {"weighted": [False]}
VALUES = {"value_size": [1, 4, 8]}

TYPE_CHOICES = {
    "binary_confusion.cu": BITS | COUNTS,
    "confusion.cu": BITS | COUNTS,
    "losses.cu": BITS,
    "partial_ranking.cu": KEYS | COUNTS,
    "placements.cu": KEYS | UNWEIGHTED_COUNTS,
    "prefix_sum.cu": {},
    "radix_sort.cu": KEYS | VALUES,
    "rank_influences.cu": KEYS | COUNTS,
    "ranking_sums.cu": KEYS | COUNTS,
    "row_influences.cu": BITS,
    "row_reductions.cu": BITS,
    "sort_keys.cu": BITS | KEYS | COUNTS,
    "sum_by_key.cu": BITS,
    "to_float64.cu": BITS,
    "u_statistic.cu": KEYS | UNWEIGHTED_COUNTS,
    "value_range.cu": {},
}


def list_specializations():
    """Return each file's specializations, widest last. A file must be in `TYPE_CHOICES`."""
    specializations = []
    for path in sorted(KERNEL_DIRECTORY.glob("*.cu")):
        choices = TYPE_CHOICES[path.name]
        specializations += [
            KernelSpecialization(path.name, **dict(zip(choices, values, strict=True)))
            for values in itertools.product(*choices.values())
        ]
    return specializations
