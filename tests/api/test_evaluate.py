import pickle

import numpy as np
import pytest
from sklearn import metrics as sk

import gpumetrics as gm
from gpumetrics.api.evaluate import DEFAULT_METRICS
from tests.agreement import assert_same
from tests.samples import softmax

rng = np.random.default_rng(0)
ROWS = 200
Y_TRUE, Y_SCORE = rng.integers(0, 2, ROWS), rng.random(ROWS).round(2).clip(0.01, 0.99)
CLASSES, PROBABILITIES = rng.integers(0, 7, ROWS), softmax(rng.normal(size=(ROWS, 7)))
with_and_without_weights = pytest.mark.parametrize(
    "weights", [None, rng.random(ROWS)], ids=["unweighted", "weighted"]
)


def compute_binary_reference(y_true, y_score, weights):
    y_pred, weight_options = y_score >= 0.5, {"sample_weight": weights}
    fpr, tpr, _ = sk.roc_curve(y_true, y_score, **weight_options)
    base_rate = np.full(len(y_true), np.average(y_true, weights=weights))
    return {
        "roc_auc": sk.roc_auc_score(y_true, y_score, **weight_options),
        "average_precision": sk.average_precision_score(y_true, y_score, **weight_options),
        "ks": np.abs(tpr - fpr).max(),
        "break_even": gm.break_even_point(y_true, y_score, **weight_options),
        "log_loss": sk.log_loss(y_true, y_score, **weight_options),
        "normalized_entropy": sk.log_loss(y_true, y_score, **weight_options)
        / sk.log_loss(y_true, base_rate, **weight_options),
        "brier": sk.brier_score_loss(y_true, y_score, **weight_options),
        "calibration_error": gm.calibration_error(y_true, y_score, **weight_options),
        "accuracy": sk.accuracy_score(y_true, y_pred, **weight_options),
        "error_rate": sk.zero_one_loss(y_true, y_pred, **weight_options),
        "balanced_accuracy": sk.balanced_accuracy_score(y_true, y_pred, **weight_options),
        "precision": sk.precision_score(y_true, y_pred, **weight_options),
        "recall": sk.recall_score(y_true, y_pred, **weight_options),
        "specificity": sk.recall_score(y_true, y_pred, pos_label=0, **weight_options),
        "npv": sk.precision_score(y_true, y_pred, pos_label=0, **weight_options),
        "f1": sk.f1_score(y_true, y_pred, **weight_options),
        "mcc": sk.matthews_corrcoef(y_true, y_pred, **weight_options),
        "kappa": sk.cohen_kappa_score(y_true, y_pred, **weight_options),
    }


@with_and_without_weights
@pytest.mark.parametrize(
    "y_score", [Y_SCORE, np.stack([1 - Y_SCORE, Y_SCORE], axis=1)], ids=["1-D", "2-D"]
)
def test_binary_metrics_match_sklearn(backend, weights, y_score):
    result = gm.evaluate(Y_TRUE, y_score, sample_weight=weights)
    assert_same(dict(result), compute_binary_reference(Y_TRUE, Y_SCORE, weights))
    expected = sk.confusion_matrix(Y_TRUE, Y_SCORE >= 0.5, sample_weight=weights)
    assert_same(result.confusion_matrix, expected)
    assert (result.task, result.backend, result.threshold, result.notes) == (
        "binary",
        backend,
        0.5,
        [],
    )


