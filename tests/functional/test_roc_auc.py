from fractions import Fraction

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumetrics as gm
from gpumetrics.backends.protocol import RankingSums
from gpumetrics.metrics import ranking
from tests.agreement import assert_agreement
from tests.functional.references import assume_positive_support, averages, wrap_with_ranks
from tests.samples import (
    SCORE_DTYPES,
    binary_samples,
    multiclass_samples,
    multilabel_samples,
    probability_samples,
    softmax,
)


@pytest.mark.parametrize("dtype", SCORE_DTYPES)
def test_roc_auc_agrees(dtype):
    @settings(max_examples=settings().max_examples // 2)
    @given(binary_samples(dtype))
    def check_sample(sample):
        reference = wrap_with_ranks(sklearn.metrics.roc_auc_score)
        assert_agreement("roc_auc_score", sample, exact=True, reference=reference)

    check_sample()


@pytest.mark.parametrize(
    ("y_true", "y_score", "expected"),
    [
        pytest.param([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8], 0.75, id="textbook"),
        pytest.param([0, 0, 1, 1], np.float32([40, 41, 42, 43]), 1, id="no sigmoid"),
        pytest.param([0, 1, 0, 1], [1e-60, 3e-60, 2e-60, 4e-60], 1, id="no narrowing"),
        pytest.param([0, 1], np.float32([1e-42, 2e-42]), 1, id="subnormals"),
        pytest.param([0, 1], [-0.0, 0.0], 0.5, id="signed zero"),
        pytest.param([1, 1, 2, 2], [0.1, 0.2, 0.7, 0.8], 1, id="labels 1 and 2"),
        pytest.param([1, 1, 0, 0], [0.1, 0.5, 0.4, 0.9], 0.25, id="no guessed direction"),
        pytest.param([0, 1], np.int64([2**62, 2**62 + 1]), 1, id="integers past float64"),
        pytest.param([1, 0, 1], [1.7e308, -1.7e308, 5e-324], 1, id="full float range"),
        pytest.param(["b", "a"], [[0.2, 0.8], [0.6, 0.4]], 1, id="predict_proba"),
    ],
)
def test_auc_matches_known_values(backend, y_true, y_score, expected):
    assert gm.roc_auc_score(y_true, y_score) == expected


def test_float32_weights_are_summed_in_float64(backend):
    weights = np.float32([2**24, 1, 1, 1])
    value = gm.roc_auc_score([1, 1, 1, 0], [0.9, 0.8, 0.1, 0.5], sample_weight=weights)
    assert value == (2**24 + 1) / (2**24 + 2)


@pytest.mark.parametrize("weight", [5e-324, 1e-200, 1e200, np.float32(1e-44)])
def test_auc_is_invariant_to_weight_scale(backend, weight):
    weights = np.full(4, weight)
    assert gm.roc_auc_score([0, 0, 1, 1], [1, 4, 3, 8], sample_weight=weights) == pytest.approx(
        0.75
    )


@pytest.mark.parametrize(("y_true", "weights"), [([1, 1, 1], None), ([1, 0, 1], [1, 0, 1])])
def test_single_class_gives_nan_and_warns_at_call_site(backend, y_true, weights):
    with pytest.warns(gm.UndefinedMetricWarning, match="one class") as caught:
        assert np.isnan(gm.roc_auc_score(y_true, [1, 2, 3], sample_weight=weights))
    assert caught[0].filename == __file__


def test_auc_is_rounded_once_past_2_to_the_53():
    rng = np.random.default_rng(0)
    positives, negatives = rng.integers(2**30, 2**31, (2, 200))
    doubled_u_statistics = rng.integers(0, 2 * positives * negatives)
    values = ranking.compute_roc_auc(
        RankingSums(positives, negatives, doubled_u_statistics, *np.zeros((3, 200)))
    )
    fractions = map(Fraction, doubled_u_statistics.tolist(), (2 * positives * negatives).tolist())
    assert values.tolist() == [float(fraction) for fraction in fractions]


@given(multiclass_samples(), averages)
def test_one_vs_rest_agrees(sample, average):
    assert_agreement("roc_auc_score", sample, exact=True, average=average, multi_class="ovr")


@given(multiclass_samples(), st.sampled_from(["macro", "weighted", "micro"]), st.booleans())
def test_one_vs_one_agrees(sample, average, keep_weights):
    sample = sample if keep_weights else sample._replace(weights=None)
    assert_agreement("roc_auc_score", sample, exact=True, average=average, multi_class="ovo")


@given(
    multilabel_samples(scored=True) | probability_samples(),
    averages,
    st.sampled_from([None, 0.1, 0.5, 1]),
)
def test_partial_and_multilabel_auc_agree(sample, average, max_fpr):
    if sample.weights is not None:  # scikit-learn's search fails on a class with no weight.
        sample = sample._replace(weights=sample.weights + 1)
    assume_positive_support(sample, average)
    assert_agreement("roc_auc_score", sample, average=average, max_fpr=max_fpr)


def test_partial_auc_matches_known_value(backend):
    value = gm.roc_auc_score([1, 0, 1, 1, 0], [0.9, 0.8, 0.7, 0.6, 0.5], max_fpr=0.25)
    assert value == pytest.approx(13 / 21, abs=1e-15)


@pytest.mark.parametrize("average", ["macro", None])
def test_columns_named_after_classes_are_matched_by_name(backend, pd, average):
    rng = np.random.default_rng(0)
    y_true, scores = rng.choice(["F", "L", "VF"], 50), softmax(rng.normal(size=(50, 3)))
    frame = pd.DataFrame(scores, columns=["F", "L", "VF"])[["VF", "F", "L"]]
    for function, options in [
        (gm.roc_auc_score, {"multi_class": "ovr"}),
        (gm.average_precision_score, {}),
    ]:
        by_name, by_position = (
            function(y_true, s, average=average, **options) for s in (frame, scores)
        )
        assert by_name == pytest.approx(by_position, abs=1e-15)
    assert gm.roc_auc_score(["a", "b"], pd.DataFrame({"b": [0.1, 0.7], "a": [0.9, 0.3]})) == 1
    with pytest.raises(ValueError, match="named after classes, but not one for each"):
        gm.roc_auc_score(y_true, frame.rename(columns={"VF": "very fast"}), multi_class="ovr")


def test_rows_must_sum_to_one_within_a_percent(backend):
    assert gm.roc_auc_score([0, 1, 2], np.full((3, 3), 0.33), multi_class="ovr") == 0.5
    with pytest.raises(ValueError, match=r"row 0 of y_score sums to 0\.9\. Apply softmax"):
        gm.roc_auc_score([0, 1, 2], np.full((3, 3), 0.3), multi_class="ovr")


@pytest.mark.parametrize("absent", [0, 2, 3])
def test_one_vs_one_excludes_absent_class(backend, absent):
    rng = np.random.default_rng(0)
    y_true, scores = (
        rng.choice(np.delete(np.arange(4), absent), 50),
        softmax(rng.normal(size=(50, 4))),
    )
    options = {"multi_class": "ovo", "labels": [0, 1, 2, 3]}
    expected = sklearn.metrics.roc_auc_score(y_true, scores, **options)
    assert gm.roc_auc_score(y_true, scores, **options) == pytest.approx(expected, abs=1e-15)
