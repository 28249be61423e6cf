"""The mapping from score columns to classes is inferred, or else `labels` is required."""

import numpy as np
import pytest
import sklearn.metrics

import gpumetrics as gm
from tests.api.executors import every_source
from tests.samples import softmax

LEVELS = ["low", "mid", "high"]
CLASS_INDICES = np.arange(60) % 3


def create_confident_scores(columns, class_count):
    return softmax(np.eye(class_count)[columns] * 3)


def create_weak_scores(columns, class_count):
    return softmax(np.random.default_rng(0).normal(np.eye(class_count)[columns]))


@every_source
@pytest.mark.parametrize(
    ("classes", "names"),
    [
        (["yes", "no"], ["p_yes", "p_no"]),
        (["Yes", "No"], ["P(yes)", "P(no)"]),
        (["yes", "no"], ["probYes", "no_score"]),
        ([1, 0], ["model_1_p1", "model_1_p0"]),
        ([True, False], ["proba_1", "proba_0"]),
        ([1, -1], ["p_1", "p_-1"]),
        (["spam", "not spam", "ham"], ["p_spam", "p_not_spam", "p_ham"]),
        ([">50K", "<=50K", "none"], ["p >50K", "p <=50K", "p none"]),
        (["Class2", "Class10", "Class1"], [".pred_Class2", ".pred_Class10", ".pred_Class1"]),
        (["c", "b", "a"], ["c_prob", "b_prob", "a_prob", "absent_prob"]),
        ([20, 3, 1], ["LABEL_20", "LABEL_3", "LABEL_1", "LABEL_0"]),
    ],
)
def test_column_is_mapped_to_class_in_its_name(backend, pd, evaluate, classes, names):
    class_indices = np.arange(12) * len(classes) // 12
    frame = pd.DataFrame(create_confident_scores(class_indices, len(names)), columns=names)
    result = evaluate(np.array(classes)[class_indices], frame)
    assert (result["accuracy"], result["roc_auc"]) == (1, 1)


@every_source
@pytest.mark.parametrize(
    ("classes", "names"),
    [(["yes", "no"], ["p_yes", "p_other"]), ([1, 0], ["positive", "negative"])],
)
def test_column_name_that_contradicts_order_raises(backend, pd, evaluate, classes, names):
    y_true, frame = (
        np.array(classes * 3),
        pd.DataFrame(create_confident_scores([0, 1] * 3, 2), columns=names),
    )
    with pytest.raises(ValueError, match=r"does not fit the name.*Pass labels"):
        evaluate(y_true, frame)
    assert evaluate(y_true, frame, labels=classes)["roc_auc"] == 1
    assert evaluate(y_true, frame[names[::-1]])["roc_auc"] == 1


@every_source
@pytest.mark.parametrize("names", [["V1", "V2", "V3"], ["x", "y", "z"], [0, 1, 2]])
@pytest.mark.parametrize("classes", [[0, 1, 2], [1, 2, 3], ["a", "b", "c"]])
def test_uninformative_column_names_keep_sorted_order(pd, evaluate, classes, names):
    frame = pd.DataFrame(create_confident_scores(CLASS_INDICES, 3), columns=names)
    assert evaluate(np.array(classes)[CLASS_INDICES], frame)["accuracy"] == 1


@every_source
@pytest.mark.parametrize(
    ("truth_names", "names"),
    [("abc", "CAB"), ("abc", ["p_c", "p_a", "p_b"]), (["y0", "y1", "y2"], ["s2", "s0", "s1"])],
)
def test_two_frames_pair_by_name(backend, pd, evaluate, truth_names, names):
    y_true = pd.DataFrame(np.random.default_rng(0).random((30, 3)) < 0.5, columns=[*truth_names])
    frame = pd.DataFrame(y_true.to_numpy()[:, [2, 0, 1]] * 0.8 + 0.1, columns=[*names])
    assert evaluate(y_true, frame)["roc_auc"] == 1


@every_source
def test_partially_matching_column_names_must_be_in_same_order(pd, evaluate):
    y_true = pd.DataFrame(np.eye(3)[CLASS_INDICES], columns=["a", "b", "c"])
    with pytest.raises(ValueError, match=r"column 'c' of .* the same names"):
        evaluate(y_true, y_true.set_axis(["c", "a", "other"], axis=1))
    assert evaluate(y_true, y_true.set_axis(["a", "b", "other"], axis=1))["accuracy"] == 1


