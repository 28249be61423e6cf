"""The same work in each library. Each entry takes the input and returns the call to time.

Converting the input to a library's own container is not timed. A missing library is skipped.
"""

import functools
import platform

import numpy as np
import pytest

import gpumetrics as gm

partial = functools.partial


def to_tensors(*arrays):
    return [None if a is None else pytest.importorskip("torch").from_dlpack(a) for a in arrays]


def to_series(*arrays):
    return [None if a is None else pytest.importorskip("polars").Series(a) for a in arrays]


def import_sklearn():
    return pytest.importorskip("sklearn.metrics")


def import_torchmetrics():
    return pytest.importorskip("torchmetrics.functional.classification")


def import_torcheval():
    return pytest.importorskip("torcheval.metrics.functional")


def import_compiled_peer(name):
    """Return the module, or skip the benchmark: a compiled peer lags behind Python's releases."""
    version = ".".join(platform.python_version_tuple()[:2])
    reason = f"{name} is not installed, or has no build for Python {version}"
    return pytest.importorskip(name, reason=reason)


def import_rapidstats():
    return import_compiled_peer("rapidstats").metrics


def import_scors():
    return import_compiled_peer("scors")


ROC_AUC = {
    "gpumetrics": lambda y, s, w: partial(gm.roc_auc_score, y, s, sample_weight=w),
    "scikit-learn": lambda y, s, w: partial(import_sklearn().roc_auc_score, y, s, sample_weight=w),
    "torchmetrics": lambda y, s, w: partial(
        import_torchmetrics().binary_auroc, *to_tensors(s, y), validate_args=False
    ),
    "torcheval": lambda y, s, w: partial(
        import_torcheval().binary_auroc, *to_tensors(s, y.view(np.int8)), weight=to_tensors(w)[0]
    ),
    "rapidstats": lambda y, s, w: partial(import_rapidstats().roc_auc, *to_series(y, s, w)),
    "scors": lambda y, s, w: partial(
        import_scors().roc_auc, y, s, weights=None if w is None else w.astype(s.dtype)
    ),
}

AVERAGE_PRECISION = {
    "gpumetrics": lambda y, s: partial(gm.average_precision_score, y, s),
    "scikit-learn": lambda y, s: partial(import_sklearn().average_precision_score, y, s),
    "torchmetrics": lambda y, s: partial(
        import_torchmetrics().binary_average_precision,
        *to_tensors(s, y.view(np.int8)),
        validate_args=False,
    ),
    "torcheval": lambda y, s: partial(
        import_torcheval().binary_auprc, *to_tensors(s, y.view(np.int8))
    ),
    "rapidstats": lambda y, s: partial(import_rapidstats().average_precision, *to_series(y, s)),
    "scors": lambda y, s: partial(import_scors().average_precision, y, s),
}

CONFUSION_MATRIX = {
    "gpumetrics": lambda y, p, classes: partial(gm.confusion_matrix, y, p),
    "scikit-learn": lambda y, p, classes: partial(import_sklearn().confusion_matrix, y, p),
    "torchmetrics": lambda y, p, classes: partial(
        import_torchmetrics().multiclass_confusion_matrix,
        *to_tensors(p, y),
        classes,
        validate_args=False,
    ),
    "torcheval": lambda y, p, classes: partial(
        import_torcheval().multiclass_confusion_matrix, *to_tensors(p, y), classes
    ),
}


def _scors_in_a_loop(y, s):
    roc_auc = import_scors().roc_auc
    return lambda: np.mean(
        [roc_auc(y == k, np.ascontiguousarray(s[:, k])) for k in range(s.shape[1])]
    )


ONE_VS_REST = {
    "gpumetrics": lambda y, s: partial(gm.roc_auc_score, y, s, multi_class="ovr"),
    "scikit-learn": lambda y, s: partial(import_sklearn().roc_auc_score, y, s, multi_class="ovr"),
    "torchmetrics": lambda y, s: partial(
        import_torchmetrics().multiclass_auroc, *to_tensors(s, y), s.shape[1], validate_args=False
    ),
    "scors": _scors_in_a_loop,
}

MACRO_F1 = {
    "gpumetrics": lambda y, p, classes: partial(gm.f1_score, y, p, average="macro"),
    "scikit-learn": lambda y, p, classes: partial(import_sklearn().f1_score, y, p, average="macro"),
    "torchmetrics": lambda y, p, classes: partial(
        import_torchmetrics().multiclass_f1_score, *to_tensors(p, y), classes, validate_args=False
    ),
}


def _create_streaming_call(make, batches, compute):
    def run():
        accumulator = make()
        for batch in batches:
            accumulator.update(*batch)
        return compute(accumulator)

    return run


def _in_batches(size, *arrays):
    return [[a[i : i + size] for a in arrays] for i in range(0, len(arrays[0]), size)]


STREAMING = {
    "gpumetrics": lambda y, s, size: _create_streaming_call(
        partial(gm.Evaluator, "roc_auc", curves=False),
        _in_batches(size, y, s),
        lambda evaluator: evaluator.compute()["roc_auc"],
    ),
    "torchmetrics": lambda y, s, size: _create_streaming_call(
        pytest.importorskip("torchmetrics.classification").BinaryAUROC,
        _in_batches(size, *to_tensors(s, y)),
        lambda metric: metric.compute(),
    ),
}


def sklearn_evaluate(y_true, y_score):
    """The binary metrics of `evaluate` that scikit-learn has a function for, a call each."""
    metrics, y_pred = import_sklearn(), y_score >= 0.5
    of_scores = {
        "roc_auc": metrics.roc_auc_score,
        "average_precision": metrics.average_precision_score,
        "log_loss": metrics.log_loss,
        "brier": metrics.brier_score_loss,
    }
    of_labels = {
        "accuracy": metrics.accuracy_score,
        "balanced_accuracy": metrics.balanced_accuracy_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "f1": metrics.f1_score,
        "mcc": metrics.matthews_corrcoef,
        "kappa": metrics.cohen_kappa_score,
    }
    return {name: function(y_true, y_score) for name, function in of_scores.items()} | {
        name: function(y_true, y_pred) for name, function in of_labels.items()
    }