@with_and_without_weights
@pytest.mark.parametrize("y_true", [CLASSES, np.eye(7)[CLASSES]], ids=["integers", "one-hot"])
def test_multiclass_metrics_match_sklearn(backend, weights, y_true):
    result = gm.evaluate(y_true, PROBABILITIES, sample_weight=weights)
    y_pred, weight_options = PROBABILITIES.argmax(axis=1), {"sample_weight": weights}
    class_priors = np.tile(np.average(np.eye(7)[CLASSES], 0, weights), (ROWS, 1))
    log_loss = sk.log_loss(CLASSES, PROBABILITIES, **weight_options)
    expected = {
        "roc_auc": sk.roc_auc_score(CLASSES, PROBABILITIES, multi_class="ovr", **weight_options),
        "average_precision": sk.average_precision_score(CLASSES, PROBABILITIES, **weight_options),
        "top_5_accuracy": sk.top_k_accuracy_score(CLASSES, PROBABILITIES, k=5, **weight_options),
        "log_loss": log_loss,
        "normalized_entropy": log_loss / sk.log_loss(CLASSES, class_priors, **weight_options),
        "brier": sk.brier_score_loss(CLASSES, PROBABILITIES, **weight_options),
        "calibration_error": gm.calibration_error(CLASSES, PROBABILITIES, **weight_options),
        "accuracy": sk.accuracy_score(CLASSES, y_pred, **weight_options),
        "balanced_accuracy": sk.balanced_accuracy_score(CLASSES, y_pred, **weight_options),
        "f1": sk.f1_score(CLASSES, y_pred, average="macro", **weight_options),
        "mcc": sk.matthews_corrcoef(CLASSES, y_pred, **weight_options),
        "kappa": sk.cohen_kappa_score(CLASSES, y_pred, **weight_options),
    }
    assert list(result) == list(DEFAULT_METRICS)
    assert_same({name: result[name] for name in expected}, expected)
    assert_same(result.confusion_matrix, sk.confusion_matrix(CLASSES, y_pred, **weight_options))
    per_class = result.per_class
    assert per_class["class"].tolist() == list(range(7))
    assert_same(
        per_class["recall"], sk.recall_score(CLASSES, y_pred, average=None, **weight_options)
    )


@with_and_without_weights
def test_multilabel_metrics_except_accuracy_are_macro_averages(backend, weights):
    y_true, y_score = (
        np.stack([a, a[::-1], np.roll(a, step)], axis=1) for a, step in ((Y_TRUE, 1), (Y_SCORE, 2))
    )
    references = [
        compute_binary_reference(*pair, weights) for pair in zip(y_true.T, y_score.T, strict=True)
    ]
    expected = {
        name: np.mean([reference[name] for reference in references]) for name in references[0]
    }
    expected["accuracy"] = sk.accuracy_score(y_true, y_score >= 0.5, sample_weight=weights)
    expected["error_rate"] = 1 - expected["accuracy"]
    result = gm.evaluate(y_true, y_score, sample_weight=weights)
    assert_same(dict(result), expected)
    matrices = sk.multilabel_confusion_matrix(y_true, y_score >= 0.5, sample_weight=weights)
    assert_same(result.confusion_matrix, matrices)


@pytest.mark.parametrize(
    ("y_true", "y_score", "options", "task", "present", "absent"),
    [
        ([0, 1, 1], [0, 1, 0], {}, "binary", "roc_auc f1", "log_loss"),
        (["no", "yes"], ["no", "no"], {}, "binary", "roc_auc f1", "log_loss"),
        ([1, 1], [-1, 1], {}, "binary", "f1", "log_loss"),
        ([2, 2], [2, 3], {"pos_label": np.array(2)}, "binary", "f1", "log_loss"),
        ([0, 1, 1], [0, 3, 2], {}, "binary", "roc_auc", "f1 log_loss"),
        ([0, 1], [-3.5, 2.0], {"threshold": 0}, "binary", "roc_auc f1", "log_loss"),
        ([0, 1], [-1e-5, 1.00001], {}, "binary", "log_loss f1", ""),
        ([0, 1, 2], [0, 1, 1], {}, "multiclass", "f1", "roc_auc log_loss"),
        ([0, 1], [0, 2], {"task": "multiclass"}, "multiclass", "f1", "roc_auc"),
        (CLASSES, np.log(PROBABILITIES), {}, "multiclass", "f1 top_5_accuracy", "roc_auc log_loss"),
        (np.eye(7)[CLASSES], PROBABILITIES, {"task": "multilabel"}, "multilabel", "roc_auc f1", ""),
        (np.eye(7)[CLASSES], np.log(PROBABILITIES), {}, "multilabel", "roc_auc", "f1 log_loss"),
        ([[1, 1], [0, 1]], [[1, 0], [1, 1]], {}, "multilabel", "f1", "log_loss"),
    ],
)
def test_input_format_determines_task_and_metrics(
    backend, y_true, y_score, options, task, present, absent
):
    result = gm.evaluate(y_true, y_score, **options)
    assert result.task == task
    assert set(present.split()) <= set(result)
    for name in absent.split():
        assert name not in result
        assert any(name in note for note in result.notes)
        with pytest.raises(ValueError, match=f"{name} does not apply to y_score"):
            gm.evaluate(y_true, y_score, [name], **options)


