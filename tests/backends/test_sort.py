"""The CUDA sort and the key histogram that replaces it, on the code paths of long input."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumetrics as gm
from gpumetrics.backends.cpu.score_blocks import HistogramRanking
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import RankingFields, to_host
from tests import device, samples
from tests.agreement import assert_same
from tests.backends.cases import Case, cases
from tests.backends.shrunk import LONG_INPUT_CONSTANTS, count_any_keys, override_tuning
from tests.backends.test_primitives import (
    assert_placements_match,
    assert_ranking_matches,
    slow_summary,
)
from tests.emulator import record


@pytest.fixture
def long_input(cupy):
    with override_tuning(**LONG_INPUT_CONSTANTS), gm.use_backend("cuda"):
        yield


def assert_sorts(keys, bit_count, value_kind):
    from gpumetrics.backends.cuda.sorting import KeyColumns, sort_key_columns

    cupy, (column_count, _) = device.cupy, keys.shape
    order = keys.argsort(axis=1, kind="stable")
    weights = np.random.default_rng(0).random(keys.shape)
    device_weights = cupy.asarray(weights.ravel()) if value_kind == "weights" else None
    unsorted = KeyColumns(cupy.asarray(keys.ravel()), column_count, device_weights)
    result = sort_key_columns(unsorted, bit_count, return_indices=value_kind == "indices")
    np.testing.assert_array_equal(result.keys.get(), np.sort(keys).ravel())
    if value_kind == "indices":
        np.testing.assert_array_equal(result.values.get(), order.ravel())
    if value_kind == "weights":
        expected = np.take_along_axis(weights, order, axis=1)
        np.testing.assert_array_equal(result.values.get(), expected.ravel())
        np.testing.assert_array_equal(device_weights.get(), weights.ravel())


@pytest.mark.parametrize("value_kind", [None, "indices", "weights"])
@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_radix_sort_is_stable(long_input, dtype, value_kind):
    max_bit_count = 8 * np.dtype(dtype).itemsize
    distinct_counts = st.sampled_from([3, 200, 10**5])

    @given(
        samples.generators,
        samples.sizes,
        st.integers(1, 3),
        st.integers(1, max_bit_count),
        distinct_counts,
    )
    def check_random_keys(rng, key_count, column_count, bit_count, distinct_count):
        choices = rng.integers(0, 2**bit_count - 1, distinct_count, dtype, endpoint=True)
        choices[0] = 2**bit_count - 1  # This key also pads a partial tile.
        assert_sorts(
            rng.choice(choices, (column_count, key_count // column_count + 1)),
            bit_count,
            value_kind,
        )

    check_random_keys()
    assert_sorts(np.random.default_rng(0).integers(0, 999, (1, 9000), dtype), 10, value_kind)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_long_columns_use_one_cupy_sort_each(cupy, dtype):
    keys = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, 1001), dtype)
    with override_tuning(MIN_CUPY_SORT_ROWS=1001), record() as activity:
        assert_sorts(keys, 8 * keys.itemsize, None)
    assert device.IS_REAL or (activity.sorts, activity.launches) == (3, [])


def test_long_input_paths_match_reference_rankings(long_input):
    given(cases())(assert_ranking_matches)()
    given(cases())(assert_placements_match)()


def test_key_histogram_matches_reference_rankings(backend, monkeypatch):
    count_any_keys(monkeypatch)
    shapes = ["ties", "constant", "probabilities", "logits"]
    given(cases(["bool", "int8", "uint16"], shapes))(assert_ranking_matches)()


@pytest.mark.parametrize("zero_weight_groups", [[0], [1], [2], [0, 1, 2]])
def test_key_histogram_supports_zero_weight_groups(backend, monkeypatch, zero_weight_groups):
    count_any_keys(monkeypatch)
    case = Case(np.random.default_rng(0), 500, 2, "float16", "ties", groups=3)
    case.weights = np.isin(case.groups, zero_weight_groups, invert=True).astype(float)
    assert_ranking_matches(case)


@pytest.mark.parametrize("storage_dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", ["probabilities", "logits"])
def test_16_bit_scores_use_key_histogram_in_any_dtype(backend, monkeypatch, storage_dtype, shape):
    count_any_keys(monkeypatch)
    case = Case(np.random.default_rng(0), 5000, 2, "float32", shape)
    scores_16_bit = case.scores.astype(
        "float16" if storage_dtype == "float16" else ml_dtypes.bfloat16
    )
    case.scores = scores_16_bit.astype(storage_dtype)
    with select_backend(None) as selected_backend:
        ranking = selected_backend.build_ranking(case.on(selected_backend))
        scores = to_host(ranking.compute_score_counts().scores)
    case.scores = scores_16_bit.astype(float)
    assert isinstance(ranking, HistogramRanking)
    assert_same(ranking.compute_sums(RankingFields.ALL)[:6], case.table(slow_summary))
    assert scores.tolist() == [
        score for column in case.scores.T for score in np.unique(column)[::-1]
    ]
