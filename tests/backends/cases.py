"""Random inputs for the tests of the backend primitives."""

import numpy as np
from hypothesis import strategies as st

from gpumetrics.backends.protocol import BinaryScores, RowGroups
from tests import samples


class Case:
    """Random scores, labels, weights and groups in host memory."""

    def __init__(
        self,
        rng,
        row_count,
        column_count,
        dtype,
        shape,
        label_layout="shared",
        groups=1,
        weights=None,
    ):
        self.scores = samples.make_scores(rng, (row_count, column_count), dtype, shape)
        if rng.random() < 0.5:
            self.scores = np.asfortranarray(self.scores)
        self.one_vs_rest = label_layout == "one_vs_rest"
        label_shape = (row_count, column_count if label_layout == "per_column" else 1)
        self.labels = rng.integers(
            0, column_count + 1 if self.one_vs_rest else 3, label_shape, np.int16
        )
        self.weights = samples.make_weights(rng, row_count, weights)
        skewed = (rng.random(row_count) ** 3 * groups).astype(int)
        _, self.groups, self.sizes = np.unique(skewed, return_inverse=True, return_counts=True)

    def on(self, backend):
        """Return the case as `BinaryScores` in the memory of `backend`."""
        scores = backend.to_backend_array(self.scores)
        groups = RowGroups(backend.to_backend_array(self.groups.astype(np.uint32)), self.sizes)
        return BinaryScores(
            scores,
            backend.compute_value_ranges(scores)[0],
            backend.to_backend_array(self.labels),
            positive_label=1,
            one_vs_rest=self.one_vs_rest,
            weights=None
            if self.weights is None
            else backend.to_backend_array(self.weights.astype(float)),
            groups=groups if len(self.sizes) > 1 else None,
        )

    def segments(self):
        """Yield the scores, positive weights and negative weights of each segment's rows."""
        weights = (
            np.ones(len(self.scores), int) if self.weights is None else self.weights.astype(float)
        )
        for column, scores in enumerate(self.scores.T):
            labels = self.labels[:, column % self.labels.shape[1]]
            is_positive = labels == 1 + column * self.one_vs_rest
            for group in range(len(self.sizes)):
                rows = self.groups == group
                yield scores[rows], (weights * is_positive)[rows], (weights * ~is_positive)[rows]

    def table(self, function):
        """Apply `function` to each segment, and return each field as (columns, groups, ...)."""
        fields = zip(*(function(*segment) for segment in self.segments()), strict=True)
        shape = (self.scores.shape[1], len(self.sizes))
        return [np.reshape(field, shape + np.shape(field[0])) for field in fields]


@st.composite
def cases(draw, dtypes=samples.SCORE_DTYPES, shapes=samples.FLOAT_SHAPES, sizes=samples.sizes):
    return Case(
        draw(samples.generators),
        row_count=draw(sizes),
        column_count=draw(st.sampled_from([1, 2, 5])),
        dtype=draw(st.sampled_from(samples.FLOATS) | st.sampled_from(dtypes)),
        shape=draw(st.sampled_from(shapes)),
        label_layout=draw(st.sampled_from(["shared", "one_vs_rest", "per_column"])),
        groups=draw(st.sampled_from([1, 1, 3, 40])),
        weights=draw(samples.weight_kinds),
    )
