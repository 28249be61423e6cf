"""Kernel paths that need millions or billions of rows, reached with lowered tuning constants."""

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from gpumetrics.backends.cuda import tuning
from tests.backends.cases import Case
from tests.backends.test_partial_ranking import assert_operating_points_match
from tests.backends.test_primitives import assert_ranking_matches


@pytest.fixture(autouse=True)
def sorted_on_cuda(cupy, monkeypatch):
    monkeypatch.setattr(tuning, "BASE_KEY_BINS", 0)
    monkeypatch.setattr(tuning, "ROWS_PER_KEY_BIN", 10**9)
    with gm.use_backend("cuda"):
        yield


@pytest.mark.parametrize(("shape", "weights"), [("probabilities", None), ("ties", "uniform")])
def test_ranking_is_correct_with_multi_step_tile_prefix_scan(monkeypatch, shape, weights):
    monkeypatch.setattr(tuning, "TILES_PER_MULTIPROCESSOR", 10**6)
    row_count = 2 * (tuning.WARP_SIZE * tuning.ITEMS_PER_THREAD) ** 2 + 999
    case = Case(np.random.default_rng(0), row_count, 1, "float32", shape, weights=weights)
    assert_ranking_matches(case)
    assert_operating_points_match(case)
    arguments = {"y_true": case.labels == 1, "y_score": case.scores, "sample_weight": case.weights}
    expected = sklearn.metrics.roc_auc_score(**arguments, max_fpr=0.9)
    assert gm.roc_auc_score(**arguments, max_fpr=0.9) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("first_is_positive", [False, True])
def test_tie_does_not_extend_into_previous_column(monkeypatch, first_is_positive):
    """Columns that are sorted side by side have no segment in their keys."""
    monkeypatch.setattr(tuning, "MIN_SEPARATE_SORT_ROWS", 100)
    case = Case(np.random.default_rng(0), 700, 3, "float32", "constant", "per_column")
    case.labels[:, 0] = 0
    case.labels[:, 1] |= first_is_positive
    assert_ranking_matches(case)


def test_first_tile_of_four_billion_keys_does_not_overflow(cupy):
    from gpumetrics.backends.cuda import structs
    from gpumetrics.backends.cuda.launch import KernelSpecialization

    length, tile_bits = 2**32 - 1, 8
    keys = cupy.asarray(2 * np.arange(2**tile_bits + 1, dtype=np.uint32) + 1)  # All are positive.
    first_tile = structs.SortedKeysStruct(
        keys=structs.get_address(keys),
        weights=structs.describe_weights(None, None),
        offsets=0,
        segment_length=length,
        segments_per_resample=1,
        tiles_per_resample=1,
        tile_bits=tile_bits,
    )
    counts = cupy.zeros(3, np.uint64)
    KernelSpecialization("u_statistic.cu", key_size=4, weighted=False).launch(
        "count_u_statistic", 1, structs.pack_struct(first_tile), counts
    )
    assert counts.get().tolist() == [256, sum(length - 1 - index for index in range(256)), 0]
