"""The NumPy backend beside its peers."""

import functools
import operator
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import gpumetrics as gm
from benchmarks import data, peers

SCORE_KINDS = [(d, s) for d in ("float32", "float64") for s in ("probabilities", "logits")]


@pytest.fixture(autouse=True)
def on_cpu():
    with gm.use_backend("cpu"):
        yield


@pytest.mark.parametrize("contender", peers.ROC_AUC)
@pytest.mark.parametrize(
    ("rows", "dtype", "scale"),
    [(rows, *SCORE_KINDS[0]) for rows in (10**3, 10**5)] + [(10**7, *kind) for kind in SCORE_KINDS],
)
def test_roc_auc(race, remark, rows, dtype, scale, contender):
    y_true, y_score, _ = data.generate_binary(rows, dtype, scale)
    work = f"ROC AUC, {data.format_size(rows)} {dtype} {scale}"
    call = peers.ROC_AUC[contender](y_true, y_score, None)
    race(work, contender, call)
    if contender == "gpumetrics" and rows > 10**6:
        tracemalloc.start()
        call()
        remark(work, f"extra memory {tracemalloc.get_traced_memory()[1] / y_score.nbytes:.2f}x")
        tracemalloc.stop()


@pytest.mark.parametrize("contender", [name for name in peers.ROC_AUC if name != "torchmetrics"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weighted_roc_auc(race, dtype, contender):
    call = peers.ROC_AUC[contender](*data.generate_binary(10**7, dtype))
    race(f"Weighted ROC AUC, 10M {dtype}", contender, call, tolerance=1e-2)


@pytest.mark.parametrize("contender", ["gpumetrics", "as float32 with all its digits"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_roc_auc_of_16_bits(race, dtype, contender):
    y_true, y_score, _ = data.generate_binary(10**7)
    if contender == "gpumetrics":
        y_score = y_score.astype(getattr(ml_dtypes, dtype, dtype))
    race(f"ROC AUC, 10M {dtype}", contender, functools.partial(gm.roc_auc_score, y_true, y_score))


@pytest.mark.parametrize("contender", peers.AVERAGE_PRECISION)
def test_average_precision(race, contender):
    call = peers.AVERAGE_PRECISION[contender](*data.generate_binary(10**7)[:2])
    race("Average precision, 10M", contender, call)


@pytest.mark.parametrize("contender", ["gpumetrics", "scikit-learn"])
@pytest.mark.parametrize("name", ["roc_curve", "precision_recall_curve"])
def test_curves(race, name, contender):
    function = getattr(gm if contender == "gpumetrics" else peers.import_sklearn(), name)
    y_true, y_score, _ = data.generate_binary(10**7)
    race(f"{name}, 10M", contender, lambda: function(y_true, y_score)[:2], tolerance=1e-12)


@pytest.mark.parametrize("contender", peers.CONFUSION_MATRIX)
@pytest.mark.parametrize("classes", [10, 1000])
def test_confusion_matrix(race, classes, contender):
    call = peers.CONFUSION_MATRIX[contender](*data.generate_predictions(10**7, classes), classes)
    race(f"Confusion matrix, 10M, {classes:,} classes", contender, call, tolerance=0)


@pytest.mark.parametrize("contender", peers.ONE_VS_REST)
@pytest.mark.parametrize(("rows", "classes"), [(50_000, 200), (10**6, 10)])
def test_one_vs_rest(race, rows, classes, contender):
    call = peers.ONE_VS_REST[contender](*data.generate_multiclass(rows, classes))
    race(f"One-vs-rest AUC, {data.format_size(rows)} x {classes}", contender, call)


@pytest.mark.parametrize("contender", ["gpumetrics", "scikit-learn"])
@pytest.mark.parametrize(("rows", "classes"), [(50_000, 50), (10**6, 10)])
def test_one_vs_one(race, rows, classes, contender):
    function = (gm if contender == "gpumetrics" else peers.import_sklearn()).roc_auc_score
    call = functools.partial(function, *data.generate_multiclass(rows, classes), multi_class="ovo")
    race(f"One-vs-one AUC, {data.format_size(rows)} x {classes}", contender, call, tolerance=1e-12)


@pytest.mark.parametrize("contender", peers.MACRO_F1)
def test_macro_f1(race, contender):
    call = peers.MACRO_F1[contender](*data.generate_predictions(10**7, 1000), 1000)
    race("Macro F1, 10M, 1,000 classes", contender, call)


@pytest.mark.parametrize("contender", ["gpumetrics", "scikit-learn", "np.sort"])
def test_evaluate(race, contender):
    function = gm.evaluate if contender == "gpumetrics" else peers.sklearn_evaluate
    y_true, y_score, _ = data.generate_binary(10**7)
    checked = operator.itemgetter("roc_auc", "average_precision", "log_loss", "f1", "kappa")

    def call():
        if contender != "np.sort":
            return checked(function(y_true, y_score))
        np.sort(y_score)
        return None

    race("evaluate, all binary metrics, 10M", contender, call)