@pytest.mark.parametrize(
    ("y_true", "y_score", "options", "message"),
    [
        ([0, 1, 7], [0.1, 0.2, 0.3], {}, "y_true has 3: 0, 1, 7. Is one of them an invalid label"),
        ([1, 2], [0.1, 0.2], {}, "the classes 1, 2. Say which is positive with pos_label"),
        (["yes", "Yes"], [0.1, 0.2], {}, "Say which is positive"),
        (["Yes", "Yes"], [0.1, 0.2], {"pos_label": "yes"}, "'yes' is not one of the classes"),
        ([0, 1], [0.1, 0.2], {"labels": 2}, "labels must be a list"),
        ([0, 1], [0.1, 0.2], {"pos_label": 2}, "pos_label=2 is not one of the classes: 0, 1"),
        (["a", "b"], np.full((2, 4), 0.25), {}, "4 columns, but y_true has 2 classes.*Pass labels"),
        ([0, 1], [0.1, 0.2], {"metrics": ["auc_roc"]}, "Unknown metric 'auc_roc'"),
        ([0, 1], [0.1, 0.2], {"task": "multilabel"}, "does not fit"),
        ([0, 1, 2], [0, 1, 2], {"threshold": 0.5}, "threshold does not apply"),
        ([0, 1], np.float32([0.1, 0.2]), {"threshold": 1e-60}, "would become 0.0 in float32"),
        ([0, 1], np.float16([0.1, 0.2]), {"threshold": 1e6}, "would become inf in float16"),
        ([0, 1], [0.1, 0.2], {"threshold": np.nan}, "must be a number"),
    ],
)
def test_invalid_input_is_rejected(backend, y_true, y_score, options, message):
    with pytest.raises(ValueError, match=message):
        gm.evaluate(y_true, y_score, **options)


@pytest.mark.parametrize(
    ("y_true", "pos_label"),
    [
        ([False, True], None),
        ([-1, 1], None),
        (["NO", "Yes"], None),
        (["false", "TRUE"], None),
        ([2, 1], 1),
        ([1, 0], 0),
    ],
)
def test_positive_class_is_inferred_or_set_by_pos_label(backend, y_true, pos_label):
    result = gm.evaluate(y_true, [0.2, 0.9], pos_label=pos_label)
    assert (result["roc_auc"], result["f1"], result.classes) == (1, 1, y_true)


@pytest.mark.parametrize(
    ("y_score", "threshold", "predicted"),
    [
        ([0.7, 0.8], 0.8, [1, 1]),
        (np.float32([0.6, 0.7]), 0.7, [1, 1]),
        (np.float16([0.6, 0.7]), 0.7, [1, 1]),
        (np.float32([1e-43, 1e-42]), 1e-42, [1, 1]),
        (np.float32([-1e-42, -0.0]), 0, [1, 1]),
        (np.int8([2, 3]), 2.5, [1, 1]),
        (np.uint8([2, 255]), 256, [2, 0]),
        (np.uint8([2, 255]), -1, [0, 2]),
    ],
)
def test_score_at_threshold_is_positive(backend, y_score, threshold, predicted):
    matrix = gm.evaluate([0, 1], y_score, threshold=threshold).confusion_matrix
    assert matrix.sum(axis=0).tolist() == predicted


def test_threshold_is_rounded_to_bfloat16(backend):
    y_score = np.array([0.6, 0.7], pytest.importorskip("ml_dtypes").bfloat16)
    assert gm.evaluate([0, 1], y_score, threshold=0.7)["accuracy"] == 1


def test_shuffled_index_is_rejected(pd):
    with pytest.raises(ValueError, match="same values in different orders"):
        gm.evaluate(pd.Series([0, 1]), pd.Series([0.1, 0.2], [1, 0]))
    with pytest.raises(ValueError, match="model 'a' and model 'b'"):
        gm.compare([0, 1], {"a": pd.Series([1, 2]), "b": pd.Series([1, 2], [1, 0])})
    assert gm.evaluate(pd.Series([0, 1]), pd.Series([0.1, 0.2], [7, 0]))["roc_auc"] == 1


def test_columns_map_to_classes(backend, pd):
    y_true, scores = ["b", "c", "a"], np.array([[8, 1, 1], [1, 8, 1], [1, 1, 8]]) / 10
    assert gm.evaluate(y_true, scores, labels=y_true)["accuracy"] == 1
    assert gm.evaluate(y_true, pd.DataFrame(scores, columns=y_true))["accuracy"] == 1
    assert gm.evaluate(y_true, scores)["accuracy"] == 0
    assert gm.evaluate([0, 2], scores[[0, 2]])["accuracy"] == 1


