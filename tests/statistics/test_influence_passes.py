"""The layout of the gradients that influence passes hand to a backend."""

import numpy as np

from gpumetrics.backends.protocol import RowSum
from gpumetrics.statistics.influence_passes import build_row_gradients


def test_row_gradients_are_indexed_by_class_and_row_sum():
    gradients = build_row_gradients((2,), {RowSum.LOG_LOSS: (1, np.array([2, 3]))})
    assert gradients.shape == (2, 2, len(RowSum))
    assert gradients[..., RowSum.LOG_LOSS].tolist() == [[1, 2], [1, 3]]
    assert np.count_nonzero(gradients) == 4
