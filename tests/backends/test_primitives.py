"""Each primitive on each backend, compared with a simple reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumetrics.backends.cuda import tuning
from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import (
    CURVE_STEP_OFFSET,
    LossRequest,
    LossTotals,
    RankingFields,
    RankingSums,
    to_host,
)
from gpumetrics.backends.value_range import to_ordered_bits
from gpumetrics.statistics.sorting import rank_columns
from tests import samples
from tests.agreement import assert_same
from tests.backends.cases import Case, cases


def compute_reference_counts(scores, positives, negatives):
    distinct, score_indices = np.unique(scores, return_inverse=True)
    counts = (
        np.bincount(score_indices, weights).astype(weights.dtype)
        for weights in (positives, negatives)
    )
    return distinct[::-1], *(weights[::-1] for weights in counts)


def slow_summary(*segment):
    _, positives, negatives = compute_reference_counts(*segment)
    tp, fp = positives.cumsum(), negatives.cumsum()
    sizes = np.where(positives > 0, positives + negatives, 1)
    remaining = tp[-1] - (tp + fp - positives - negatives)
    return (
        tp[-1],
        fp[-1],
        (negatives * (2 * tp - positives)).sum(),
        (positives * tp / np.where(positives > 0, tp + fp, 1)).sum(),
        (positives * np.clip(remaining / sizes, 0, 1)).sum(),
        float(np.abs(tp * fp[-1] - fp * tp[-1]).max()),
    )


def compute_reference_curve(*segment):
    counts = np.transpose(compute_reference_counts(*segment)[1:]).astype(float)
    prefix_sums = counts.cumsum(axis=0)
    curve_samples = np.zeros((21, 5))
    if prefix_sums[-1].all():
        steps = np.floor(
            20 * (prefix_sums / prefix_sums[-1]).mean(axis=1) + CURVE_STEP_OFFSET
        ).astype(int)
        is_sampled = np.diff(steps, prepend=0) > 0
        curve_samples[steps[is_sampled]] = np.c_[
            prefix_sums - counts, prefix_sums, compute_reference_counts(*segment)[0]
        ][is_sampled]
    return [curve_samples]


def assert_ranking_matches(case):
    with select_backend(None) as active_backend:
        ranking = active_backend.build_ranking(case.on(active_backend))
        u_sums, all_sums = (
            ranking.compute_sums(RankingFields.U_STATISTIC),
            ranking.compute_sums(RankingFields.ALL, curve_steps=20),
        )
        curve_sums = ranking.compute_sums(RankingFields.U_STATISTIC, curve_steps=20)
        score_counts, precision_sums = (
            ranking.compute_score_counts(),
            ranking.compute_sums(RankingFields.PRECISION),
        )
    expected = RankingSums(*case.table(slow_summary))
    assert_same(u_sums[:3], expected[:3])
    assert_same([precision_sums[:4], all_sums[:4]], [expected[:4]] * 2)
    # These two are differences, so their error is relative to the totals.
    total = np.maximum(expected.positives + expected.negatives, 1)
    assert_same(all_sums.break_even_tp / total, expected.break_even_tp / total)
    assert_same(all_sums.ks_numerator / total**2, expected.ks_numerator / total**2)
    assert_same(curve_sums.curve_samples, all_sums.curve_samples)
    assert_same(
        all_sums.curve_samples / total[..., None, None],
        case.table(compute_reference_curve)[0] / total[..., None, None],
    )

    tables = [compute_reference_counts(*segment) for segment in case.segments()]
    scores, *class_counts = map(np.concatenate, zip(*tables, strict=True))
    assert_same(score_counts.scores, scores, exactly=True)
    assert_same(score_counts[1:3], class_counts)
    assert np.diff(score_counts.offsets).tolist() == [len(table[0]) for table in tables]


def test_ranking_matches_reference(backend):
    given(cases())(assert_ranking_matches)()


@pytest.mark.parametrize(
    ("dtype", "shape", "column_count", "groups", "weights"),
    [
        ("float32", "probabilities", 1, 1, None),
        ("float16", "logits", 2, 1, None),
        ("float64", "logits", 1, 1, "uniform"),
        ("float64", "close", 1, 1, "counts"),
        ("float32", "constant", 1, 1, None),
        ("float32", "ties", 1, 300, "zeros"),
        ("float64", "any", 1, 5, None),
        ("int32", "any", 1, 300, None),
    ],
)
@pytest.mark.slow
def test_ranking_matches_reference_across_blocks(
    backend, dtype, shape, column_count, groups, weights
):
    rng = np.random.default_rng(0)
    assert_ranking_matches(
        Case(
            rng, 280_001 // column_count, column_count, dtype, shape, "per_column", groups, weights
        )
    )


def test_ranking_matches_reference_with_many_mixed_ties(backend):
    case = Case(np.random.default_rng(0), 200_000, 1, "float32", "probabilities")
    case.scores = case.scores.round(5)
    assert_ranking_matches(case)


@pytest.mark.parametrize("weights", [None, "uniform"])
def test_separately_sorted_columns_match_reference(backend, monkeypatch, weights):
    monkeypatch.setattr(tuning, "MIN_SEPARATE_SORT_ROWS", 100)
    rng = np.random.default_rng(0)
    assert_ranking_matches(Case(rng, 301, 3, "float32", "logits", "one_vs_rest", 4, weights))


@pytest.mark.parametrize("label_layout", ["shared", "one_vs_rest", "per_column"])
def test_column_batches_match_reference(backend, monkeypatch, label_layout):
    case = Case(np.random.default_rng(0), 100, 7, "float32", "ties", label_layout)
    with select_backend(None) as active_backend:
        monkeypatch.setattr(active_backend, "sort_batch_elements", 300)
        sums = rank_columns(active_backend, case.on(active_backend)).compute_sums(RankingFields.ALL)
    assert_same(sums[:6], case.table(slow_summary))


def test_large_weights_do_not_reduce_precision_of_other_groups(backend):
    case = Case(np.random.default_rng(0), 500, 1, "float32", "logits", groups=4, weights="uniform")
    case.weights *= 1e9 ** (case.groups % 2 == 0)
    assert_ranking_matches(case)


def test_binary_confusion_matches_reference(backend):
    @given(cases(), samples.generators)
    def check_case(case, rng):
        threshold = rng.choice(case.scores.ravel())
        threshold_bits = (
            to_ordered_bits(threshold, threshold.dtype)
            if threshold.dtype.kind == "f"
            else int(threshold)
        )

        def count_expected(scores, *class_weights):
            return [
                [
                    [weights[scores < threshold].sum(), weights[scores >= threshold].sum()]
                    for weights in class_weights[::-1]
                ]
            ]

        with select_backend(None) as active_backend:
            assert_same(
                [active_backend.count_binary_confusion(case.on(active_backend), threshold_bits)],
                case.table(count_expected),
            )

    check_case()


def test_loss_sums_match_reference(backend):
    @given(cases(samples.FLOATS, ["probabilities", "ties", "tiny", "logits"]), st.integers(0, 12))
    def check_case(case, bin_count):
        def compute_expected(scores, positives, negatives):
            p = scores.astype(float).clip(0, 1)
            class_terms = [(positives, p), (negatives, 1 - p)]
            in_bin = (
                np.minimum(np.floor(p * bin_count), bin_count - 1) == np.arange(bin_count)[:, None]
            )
            return LossTotals(
                sum(
                    -weights @ np.log(probability.clip(1e-7, 1 - 1e-7))
                    for weights, probability in class_terms
                ),
                positives @ (1 - p) ** 2 + negatives @ p**2,
                float(
                    sum(
                        ((weights > 0) & (probability < 1e-7)).sum()
                        for weights, probability in class_terms
                    )
                ),
                in_bin @ negatives.astype(float),
                in_bin @ positives.astype(float),
                in_bin @ ((positives + negatives) * p),
            )

        with select_backend(None) as active_backend:
            assert_same(
                active_backend.sum_losses(
                    case.on(active_backend), LossRequest(1e-7, True, bin_count)
                ),
                case.table(compute_expected),
            )

    check_case()


@pytest.mark.parametrize("dtype", samples.SCORE_DTYPES)
def test_value_range_matches_numpy(backend, dtype):
    rng = np.random.default_rng(0)
    for shape, size in zip(
        samples.FLOAT_SHAPES * 2, [1, 33, 2049, (7, 3), (300, 9)] * 3, strict=False
    ):
        for values in (scores := samples.make_scores(rng, size, dtype, shape), scores // 1):
            with select_backend(None) as active_backend:
                (value_range,) = active_backend.compute_value_ranges(
                    active_backend.to_backend_array(values)[::-1]
                )
            assert (value_range.minimum, value_range.maximum) == (values.min(), values.max())
            assert value_range.is_integral == (values // 1 == values).all()
            if dtype in samples.FLOATS:
                min_magnitude = np.abs(values[values != 0]).min() if values.any() else 0
                assert value_range.min_magnitude_bits == to_ordered_bits(
                    min_magnitude, values.dtype
                )


@pytest.mark.parametrize("size", [1, 8, 9, 513, 40_000])
def test_inclusive_sum_is_accurate_and_non_decreasing(backend, size):
    weights = np.random.default_rng(size).lognormal(0, 20, size)
    with select_backend(None) as active_backend:
        prefix_sums = to_host(
            active_backend.compute_inclusive_sum(active_backend.to_backend_array(weights))
        )
    np.testing.assert_allclose(prefix_sums, weights.cumsum(), rtol=1e-13)
    assert (np.diff(prefix_sums) >= 0).all()


def assert_placements_match(case):
    case.weights = None
    with select_backend(None) as active_backend:
        placements = to_host(
            active_backend.build_ranking(
                case.on(active_backend), return_indices=True
            ).compute_placements()
        )
    segments = iter(case.segments())
    for column in placements:
        for group in range(len(case.sizes)):
            scores, positives, _ = next(segments)
            for class_mask in (positives > 0, positives == 0):
                others = np.sort(scores[~class_mask])
                twice_below = sum(
                    others.searchsorted(scores[class_mask], end) for end in ("left", "right")
                )
                assert (
                    column[case.groups == group][class_mask] == 2 * len(others) - twice_below
                ).all()


def test_placements_match_reference(backend):
    given(cases())(assert_placements_match)()


@pytest.mark.parametrize("shape", ["probabilities", "ties", "constant"])
def test_placements_match_reference_across_blocks(backend, shape):
    assert_placements_match(Case(np.random.default_rng(0), 140_001, 2, "float32", shape))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint64"])
@pytest.mark.parametrize("shape", ["any", "ties", "close"])
def test_dense_ranks_match_numpy_unique(backend, dtype, shape):
    values = samples.make_scores(np.random.default_rng(0), 3001, dtype, shape)
    with select_backend(None) as active_backend:
        backend_values = active_backend.to_backend_array(values)
        distinct, ranks = map(
            to_host,
            active_backend.compute_dense_ranks(
                backend_values, *active_backend.compute_value_ranges(backend_values)
            ),
        )
    assert np.array_equal(distinct, np.unique(values))
    assert np.array_equal(distinct[ranks], values)
