"""Influence values, compared with the derivatives of the sums by each row's weight."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import RankSum, RowSum, SamplingUnits, to_host
from gpumetrics.backends.value_range import to_ordered_bits
from tests import samples
from tests.backends.cases import Case, cases

unit_counts = st.sampled_from([None, 1, 7, 3000])


def create_units(active_backend, rng, row_count, unit_count):
    """Return random sampling units, and a function that sums a (metric, row) table by unit."""
    codes = np.arange(row_count) if unit_count is None else rng.integers(0, unit_count, row_count)
    corrections = rng.random(row_count) if rng.random() < 0.5 else None
    units = SamplingUnits(
        unit_count or row_count,
        None if unit_count is None else active_backend.to_backend_array(codes.astype(np.uint32)),
        None if corrections is None else active_backend.to_backend_array(corrections),
    )
    scale = 1 if corrections is None else corrections
    return units, lambda table: np.array(
        [np.bincount(codes, values * scale, units.size) for values in table]
    )


def compute_reference_influences(case, gradients, compute_derivatives):
    """Return influences by (metric, row). `compute_derivatives` returns a segment's (row, sum)."""
    weights = np.ones(len(case.scores)) if case.weights is None else case.weights.astype(float)
    table = np.zeros((len(gradients), len(weights)))
    for column, scores in enumerate(case.scores.T):
        is_positive = case.labels[:, column % case.labels.shape[1]] == 1 + column * case.one_vs_rest
        for group in range(len(case.sizes)):
            rows = case.groups == group
            row_derivatives = compute_derivatives(scores[rows], is_positive[rows], weights[rows])
            row_gradients = gradients[:, column, group, is_positive[rows].astype(int)]
            table[:, rows] += (row_gradients * row_derivatives).sum(axis=2) * weights[rows]
    return table


def create_random_gradients(rng, case, sums):
    """Return gradients that are often zero for some sums, since the backends skip those."""
    shape = (2, case.scores.shape[1], len(case.sizes), 2, len(sums))
    return rng.normal(size=shape) * (rng.random(len(sums)) < 0.7)


def assert_close(actual, expected):
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-9 * max(abs(expected).max(), 1))


def compute_rank_sums(scores, is_positive, weights):
    """Return the `RankSum`s by their pairwise definitions, over the last axis of `weights`."""
    is_at_or_above = (scores[:, None] >= scores).astype(float)
    positives, negatives = weights * is_positive, weights * ~is_positive
    twice_u = (positives @ (1 + is_at_or_above - is_at_or_above.T) * negatives).sum(axis=-1)
    precision_sum = (
        positives * (positives @ is_at_or_above) / (weights @ is_at_or_above + 1e-150)
    ).sum(axis=-1)
    return weights.sum(axis=-1), twice_u, precision_sum


def compute_rank_derivatives(scores, is_positive, weights):
    """Return complex-step derivatives by each row's weight. Rows of weight 0 are irrelevant."""
    stepped = weights + 1e-30j * np.diag(weights > 0)
    return np.transpose(compute_rank_sums(scores, is_positive, stepped)).imag * 1e30


def assert_rank_influences_match(case, rng, unit_count):
    gradients = create_random_gradients(rng, case, RankSum)
    with select_backend(None) as active_backend:
        units, sum_by_unit = create_units(active_backend, rng, len(case.scores), unit_count)
        influences = active_backend.build_ranking(
            case.on(active_backend), return_indices=True
        ).compute_influences(gradients, units)
        assert_close(
            influences,
            sum_by_unit(compute_reference_influences(case, gradients, compute_rank_derivatives)),
        )


def test_rank_influences_match_complex_step(backend):
    given(cases(sizes=st.integers(1, 300)), samples.generators, unit_counts)(
        assert_rank_influences_match
    )()


@pytest.mark.parametrize("shape", ["probabilities", "ties"])
@pytest.mark.parametrize("unit_count", [None, 3000])
def test_rank_influences_match_complex_step_across_tiles(backend, shape, unit_count):
    rng = np.random.default_rng(1)
    case = Case(rng, 900, 2, "float32", shape, groups=2, weights="uniform")
    assert_rank_influences_match(case, rng, unit_count)


def test_row_influences_match_reference(backend):
    @given(cases(samples.FLOATS, ["probabilities", "ties"]), samples.generators, unit_counts)
    def check_case(case, rng, unit_count):
        threshold_score, gradients = (
            rng.choice(case.scores.ravel()),
            create_random_gradients(rng, case, RowSum),
        )

        def compute_derivatives(scores, is_positive, _):
            p = scores.astype(float).clip(0, 1)
            log_loss = -np.log(np.where(is_positive, p, 1 - p).clip(1e-7, 1 - 1e-7))
            return np.transpose(
                [np.ones(len(p)), scores >= threshold_score, log_loss, (is_positive - p) ** 2, p]
            )

        with select_backend(None) as active_backend:
            units, sum_by_unit = create_units(active_backend, rng, len(case.scores), unit_count)
            threshold = to_ordered_bits(threshold_score, threshold_score.dtype)
            influences = active_backend.compute_row_influences(
                case.on(active_backend), threshold, 1e-7, gradients, units
            )
            assert_close(
                influences,
                sum_by_unit(compute_reference_influences(case, gradients, compute_derivatives)),
            )

    check_case()


def test_too_many_influence_values_are_rejected(backend):
    case = Case(np.random.default_rng(0), 5, 1, "float32", "probabilities")
    with (
        select_backend(None) as active_backend,
        pytest.raises(ValueError, match="more than the limit"),
    ):
        active_backend.compute_row_influences(
            case.on(active_backend), 0, 1e-7, np.ones((2, 1, 1, 2, 5)), SamplingUnits(2**31)
        )
