import copy
import gc
import pickle
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumetrics as gm
from gpumetrics.backends import sorted_runs
from gpumetrics.engine.streaming import buffers
from gpumetrics.statistics import confusion_counts
from tests import samples
from tests.api.batches import (
    ROWS,
    STREAMS,
    assert_same_result,
    every_stream,
    every_weighting,
)

rng = np.random.default_rng(0)


@pytest.fixture
def unbuffered(monkeypatch):
    """Reduce each batch immediately, into many short score ranges."""
    monkeypatch.setattr(buffers, "MIN_CAPACITY", 1)
    monkeypatch.setattr(buffers.BatchBuffer, "adjust_capacity", lambda self, *_, **__: self)
    monkeypatch.setattr(sorted_runs, "SCORES_PER_RANGE", 8)


def create_evaluator(y_true, y_score, weights=None, split_indices=(), **options):
    evaluator = gm.Evaluator(**options)
    for rows in np.split(np.arange(len(y_true)), split_indices):
        evaluator.update(y_true[rows], y_score[rows], None if weights is None else weights[rows])
    return evaluator


def assert_stream_matches_evaluate(stream, weights):
    y_true, y_score, options = stream
    result = create_evaluator(
        y_true, y_score, weights, [1, 1, 9, 30, ROWS - 1], **options
    ).compute()
    expected = gm.evaluate(y_true, y_score, sample_weight=weights, **options)
    assert_same_result(result, expected, exactly=weights is None)
    assert result.backend == expected.backend


@every_stream
@every_weighting
def test_unbuffered_batches_match_evaluate(backend, unbuffered, stream, weights):
    assert_stream_matches_evaluate(stream, weights)


@every_stream
@every_weighting
def test_buffered_batches_match_evaluate(backend, stream, weights):
    assert_stream_matches_evaluate(stream, weights)


@every_stream
def test_pickled_evaluators_merge_in_any_order(backend, stream):
    y_true, y_score, options = stream
    evaluators = [
        create_evaluator(y_true[rows], y_score[rows], **options)
        for rows in np.split(np.arange(ROWS), 4)
    ]
    a, b, c, d = (pickle.loads(pickle.dumps(evaluator)) for evaluator in evaluators)
    merged = gm.Evaluator(**options).merge(d).merge(b.merge(evaluators[0])).merge(c)
    expected = gm.evaluate(y_true, y_score, **options)
    # A note may name a row index, which depends on the merge order.
    expected.notes, result = [], merged.compute()
    result.notes = []
    assert_same_result(result, expected, exactly=True)
    assert a.merge(evaluators[1]).merge(c).merge(d).compute().rows == ROWS


def test_random_streams_match_evaluate(unbuffered):
    @given(
        samples.generators,
        st.sampled_from(samples.SCORE_DTYPES),
        st.sampled_from(samples.FLOAT_SHAPES),
    )
    def check_stream(rng, dtype, shape):
        y_true, y_score = rng.random(300) < 0.3, samples.make_scores(rng, 300, dtype, shape)
        evaluator = create_evaluator(
            y_true, y_score, split_indices=np.sort(rng.integers(0, 300, 9))
        )
        assert_same_result(evaluator.compute(), gm.evaluate(y_true, y_score), exactly=True)

    check_stream()


@pytest.mark.parametrize(
    ("y_true", "y_score", "expected_auc"),
    [([0, 0, 1, 1], [0.8, 0.9, 1.1, 1.2], 1), ([0, 1, 0, 1], [0.1, 0.2, 0.7, 0.8], 0.75)],
)
def test_score_format_is_inferred_from_all_batches(
    backend, unbuffered, y_true, y_score, expected_auc
):
    assert (
        create_evaluator(np.array(y_true), np.array(y_score), split_indices=[2]).compute()[
            "roc_auc"
        ]
        == expected_auc
    )


def test_batches_may_differ_in_type_and_weights(unbuffered):
    evaluator = gm.Evaluator()
    evaluator.update([0, 1], [0, 1])
    evaluator.update([1, 0], np.float16([0.25, 0.5]), [2, 1])
    evaluator.compute()
    evaluator.update([1.0, 0.0], [0.5 + 1e-12, 0.5], [0.5, 1])
    evaluator.update([], [])
    y_score, weights = [0, 1, 0.25, 0.5, 0.5 + 1e-12, 0.5], [1, 1, 2, 1, 0.5, 1]
    expected = gm.evaluate([0, 1, 1, 0, 1, 0], y_score, sample_weight=weights)
    assert_same_result(evaluator.compute(), expected, exactly=False)


