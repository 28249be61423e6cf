"""The subsets of the rows that a metric is computed on: all rows, groups or bootstrap resamples."""

from typing import NamedTuple

import numpy as np

from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.protocol import Array, Backend, HostArray, LabelPairs, RowGroups, to_host


class RowGrouping(NamedTuple):
    """Assigns rows to subsets. Without `groups` or `resamples`, all rows form one subset."""

    groups: RowGroups | None = None
    resamples: Resamples | None = None
    # For metrics that are means over queries. A query that spans subsets is a separate one in each.
    queries: RowGroups | None = None  # numbered in the order of the subsets
    query_subset_indices: HostArray | None = None

    def count_classes(self, backend: Backend, pairs: LabelPairs) -> HostArray:
        """Return tp, fn and fp in the shape (3, subsets, classes). Class indices start at 0."""
        class_count = len(pairs.classes)
        if self.groups is not None:
            offsets = self.groups.codes * np.uint32(class_count)
            true_codes, predicted_codes = (
                offsets + labels.astype(np.uint32) for labels in pairs[:2]
            )
            combined_classes = range(len(self.groups.sizes) * class_count)
            pairs = LabelPairs(true_codes, predicted_codes, combined_classes, pairs.weights)
        return backend.count_class_outcomes(pairs, self.resamples).reshape(3, -1, class_count)

    def sum_by_subset(self, backend: Backend, values: Array, weights: Array | None) -> HostArray:
        """Return the weighted sum of `values`, which has one element per row, for each subset."""
        values = values if weights is None else values * weights
        if self.groups is None and self.resamples is None:
            return np.array([values.sum().item()])
        if self.groups is not None:
            sums = backend.sum_by_key(
                backend.to_float64(values), self.groups.codes, len(self.groups.sizes)
            )
            return to_host(sums)
        constant_labels = backend.xp.zeros(len(values), np.uint8)
        pairs = LabelPairs(constant_labels, constant_labels, range(1), backend.to_float64(values))
        return self.count_classes(backend, pairs)[0, :, 0]


ALL_ROWS = RowGrouping()