@every_source
@pytest.mark.parametrize("row_count", [3, 60])
def test_columns_in_categorical_order_require_labels(backend, pd, evaluate, row_count):
    y_true = pd.Series(pd.Categorical.from_codes(CLASS_INDICES[:row_count], LEVELS, ordered=True))
    scores = create_confident_scores(CLASS_INDICES[:row_count], 3)
    with pytest.raises(ValueError, match=r"better as 'low', 'mid', 'high'\. Pass labels"):
        evaluate(y_true, scores)
    assert evaluate(y_true, scores, labels=LEVELS)["accuracy"] == 1
    assert evaluate(y_true, scores[:, np.argsort(LEVELS)])["accuracy"] == 1


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_polars_and_arrow_category_order_is_detected(backend, library):
    module = pytest.importorskip(library)
    if library == "polars":
        y_true = module.Series(np.array(LEVELS)[CLASS_INDICES], dtype=module.Enum(LEVELS))
    else:
        y_true = module.DictionaryArray.from_arrays(CLASS_INDICES, LEVELS, ordered=True)
    with pytest.raises(ValueError, match="Pass labels"):
        gm.evaluate(y_true, create_confident_scores(CLASS_INDICES, 3))


@every_source
@pytest.mark.parametrize(
    "scores",
    [
        create_confident_scores(CLASS_INDICES[:3], 4),
        create_confident_scores(CLASS_INDICES, 4) * 9,
        create_weak_scores(np.arange(600) % 3, 4),
    ],
    ids=["three rows", "logits", "weak"],
)
def test_one_based_classes_are_not_read_as_column_indices(backend, evaluate, scores):
    y_true = np.arange(len(scores)) % 3 + 1
    with pytest.raises(ValueError, match=r"better as 1, 2, 3, 4\. Pass labels"):
        evaluate(y_true, scores)
    accuracy = np.mean(scores.argmax(axis=1) + 1 == y_true)
    assert evaluate(y_true, scores, labels=[1, 2, 3, 4])["accuracy"] == accuracy


def test_default_column_names_do_not_determine_class_offset(pd):
    with pytest.raises(ValueError, match="Pass labels"):
        gm.evaluate(CLASS_INDICES + 1, pd.DataFrame(create_confident_scores(CLASS_INDICES, 4)))


@every_source
@pytest.mark.parametrize(
    "scores",
    [
        create_confident_scores(CLASS_INDICES[:3] + 1, 4),
        create_weak_scores(CLASS_INDICES + 1, 4),
        create_confident_scores(CLASS_INDICES * 0, 4),
    ],
    ids=["small", "weak", "constant"],
)
def test_sample_without_class_zero_is_accepted(backend, evaluate, scores):
    y_true = CLASS_INDICES[: len(scores)] + 1
    assert evaluate(y_true, scores)["accuracy"] == np.mean(scores.argmax(axis=1) == y_true)


@pytest.mark.parametrize("row_count", [12, 100, 2000])
def test_untrained_model_does_not_raise(pd, row_count):
    rng = np.random.default_rng(0)
    for _ in range(50):
        y_true, scores = (
            rng.permutation(row_count) % 3 + 1,
            rng.normal(rng.normal(size=4), 1, (row_count, 4)),
        )
        accuracy = gm.evaluate(y_true, scores, "accuracy")["accuracy"]
        assert accuracy == np.mean(scores.argmax(axis=1) == y_true)
        levels = pd.Categorical.from_codes(y_true - 1, LEVELS, ordered=True)
        assert gm.evaluate(levels, scores[:, 1:], "accuracy").classes == sorted(LEVELS)


def test_functions_read_names_where_scikit_learn_gives_no_result(backend, pd):
    y_true = ["no", "yes", "no"]
    frame = pd.DataFrame(create_confident_scores([1, 0, 1], 2), columns=["p_yes", "p_no"])
    assert gm.roc_auc_score(y_true, frame) == gm.top_k_accuracy_score(y_true, frame, k=1) == 1
    assert list(map(gm.auc, *gm.roc_curve(y_true, frame)[:2])) == [1, 1]
    assert gm.calibration_error(y_true, frame) < 0.1
    assert gm.log_loss(y_true, frame) == pytest.approx(sklearn.metrics.log_loss(y_true, frame))


@pytest.mark.parametrize("function", [gm.roc_auc_score, gm.roc_curve])
def test_unsorted_labels_argument_raises(backend, function):
    with pytest.raises(ValueError, match="labels must be in sorted order"):
        function(["no", "yes"], create_confident_scores([1, 0], 2), labels=["yes", "no"])