def test_many_distinct_integers_are_read_as_scores(unbuffered, monkeypatch):
    monkeypatch.setattr(confusion_counts, "MAX_BINARY_PREDICTED_LABELS", 10)
    y_true, y_score = rng.random(200) < 0.5, rng.integers(-(2**62), 2**62, 200)
    evaluator = create_evaluator(y_true, y_score, split_indices=[5, 100])
    assert_same_result(evaluator.compute(), gm.evaluate(y_true, y_score), exactly=True)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({}, ([0, 1], [0.5, np.nan]), "missing value"),
        ({}, ([0, 1], [0.5]), "2 rows"),
        ({}, ([], [0.5]), "no rows"),
        ({}, ([2], [0.5]), "invalid label"),
        ({}, (["a"], [0.5]), "first numbers, then text"),
        ({}, ([0], [[0.5, 0.5]]), "first one column, then 2 columns"),
        ({}, ([0], [0.5], [-1]), "negative"),
        ({}, ([0], [0.5], [1e300]), "weights go up to"),
        ({"labels": [0, 1]}, ([2], [1]), "does not list"),
        ({"metrics": "log_loss"}, ([0], [9.5]), "log_loss does not apply"),
        ({"threshold": 1e-9}, ([0], np.float16([0.5])), "would become 0"),
    ],
)
def test_rejected_batch_leaves_state_unchanged(backend, unbuffered, options, batch, message):
    evaluator = create_evaluator(*STREAMS["probabilities"][:2], **options)
    before = evaluator.compute()
    with pytest.raises(ValueError, match=message):
        evaluator.update(*batch)
    assert_same_result(evaluator.compute(), before, exactly=True)


def test_columns_cannot_change_their_classes(unbuffered):
    evaluator = create_evaluator(np.array([0, 2]), np.full((2, 3), 1 / 3))
    with pytest.raises(ValueError, match="Pass labels"):
        evaluator.update([7], np.full((1, 3), 1 / 3))


def test_incompatible_merge_and_empty_compute_are_rejected():
    with pytest.raises(ValueError, match=r"differ in threshold: None and 0\.3"):
        gm.Evaluator().merge(gm.Evaluator(threshold=0.3))
    evaluator = create_evaluator(np.array([0, 1]), np.array([0.1, 0.2]), np.zeros(2))
    with pytest.raises(ValueError, match="sample_weight is zero"):
        evaluator.compute()
    evaluator.reset()
    with pytest.raises(ValueError, match="no rows"):
        evaluator.compute()


def test_pickle_from_other_version_is_rejected(monkeypatch):
    pickled = pickle.dumps(gm.Evaluator())
    monkeypatch.setattr("gpumetrics.version.VERSION", "other")
    with pytest.raises(ValueError, match="which pickled"):
        pickle.loads(pickled)


def test_update_keeps_no_reference_to_input_arrays(backend):
    torch = pytest.importorskip("torch")
    y_true, y_score = np.array([0, 1]), torch.tensor([0.1, 0.9], requires_grad=True)
    evaluator, references = gm.Evaluator(), [weakref.ref(y_true), weakref.ref(y_score)]
    evaluator.update(y_true, y_score)
    y_true[:], y_score.data[:] = [1, 0], 0.5
    del y_true, y_score
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert evaluator.compute()["roc_auc"] == 1


def test_device_batches_pickle_as_host_data(cupy):
    y_true, y_score, _ = STREAMS["absent class"]
    evaluator = gm.Evaluator()
    evaluator.update(cupy.asarray(y_true), cupy.asarray(y_score))
    assert b"cupy" not in (pickled := pickle.dumps(evaluator))
    assert b"emulator" not in pickled
    assert pickle.loads(pickled).compute()["roc_auc"] == gm.evaluate(y_true, y_score)["roc_auc"]


def test_state_size_is_bounded_by_distinct_scores():
    evaluator, y_true = gm.Evaluator(), rng.random(50_000) < 0.3
    for _ in range(40):
        evaluator.update(y_true, rng.integers(0, 100, 50_000) / 100)
        assert evaluator._state.buffer.element_count < 400_000
    assert len(pickle.dumps(evaluator)) < 10_000