def test_undefined_values_have_notes(backend):
    result = gm.evaluate([0, 0], [0.1, 0.2])
    assert [result[name] for name in ("precision", "f1", "mcc")] == [0, 0, 0]
    undefined = [name for name, value in result.items() if np.isnan(value)]
    assert "roc_auc" in undefined
    for name in [*undefined, "precision", "f1", "mcc"]:
        assert any(note.startswith(f"{name} is") for note in result.notes)


def test_class_that_is_never_predicted_stays_in_the_average(backend):
    result = gm.evaluate([0, 1, 2, 2], [0, 3, 2, 2])
    assert result["precision"] == 0.5
    assert "precision is set to 0 for 1: no row is predicted positive." in result.notes
    assert result["recall"] == 2 / 3


def test_log_loss_clipping_is_independent_of_dtype(backend):
    half, double = (gm.evaluate([1, 0], np.array([0, 0.5], dtype)) for dtype in ("f2", "f8"))
    assert half["log_loss"] == double["log_loss"] == pytest.approx(np.log(2) * 53 / 2)
    assert any("clipped" in note and "1 row" in note for note in half.notes)


def test_pickled_result_is_small_and_printable(backend):
    result = pickle.loads(
        stored := pickle.dumps(gm.evaluate(np.tile(Y_TRUE, 50), np.tile(Y_SCORE, 50)))
    )
    assert len(stored) < 8000
    assert str(result).splitlines()[:3] == [
        "Binary, 10,000 rows, positive class 1, threshold 0.5",
        "",
        "metric               value",
    ]


@pytest.mark.parametrize(
    ("y_true", "names"),
    [
        (["No", "Yes"], ["yes", "no"]),
        ([0, 1], [True, False]),
        ([False, True], [1, 0]),
        ([0.0, 1.0], ["1", "0"]),
    ],
)
def test_names_match_classes_however_they_are_spelled(pd, y_true, names):
    assert (
        gm.evaluate(y_true, pd.DataFrame([[0.2, 0.8], [0.9, 0.1]], columns=names))["roc_auc"] == 1
    )


def test_names_that_match_only_some_classes_are_rejected(pd):
    with pytest.raises(ValueError, match="but not one for each of 1, 2, 3"):
        gm.evaluate([1, 2, 3], pd.DataFrame(np.eye(3), columns=["3", "2", "x"]))
    assert gm.evaluate([1, 2, 3], pd.DataFrame(np.eye(3)))["accuracy"] == 1


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_two_frames_are_matched_by_column_name(library):
    frame = pytest.importorskip(library).DataFrame
    y_true = {"a": [1, 0, 1], "b": [0, 1, 1]}
    frames = frame(y_true), frame(dict(reversed(y_true.items())))
    assert (
        gm.evaluate(*frames)["f1"] == gm.roc_auc_score(*frames) == gm.accuracy_score(*frames) == 1
    )


@pytest.mark.parametrize("labels", [[0, 1], [[1, 1], [0, 1]]])
def test_threshold_is_ignored_for_predicted_labels(labels):
    result = gm.evaluate(labels, labels, threshold=2)
    assert (result["accuracy"], result.threshold) == (1, None)
    assert "The threshold is not used, as the predictions are labels." in result.notes


@pytest.mark.parametrize("prevalence", [0.3, 0.002])
def test_downsampled_curves_are_accurate_subsets_of_full_curves(backend, prevalence):
    rng = np.random.default_rng(0)
    y_true = rng.random(20_000) < prevalence
    y_score = rng.normal(size=20_000) + y_true
    curves = gm.evaluate(y_true, y_score).curves
    full = gm.roc_curve(y_true, y_score, drop_intermediate=False)
    assert set(zip(curves["fpr"], curves["tpr"], strict=True)) <= set(zip(*full[:2], strict=True))
    assert len(curves["fpr"]) <= 2 * 512 + 2
    assert gm.auc(curves["fpr"], curves["tpr"]) == pytest.approx(gm.auc(*full[:2]), abs=1e-4)
    assert (curves["precision"][0], curves["precision"][-1]) == (1, y_true.mean())


def test_curves_are_kept_for_each_class_unless_disabled(backend):
    assert set(gm.evaluate(CLASSES, PROBABILITIES).curves["class"]) == set(range(7))
    assert gm.evaluate(CLASSES, PROBABILITIES, curves=False).curves is None
    assert gm.evaluate(CLASSES, PROBABILITIES, "f1").curves is None
