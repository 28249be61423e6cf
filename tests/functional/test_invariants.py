"""Invariants of every metric function. Add each new public function to `REGISTRY`."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import sklearn.datasets
import sklearn.metrics
from sklearn.model_selection import cross_validate
from sklearn.naive_bayes import GaussianNB

import gpumetrics as gm
from tests import device
from tests.agreement import assert_same, capture_outcome, to_scaled_floats
from tests.samples import softmax

MACRO = {"average": "macro"}
# Each function's kinds of input, and the options that each kind needs.
REGISTRY = {
    gm.accuracy_score: {"labels": {}, "label sets": {}},
    gm.zero_one_loss: {"labels": {}, "label sets": {}},
    gm.hamming_loss: {"labels": {}, "label sets": {}},
    gm.balanced_accuracy_score: {"labels": {}},
    gm.matthews_corrcoef: {"labels": {}},
    gm.cohen_kappa_score: {"labels": {"weights": "quadratic"}},
    gm.class_likelihood_ratios: {"binary labels": {}},
    gm.confusion_matrix: {"labels": {}},
    gm.multilabel_confusion_matrix: {"labels": {}, "label sets": {}},
    gm.precision_score: {"labels": MACRO, "label sets": MACRO},
    gm.recall_score: {"labels": {"average": None}, "label sets": MACRO},
    gm.specificity_score: {"labels": MACRO, "label sets": MACRO},
    gm.f1_score: {"labels": MACRO, "label sets": {"average": "samples", "zero_division": 0}},
    gm.fbeta_score: {"labels": {"beta": 2, "average": "weighted"}},
    gm.jaccard_score: {"labels": MACRO, "label sets": {"average": "micro"}},
    gm.precision_recall_fscore_support: {"labels": {}},
    gm.classification_report: {"labels": {"target_names": "wxyz", "output_dict": True}},
    gm.roc_auc_score: {"scores": {}, "class scores": {"multi_class": "ovr"}, "label scores": {}},
    gm.average_precision_score: {"scores": {}, "class scores": {}, "label scores": {}},
    gm.grouped_roc_auc_score: {"scores": {}},
    gm.break_even_point: {"scores": {}},
    gm.ks_statistic: {"scores": {}},
    gm.roc_curve: {"scores": {}, "class scores": {}},
    gm.precision_recall_curve: {"scores": {}, "label scores": {}},
    gm.det_curve: {"scores": {}},
    gm.confusion_matrix_at_thresholds: {"scores": {}},
    gm.metrics_at_thresholds: {"scores": {}},
    gm.best_threshold: {"scores": {}},
    gm.gains_table: {"scores": {"weight_type": "sampling"}},
    gm.metric_at_thresholds: {"scores": {"metric_func": gm.balanced_accuracy_score}},
    gm.dcg_score: {"label scores": {"k": 2}},
    gm.ndcg_score: {"label scores": {}},
    gm.coverage_error: {"label scores": {}},
    gm.label_ranking_average_precision_score: {"label scores": {}},
    gm.label_ranking_loss: {"label scores": {}},
    gm.hinge_loss: {"scores": {}, "class scores": {}},
    gm.d2_log_loss_score: {"scores": {}, "class scores": {}},
    gm.d2_brier_score: {"scores": {}, "class scores": {}},
    gm.top_k_accuracy_score: {"class scores": {}},
    gm.log_loss: {"scores": {}, "class scores": {}},
    gm.brier_score_loss: {"scores": {}, "class scores": {}},
    gm.calibration_error: {"scores": {}, "class scores": {"strategy": "quantile"}},
    gm.mean_squared_error: {"scores": {}, "label scores": {}},
    gm.evaluate: {kind: {} for kind in ("scores", "labels", "class scores", "label scores")},
}
ROW_COUNT = 90

rng = np.random.default_rng(0)
DATA = {
    "binary labels": rng.integers(0, 2, (2, ROW_COUNT)),
    "labels": rng.integers(0, 4, (2, ROW_COUNT)),
    "label sets": rng.integers(0, 2, (2, ROW_COUNT, 3)),
    "scores": (rng.integers(0, 2, ROW_COUNT), rng.random(ROW_COUNT).round(1)),
    "class scores": (
        rng.integers(0, 4, ROW_COUNT),
        softmax(rng.normal(size=(ROW_COUNT, 4)).round()),
    ),
    "label scores": (rng.integers(0, 2, (ROW_COUNT, 3)), rng.random((ROW_COUNT, 3)).round(1)),
}
COUNTS = rng.integers(0, 4, ROW_COUNT)

every_metric = pytest.mark.parametrize(
    ("function", "kind"),
    [(function, kind) for function, kinds in REGISTRY.items() for kind in kinds],
    ids=lambda value: getattr(value, "__name__", value),
)


def call_metric(function, kind, y_true, predictions, **options):
    if function is gm.grouped_roc_auc_score:  # Derived groups survive permuting the rows.
        options["groups"] = device.cupy.asnumpy(predictions) > 0.45
    result = function(y_true, predictions, **REGISTRY[function][kind], **options)
    return dict(result) if function is gm.evaluate else result


def test_every_function_that_takes_weights_is_registered():
    public = [value for value in map(vars(gm).get, gm.__all__) if inspect.isfunction(value)]
    weighted = {f for f in public if "sample_weight" in inspect.signature(f).parameters}
    assert weighted == {*REGISTRY, gm.compare}


@every_metric
def test_row_order_does_not_matter(backend, function, kind):
    order = np.random.default_rng(1).permutation(ROW_COUNT)
    shuffled = call_metric(function, kind, *(array[order] for array in DATA[kind]))
    assert_same(shuffled, call_metric(function, kind, *DATA[kind]))


@every_metric
def test_weights_act_as_repeats(backend, function, kind):
    repeated = call_metric(function, kind, *(array.repeat(COUNTS, axis=0) for array in DATA[kind]))
    weighted = call_metric(function, kind, *DATA[kind], sample_weight=COUNTS)
    assert_same(to_scaled_floats(weighted), to_scaled_floats(repeated))


@every_metric
def test_device_input_matches_host_input(cupy, function, kind):
    on_device = call_metric(function, kind, *map(cupy.asarray, DATA[kind]))
    assert_same(on_device, call_metric(function, kind, *DATA[kind], backend="cpu"))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (f, kind)
        for f, kinds in REGISTRY.items()
        for kind in kinds
        if kind in ("labels", "class scores")
    ],
)
def test_result_is_invariant_to_class_names(backend, function, kind):
    y_true, predictions = DATA[kind]
    names = np.array(["ant", "bee", "cat", "dog"])
    renamed = names[y_true], names[predictions] if kind == "labels" else predictions
    assert_same(
        call_metric(function, kind, *renamed), call_metric(function, kind, y_true, predictions)
    )


@every_metric
def test_invalid_input_error_names_argument_and_row(backend, function, kind):
    y_true, predictions = DATA[kind]
    with_nan = predictions.astype(float)
    with_nan[7:9] = np.nan
    with pytest.raises(ValueError, match=r"^(y|pred_)\w+ has a missing value \(NaN\) at row 7"):
        call_metric(function, kind, y_true, with_nan)
    with pytest.raises(ValueError, match=r"sample_weight has a negative value \(-1\.0\) at row 5"):
        call_metric(
            function,
            kind,
            y_true,
            predictions,
            sample_weight=np.where(np.arange(ROW_COUNT) < 5, 1, -1),
        )
    with pytest.raises(ValueError, match="sample_weight is zero in every row"):
        call_metric(function, kind, y_true, predictions, sample_weight=np.zeros(ROW_COUNT))
    with pytest.raises(ValueError, match=r"90.*89"):
        call_metric(function, kind, y_true, predictions[1:])
    with pytest.raises(ValueError, match="has no rows"):
        call_metric(function, kind, y_true[:0], predictions[:0])


@every_metric
def test_input_is_not_modified(function, kind):
    arrays = [np.array(array) for array in (*DATA[kind], COUNTS.astype(float))]
    for array in arrays:
        array.flags.writeable = False
    result = call_metric(function, kind, *arrays[:2], sample_weight=arrays[2], backend="cpu")
    assert_same(
        result, call_metric(function, kind, *DATA[kind], sample_weight=COUNTS.astype(float))
    )


def test_concurrent_calls_match_sequential_calls(backend):
    rng = np.random.default_rng(0)
    row_count = 300_000 if backend == "cpu" else 3_000
    y_true, scores = rng.random(row_count) < 0.3, rng.random((8, row_count))
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda s: gm.roc_auc_score(y_true, s, backend=backend), scores))
    assert values == [gm.roc_auc_score(y_true, s) for s in scores]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("f1_score", MACRO),
        ("roc_auc_score", {"multi_class": "ovo", "response_method": "predict_proba"}),
        ("log_loss", {"response_method": "predict_proba", "greater_is_better": False}),
    ],
)
def test_function_works_as_scikit_learn_scorer(name, options):
    scoring = {
        library.__name__: sklearn.metrics.make_scorer(getattr(library, name), **options)
        for library in (gm, sklearn.metrics)
    }
    scores = cross_validate(
        GaussianNB(), *sklearn.datasets.load_iris(return_X_y=True), scoring=scoring
    )
    assert_same(scores["test_gpumetrics"], scores["test_sklearn.metrics"])


@every_metric
def test_any_nonzero_boolean_byte_is_true(backend, function, kind):
    """Pillow stores True as 255."""
    masks = [array > array.mean() for array in DATA[kind]]
    masks[0] = DATA[kind][0] if kind == "class scores" else masks[0]
    for byte in (2, 255):
        noncanonical = [(m * np.uint8(byte)).view(bool) if m.dtype == bool else m for m in masks]
        actual, expected = (
            capture_outcome(lambda arrays=arrays: call_metric(function, kind, *arrays))[0]
            for arrays in (noncanonical, masks)
        )
        if isinstance(expected, ValueError):
            assert repr(actual) == repr(expected)
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize("byte", [2, 255])
def test_any_nonzero_boolean_byte_is_true_in_long_input(backend, byte):
    y_true, y_pred = np.random.default_rng(0).random((2, 40_000)) < 0.3
    noncanonical = ((mask * np.uint8(byte)).view(bool) for mask in (y_true, y_pred))
    assert_same(
        gm.confusion_matrix(*noncanonical), sklearn.metrics.confusion_matrix(y_true, y_pred)
    )


@every_metric
@pytest.mark.filterwarnings("ignore:Probabilities should sum")
def test_bfloat16_input_matches_float32(backend, function, kind):
    narrow = [array.astype(ml_dtypes.bfloat16) for array in DATA[kind]]
    exact = [array.astype(np.float32) for array in narrow]
    assert_same(call_metric(function, kind, *narrow), call_metric(function, kind, *exact))


def test_bfloat16_matches_float32_in_compare_evaluator_and_thresholds(backend):
    y_true, scores = DATA["scores"][0], DATA["label scores"][1].astype(ml_dtypes.bfloat16)

    def compute_results(scores):
        evaluator = gm.Evaluator()
        for rows in (slice(40), slice(40, None)):
            evaluator.update(y_true[rows], scores[rows, 0])
        compared = gm.compare(y_true, scores, by=DATA["labels"][0], n_resamples=5)
        return [
            dict(pickle.loads(pickle.dumps(evaluator)).compute()),
            *(compared.metrics[column] for column in ("value", "low")),
            gm.metrics_at_thresholds(y_true, scores[:, 0], thresholds=scores[:3, 1]),
        ]

    assert_same(compute_results(scores), compute_results(scores.astype(np.float32)))


def test_list_labels_above_int64_range_stay_distinct(backend):
    labels = [2**63 + 1, 2**63 + 2, 5]
    assert gm.accuracy_score(labels, [2**63 + 2, 2**63 + 1, 5]) == 1 / 3
    assert gm.evaluate(labels, labels).classes == sorted(labels)
    assert gm.confusion_matrix(labels, labels, labels=labels).tolist() == np.eye(3).tolist()
    with pytest.raises(ValueError, match="64 bits"):
        gm.accuracy_score([*labels, -1], [*labels, -1])