@pytest.mark.parametrize("name", ["probabilities", "binary labels", "class probabilities"])
def test_counts_stay_exact_past_64_bits_of_pairs(unbuffered, name):
    y_true, y_score, _ = STREAMS[name]
    evaluator, expected = create_evaluator(y_true, y_score), gm.evaluate(y_true, y_score)
    for _ in range(40):
        evaluator.merge(evaluator)
    result = evaluator.compute()
    assert (result.rows, result["roc_auc"]) == (ROWS << 40, expected["roc_auc"])
    assert (result.confusion_matrix == expected.confusion_matrix << 40).all()
    assert dict(result) == pytest.approx(dict(expected), abs=1e-12)


def test_single_concordant_pair_in_huge_stream_is_counted(unbuffered):
    evaluator = create_evaluator(np.array([1, 0]), np.array([0.25, 0.75]))
    for _ in range(35):
        evaluator.merge(evaluator)
    evaluator.update([1, 0], [0.5, 0.375])
    assert evaluator.compute()["roc_auc"] == float(Fraction(1, (2**35 + 1) ** 2))


def test_bounds_contain_exact_roc_auc(backend, unbuffered):
    @settings(max_examples=25)
    @given(
        samples.generators,
        st.sampled_from(["float32", "float64", "int64"]),
        st.sampled_from(samples.FLOAT_SHAPES),
        st.sampled_from([2, 3, 50]),
        st.booleans(),
    )
    def check_bounds(rng, dtype, shape, max_thresholds, weighted):
        y_true, y_score = np.arange(200) % 3 == 0, samples.make_scores(rng, 200, dtype, shape)
        weights = rng.random(200) if weighted else None
        options = {"threshold": 1, "max_thresholds": max_thresholds}
        result = create_evaluator(y_true, y_score, weights, [3, 90], **options).compute()
        exact = gm.evaluate(y_true, y_score, threshold=1, sample_weight=weights)
        low, high = result.bounds["roc_auc"]
        assert low <= exact["roc_auc"] <= high
        assert len(result.curves["fpr"]) <= max_thresholds + 1
        for metric in exact.keys() - set(result.approximate):
            assert result[metric] == pytest.approx(exact[metric], abs=1e-12)
        single_batch_result = create_evaluator(y_true, y_score, weights, **options).compute()
        assert single_batch_result.bounds["roc_auc"] == pytest.approx((low, high), abs=1e-12)

    check_bounds()


def test_quantized_metrics_are_marked_and_bounded():
    y_true, y_score = rng.integers(0, 3, 200_000), samples.softmax(rng.normal(size=(200_000, 3)))
    evaluator = create_evaluator(y_true, y_score, split_indices=[70_000], max_thresholds=2048)
    result = evaluator.compute()
    low, high = result.bounds["roc_auc"]
    assert low < gm.evaluate(y_true, y_score, "roc_auc")["roc_auc"] < high < low + 0.01
    assert result.approximate == ["roc_auc", "average_precision", "ks", "break_even"]
    assert "~0.5" in str(result) or "~0.49" in str(result)
    assert len(pickle.dumps(evaluator)) < 3 * 2048 * 16

    exact_result = create_evaluator(
        np.array([0, 1]), np.array([0.2, 0.3]), max_thresholds=2
    ).compute()
    assert (exact_result.bounds, exact_result.approximate) == ({"roc_auc": (1, 1)}, [])


def test_data_frame_batches_are_matched_by_column_name(unbuffered, pd):
    y_true, y_score, _ = STREAMS["class probabilities"]
    frame, evaluator = pd.DataFrame(y_score, columns=list("012345")).iloc[:, ::-1], gm.Evaluator()
    for rows in (slice(5), slice(5, None)):
        evaluator.update(y_true[rows], frame[rows])
    assert_same_result(evaluator.compute(), gm.evaluate(y_true, frame), exactly=True)

    truth, evaluator = pd.DataFrame({"a": [0, 1], "b": [1, 1]}), gm.Evaluator()
    evaluator.update(truth, np.eye(2))
    with pytest.raises(ValueError, match="differ in their columns"):
        evaluator.update(truth[["b", "a"]], np.eye(2))


def test_invalid_predicted_labels_are_rejected_in_update():
    evaluator = gm.Evaluator(labels=[0, 1, 2])
    for batch, message in [(([0], [9]), "does not list: 9"), (([0], ["a"]), "must both be text")]:
        with pytest.raises(ValueError, match=message):
            evaluator.update(*batch)


def test_copy_does_not_share_state_with_original():
    evaluator = create_evaluator(np.array([0, 1]), np.array([0.1, 0.2]))
    copy.copy(evaluator).update([0], [0.9])
    assert evaluator.compute()["roc_auc"] == 1


