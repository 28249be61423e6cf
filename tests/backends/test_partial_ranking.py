"""Threshold queries, partial areas and DCG, compared with reference implementations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumetrics.backends.dispatch import select_backend
from gpumetrics.backends.protocol import CountRatio, RankingFields, ThresholdQuery
from tests import samples
from tests.agreement import assert_same
from tests.backends.cases import Case, cases
from tests.backends.test_primitives import compute_reference_counts

PRECISION = CountRatio(numerator_tp=1, denominator_tp=1, denominator_fp=1, denominator_constant=0)


def build_queries(positives, negatives):
    """Return queries, each with a function that computes its objective and its constraint."""
    return [
        (
            ThresholdQuery(
                CountRatio(numerator_tp=1),
                CountRatio(numerator_fp=-1, denominator_constant=negatives),
                -0.25,
            ),
            lambda tp, fp: (tp, fp / fp[-1] <= 0.25),
        ),
        (
            ThresholdQuery(CountRatio(numerator_tp=1), PRECISION, 0.4),
            lambda tp, fp: (tp, tp / (tp + fp) >= 0.4),
        ),
        (
            ThresholdQuery(
                PRECISION, CountRatio(numerator_tp=1, denominator_constant=positives), 0.8
            ),
            lambda tp, fp: (tp / (tp + fp), tp / tp[-1] >= 0.8),
        ),
        (
            ThresholdQuery(CountRatio(numerator_tp=-1, numerator_fp=-1), CountRatio(1, 1), 10),
            lambda tp, fp: (-tp - fp, tp + fp >= 10),
        ),
        (
            ThresholdQuery(CountRatio(numerator_tp=0.7, numerator_fp=-0.1)),
            lambda tp, fp: (0.7 * tp - 0.1 * fp, True),
        ),
    ]


def find_reference_point(reference, *segment):
    scores, positives, negatives = compute_reference_counts(*segment)
    tp, fp = positives.cumsum(dtype=float), negatives.cumsum(dtype=float)
    with np.errstate(all="ignore"):
        objectives, is_feasible = reference(tp, fp)
    is_feasible = is_feasible & (positives + negatives > 0)
    if not is_feasible.any():
        return 0.0, 0.0, 0.0, 0.0, scores.dtype.type(0)
    tolerance = 1e-12 if positives.dtype.kind == "f" else 0
    best_index = (
        is_feasible & np.isclose(objectives, objectives[is_feasible].max(), rtol=tolerance, atol=0)
    ).argmax()
    return (
        tp[best_index],
        fp[best_index],
        float(positives[best_index]),
        float(negatives[best_index]),
        scores[best_index],
    )


def assert_operating_points_match(case):
    if case.weights is not None:
        case.weights = np.ceil(case.weights * 2.0) / 2  # Their sums are exact in any order.
    with select_backend(None) as active_backend:
        ranking = active_backend.build_ranking(case.on(active_backend))
        queries, references = zip(
            *build_queries(*ranking.compute_sums(RankingFields.U_STATISTIC)[:2]), strict=True
        )
        points, scalar_query_points = (
            ranking.find_operating_points(list(queries)),
            ranking.find_operating_points([queries[1]]),
        )
    points = points._replace(scores=np.where(points.tp + points.fp > 0, points.scores, False))
    for index, reference in enumerate(references):
        expected = case.table(
            lambda *segment, reference=reference: find_reference_point(reference, *segment)
        )
        assert_same([field[index] for field in points], expected, exactly=True)
    assert_same(scalar_query_points.tp[0], points.tp[1])


def test_operating_points_match_reference(backend):
    given(cases())(assert_operating_points_match)()


@pytest.mark.parametrize("shape", ["probabilities", "ties"])
def test_operating_points_match_reference_across_tiles(backend, shape):
    assert_operating_points_match(Case(np.random.default_rng(0), 30_000, 1, "float32", shape))


@pytest.mark.parametrize("weight", [0.1, 1 / 3])
def test_equal_objectives_select_highest_threshold_despite_rounding(backend, weight):
    rng = np.random.default_rng(0)
    case = Case(rng, 50_000, 1, "float64", "probabilities")
    # Precision is 1/2 at every second row of the first 2,000, and recall is constant after them.
    ranks = (-case.scores).argsort(axis=0).argsort(axis=0)
    case.labels = ((ranks < 2000) & (ranks % 2 == 1)).astype(np.int16)
    queries = [ThresholdQuery(CountRatio(numerator_tp=1)), ThresholdQuery(PRECISION)]
    case.weights = np.full(50_000, weight)
    with select_backend(None) as active_backend:
        points = active_backend.build_ranking(case.on(active_backend)).find_operating_points(
            queries
        )
    assert points.scores.ravel().tolist() == [
        case.scores[ranks == rank].item() for rank in (1999, 1)
    ]


def test_partial_areas_match_reference(backend):
    @given(cases(), st.sampled_from([0.01, 0.3, 1.0]))
    def check_case(case, max_fpr):
        def compute_expected_area(*segment):
            tp, fp = (
                np.append(0.0, counts.cumsum()) for counts in compute_reference_counts(*segment)[1:]
            )
            inside = fp <= (limit := max_fpr * fp[-1])
            x, y = np.append(fp[inside], limit), np.append(tp[inside], np.interp(limit, fp, tp))
            return np.trapezoid(y, x), max(tp[-1] * fp[-1], 1.0)

        with select_backend(None) as active_backend:
            areas = active_backend.build_ranking(case.on(active_backend)).compute_partial_areas(
                max_fpr
            )
        expected, pair_counts = case.table(compute_expected_area)
        assert_same(areas / pair_counts, expected / pair_counts)

    check_case()


def test_dcg_matches_reference(backend):
    @given(cases(), st.sampled_from([1, 10, 700, 9999]), st.booleans(), samples.generators)
    def check_case(case, depth, is_graded, rng):
        discounts = 1 / np.log2(np.arange(depth) + 2)
        grades = rng.integers(1, 4 if is_graded else 2, len(case.scores)).astype(float)

        def compute_expected_dcg(scores, gains, _):
            padded_discounts = np.append(discounts, np.zeros(len(scores)))
            return [
                sum(
                    gains[scores == score].sum()
                    * padded_discounts[(scores > score).sum() : (scores >= score).sum()].mean()
                    for score in np.unique(scores)[::-1][:depth]
                )
            ]

        case.weights = None
        with select_backend(None) as active_backend:
            ranking = active_backend.build_ranking(
                case.on(active_backend), return_indices=is_graded
            )
            sums = ranking.compute_dcg(
                discounts, active_backend.to_backend_array(grades) if is_graded else None
            )
        case.weights = grades
        np.testing.assert_allclose(sums, case.table(compute_expected_dcg)[0], rtol=1e-11)

    check_case()


def test_dcg_of_tied_scores_is_mean_over_permutations(backend):
    case = Case(np.random.default_rng(0), 4, 1, "float32", "constant")
    case.labels[:, 0], grades = [1, 0, 1, 1], np.array([3.0, 0, 1, 2])
    discounts = np.array([1, 0.5, 0.25])
    with select_backend(None) as active_backend:
        ranking = active_backend.build_ranking(case.on(active_backend), return_indices=True)
        dcg = ranking.compute_dcg(discounts, active_backend.to_backend_array(grades))
    orders = itertools.permutations(grades)
    assert dcg.item() == pytest.approx(np.mean([order[:3] @ discounts for order in orders]))
