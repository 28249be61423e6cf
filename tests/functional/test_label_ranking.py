import pytest
from hypothesis import given, settings

import gpumetrics as gm
from tests.functional.references import assert_matches_sklearn
from tests.samples import generators, score_matrices


def test_ranking_metrics_match_scikit_learn(backend):
    @settings(max_examples=20)
    @given(score_matrices(), generators)
    def check_sample(sample, rng):
        scores, weights = sample
        grades, options = rng.integers(0, 3, scores.shape), {"sample_weight": weights}
        for k in (None, 2):
            assert_matches_sklearn("ndcg_score", grades, scores, k=k, **options)
            assert_matches_sklearn("dcg_score", grades - 0.5, scores, k=k, log_base=10, **options)
        for name in (
            "coverage_error",
            "label_ranking_average_precision_score",
            "label_ranking_loss",
        ):
            assert_matches_sklearn(name, grades == 0, scores, **options)

    check_sample()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gm.ndcg_score([[1, -1]], [[1, 2]]), "non-negative gains"),
        (lambda: gm.ndcg_score([1, 0], [1, 2]), "two items or more"),
        (lambda: gm.dcg_score([[1, 0]], [[1, 2]], k=0), "k must be"),
        (lambda: gm.coverage_error([[1, 2]], [[1, 2]]), "only 0 and 1"),
    ],
)
def test_invalid_ranking_input_raises(backend, call, message):
    with pytest.raises(ValueError, match=message):
        call()