@pytest.mark.parametrize("centre", [-12, -6, 0, 6, 12])
def test_quantization_is_equally_precise_near_zero_and_one(backend, centre):
    rng = np.random.default_rng(0)
    y_true = rng.random(20_000) < 0.02
    y_score = 1 / (1 + np.exp(-rng.normal(centre + 5 * y_true, 2.5)))
    low, high = (
        create_evaluator(y_true, y_score, split_indices=[999], max_thresholds=1000)
        .compute()
        .bounds["roc_auc"]
    )
    assert low <= gm.roc_auc_score(y_true, y_score) <= high < low + 0.01


def test_adjacent_floats_stay_distinct_within_max_thresholds():
    edges = np.array([-2, -1, -0.5, 0, 0.5, 0.75, 1, 2])
    y_score = np.sort([np.nextafter(edges, -9), edges, np.nextafter(edges, 9)], axis=None)
    y_true = np.arange(len(y_score)) % 2
    result = create_evaluator(y_true, y_score, max_thresholds=len(y_score)).compute()
    assert (result["roc_auc"], result.approximate) == (gm.roc_auc_score(y_true, y_score), [])


def test_weights_with_shuffled_index_are_rejected(pd):
    with pytest.raises(ValueError, match="different orders"):
        gm.Evaluator().update(pd.Series([0, 1]), np.array([0.1, 0.2]), pd.Series([1, 2], [1, 0]))


@pytest.mark.parametrize(
    "first", [([0, 2], [[3.0, 1, 0], [0, 1, 2]]), ([0, 1, 2], [0, 2, 2])], ids=["logits", "labels"]
)
def test_unsupported_metric_is_rejected_in_first_update(first):
    with pytest.raises(ValueError, match="roc_auc does not apply"):
        gm.Evaluator("roc_auc").update(*first)


@pytest.mark.parametrize("name", ["probabilities", "labels", "class probabilities"])
def test_compute_flushes_buffer_for_additive_statistics(name):
    y_true, y_score, _ = STREAMS[name]
    evaluator = gm.Evaluator("accuracy")
    for _ in range(3):
        evaluator.update(y_true, y_score)
        assert evaluator.compute()["accuracy"] == gm.evaluate(y_true, y_score)["accuracy"]
        assert not evaluator._state.buffer.batches


def test_clipping_note_counts_rows_of_integer_valued_scores(unbuffered):
    y_true, y_score = np.array([0, 0, 0, 1, 1, 1]), np.array([1, 1, 1, 0, 1, 0.5])
    weights = np.array([0.5, 0, 2, 1, 1, 1])
    result = create_evaluator(y_true, y_score, weights, [2, 5]).compute()
    assert "in 3 rows" in result.notes[0]


def test_long_sorted_runs_merge_in_every_dtype(unbuffered):
    y_true = rng.random(3000) < 0.3
    for dtype, shape in [("f4", "logits"), ("f8", "any"), ("f2", "probabilities"), ("i8", "any")]:
        y_score = rng.choice(samples.make_scores(rng, 2000, dtype, shape), 3000)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sorted_runs, "SCORES_PER_RANGE", 1000)
            result = create_evaluator(y_true, y_score, split_indices=[900, 2000]).compute()
        assert_same_result(result, gm.evaluate(y_true, y_score), exactly=True)


@pytest.mark.parametrize("defer_checks", [False, True])
@pytest.mark.parametrize("shape", [(3,), (3, 4)], ids=["binary", "multiclass"])
def test_all_labels_ignored_raises_with_ignore_index(defer_checks, shape):
    evaluator = gm.Evaluator("f1", from_logits=True, ignore_index=-100, defer_checks=defer_checks)
    evaluator.update(np.full(3, -100), np.full(shape, 2.0))
    for candidate in evaluator, evaluator.emptied().merge(evaluator):
        with pytest.raises(ValueError, match="ignore_index=-100"):
            candidate.compute()
    evaluator.update(np.ones(3, int), np.full(shape, 2.0))
    assert evaluator.compute().rows == 3


def test_label_matrix_that_starts_as_zeros_and_ones_asks_for_task():
    def evaluate_batches(**options):
        evaluator = gm.Evaluator("accuracy", **options)
        evaluator.update(np.array([[0, 1, 1], [1, 0, 0]]), np.array([[0, 1, 0], [1, 0, 0]]))
        evaluator.update(np.array([[2, 1, 0]]), np.array([[2, 1, 1]]))
        return evaluator.compute()["accuracy"]

    with pytest.raises(ValueError, match="task='multiclass'"):
        evaluate_batches()
    assert evaluate_batches(task="multiclass") == 7 / 9
