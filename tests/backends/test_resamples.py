"""Each bootstrap resample equals the result of passing its weights as `sample_weight`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumetrics.backends.bootstrap import WINDOW_SIZE, Resamples, get_poisson_table
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import LabelPairs, LossRequest, RankingFields
from tests import samples
from tests.agreement import assert_same
from tests.backends.cases import Case, cases

# These resamples cross a window boundary.
RESAMPLE_INDICES = range(WINDOW_SIZE - 2, WINDOW_SIZE + 1)


def draws(resamples, row_count):
    """Return the bootstrap weights in the shape (resamples, rows)."""
    units = np.arange(row_count) if resamples.clusters is None else resamples.clusters
    starts = [
        resamples.compute_window_starts(units, index // WINDOW_SIZE) + index % WINDOW_SIZE
        for index in resamples.indices
    ]
    return get_poisson_table()[starts].astype(float)


def compute_resampled_and_weighted(case, is_clustered, compute_resampled, compute_weighted):
    """Return the result of `compute_resampled`, and of `compute_weighted` for each resample."""
    row_count = len(case.scores)
    clusters = (np.arange(row_count, dtype=np.uint32) % 7) if is_clustered else None
    resamples = Resamples(12345, RESAMPLE_INDICES, clusters)
    with select_backend(None) as active_backend:
        backend_resamples = resamples._replace(
            clusters=active_backend.to_backend_array(clusters) if is_clustered else None
        )
        actual = compute_resampled(active_backend, case.on(active_backend), backend_resamples)
    cpu = select_backend("cpu")
    binary_scores = case.on(cpu)
    sample_weights = 1 if binary_scores.weights is None else binary_scores.weights
    return actual, [
        compute_weighted(cpu, binary_scores._replace(weights=resample_weights * sample_weights))
        for resample_weights in draws(resamples, row_count)
    ]


def assert_resampled_sums_match(case, is_clustered, fields):
    actual, weighted_results = compute_resampled_and_weighted(
        case,
        is_clustered,
        lambda active_backend, binary_scores, resamples: active_backend.build_ranking(
            binary_scores, return_indices=True
        ).compute_resampled_sums(fields, resamples),
        lambda cpu, binary_scores: cpu.build_ranking(binary_scores).compute_sums(fields),
    )
    expected = [np.hstack(field) for field in zip(*weighted_results, strict=True)][:fields]
    total = np.maximum(expected[0] + expected[1], 1)
    for power, actual_field, expected_field in zip(
        [1, 1, 2, 1, 1, 2], actual, expected, strict=False
    ):
        assert_same(actual_field / total**power, expected_field / total**power)
    if case.weights is None:
        assert_same(actual[:3], expected[:3], exactly=True)


def test_resampled_ranking_matches_weighted_ranking(backend):
    given(cases(), st.booleans(), st.sampled_from(RankingFields))(assert_resampled_sums_match)()


@pytest.mark.parametrize("shape", ["probabilities", "ties", "constant"])
@pytest.mark.parametrize("weights", [None, "zeros"])
def test_resampled_ranking_matches_weighted_ranking_across_blocks(backend, shape, weights):
    case = Case(np.random.default_rng(0), 30_001, 1, "float16", shape, weights=weights)
    assert_resampled_sums_match(case, False, RankingFields.PRECISION)


def test_resampled_confusion_and_losses_match_weighted_sums(backend):
    def compute_sums(active_backend, binary_scores, resamples=None):
        binary_scores = binary_scores._replace(groups=None)
        losses = active_backend.sum_losses(binary_scores, LossRequest(1e-7, True, 4), resamples)
        decisions = active_backend.count_binary_confusion(
            binary_scores, binary_scores.value_range.max_bits // 2, resamples
        )
        return decisions, *losses[:2], *losses[3:]

    @settings(max_examples=20)
    @given(cases(samples.FLOATS, ["probabilities", "ties"]), st.booleans())
    def check_case(case, is_clustered):
        actual, weighted_results = compute_resampled_and_weighted(
            case, is_clustered, compute_sums, compute_sums
        )
        assert_same(actual, [np.hstack(field) for field in zip(*weighted_results, strict=True)])

    check_case()


@pytest.mark.parametrize("class_count", [3, 5000])
@pytest.mark.parametrize("weights", [None, "uniform"])
def test_resampled_class_counts_match_weighted_counts(backend, class_count, weights):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, class_count, (2, 2500))

    def count_outcomes(active_backend, binary_scores, resamples=None):
        pairs = LabelPairs(
            *map(active_backend.to_backend_array, labels), range(class_count), binary_scores.weights
        )
        return active_backend.count_class_outcomes(pairs, resamples)

    case = Case(rng, 2500, 1, "float32", "ties", weights=weights)
    actual, weighted_results = compute_resampled_and_weighted(
        case, class_count == 3, count_outcomes, count_outcomes
    )
    assert_same(actual, np.stack(weighted_results, axis=1))


def test_weights_are_poisson_and_uncorrelated():
    weights = draws(Resamples.from_seed(0, 200), 20_000)
    frequencies = np.bincount(weights.astype(int).ravel())[:6] / weights.size
    assert frequencies == pytest.approx(
        [1 / math.e / math.factorial(k) for k in range(6)], abs=1e-3
    )
    correlations = np.corrcoef(weights)[np.triu_indices(200, 1)]
    assert abs(correlations).max() < 0.05
    assert abs(np.corrcoef(weights[:, 1:].ravel(), weights[:, :-1].ravel())[0, 1]) < 0.005
    assert (weights != draws(Resamples.from_seed(1, 200), 20_000)).mean() > 0.6
