"""Precision, recall, specificity, the Jaccard index and F-scores, per class or averaged."""

from collections.abc import Collection
from typing import Unpack, overload

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom
from gpumetrics.exceptions import InputError
from gpumetrics.functional.averaging import (
    ClassAverage,
    PerClassOptions,
    ZeroDivision,
    create_averager,
)
from gpumetrics.inputs.columns import unscale_counts
from gpumetrics.inputs.data_frames import validate_row_order
from gpumetrics.metrics.classification import build_f_beta_metric
from gpumetrics.metrics.registry import METRIC_REGISTRY, MetricDefinition
from gpumetrics.public_types import ArrayLike, Label, LabelList, ResultArray


class _FScoreSupportOptions(PerClassOptions, total=False):
    beta: float
    warn_for: Collection[str]


@overload
def precision_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def precision_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: None, **options: Unpack[PerClassOptions]
) -> ResultArray: ...
@retry_on_device_oom
def precision_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute precision, tp / (tp + fp): the fraction of a class's predictions that are correct.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. For multilabel input, they
        are column indices. By default, they are all that occur in either input, sorted.
    pos_label : label, default 1
        The class that ``average="binary"`` scores. The other averages ignore it.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes:

        - ``"binary"`` scores only `pos_label`, and needs at most two classes.
        - ``"micro"`` scores the counts summed over the classes.
        - ``"macro"`` takes the mean of the classes' scores.
        - ``"weighted"`` weights that mean by each class's true rows.
        - ``"samples"`` scores each row of multilabel input, and takes the mean.
        - None gives the score of each class.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where a class is never predicted. ``"warn"`` gives 0 with a warning, and
        NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The precision, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> precision_score([0, 1, 1, 1], [1, 1, 0, 0])
    0.5
    >>> precision_score(["a", "b", "c", "c"], ["a", "b", "b", "c"], average=None).tolist()
    [1.0, 0.5, 1.0]
    """
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(METRIC_REGISTRY["precision"])


@overload
def recall_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def recall_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: None, **options: Unpack[PerClassOptions]
) -> ResultArray: ...
@retry_on_device_oom
def recall_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute recall, tp / (tp + fn): the fraction of a class's rows that are predicted as it.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes, as in `precision_score`. None gives the score of each.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where a class has no true rows. ``"warn"`` gives 0 with a warning, and NaN
        is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The recall, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> recall_score([0, 1, 1, 1], [1, 1, 0, 0])
    0.3333333333333333
    """
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(METRIC_REGISTRY["recall"])


@overload
def specificity_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def specificity_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: None, **options: Unpack[PerClassOptions]
) -> ResultArray: ...
@retry_on_device_oom
def specificity_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute specificity, tn / (tn + fp): the recall of the rows outside a class.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes, as in `precision_score`. None gives the score of each.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where one class has all the true rows. ``"warn"`` gives 0 with a warning,
        and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The specificity, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> specificity_score([0, 1, 1, 1], [1, 1, 0, 0])
    0.0
    """
    validate_row_order({"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight})
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(METRIC_REGISTRY["specificity"])


@overload
def jaccard_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def jaccard_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: None, **options: Unpack[PerClassOptions]
) -> ResultArray: ...
@retry_on_device_oom
def jaccard_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute the Jaccard index, tp / (tp + fn + fp): intersection over union.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes, as in `precision_score`. None gives the score of each.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where a class is neither true nor predicted. ``"warn"`` gives 0 with a
        warning, and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The index, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> jaccard_score([0, 1, 1, 1], [1, 1, 0, 0])
    0.25
    """
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(METRIC_REGISTRY["jaccard"])


@overload
def f1_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def f1_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: None, **options: Unpack[PerClassOptions]
) -> ResultArray: ...
@retry_on_device_oom
def f1_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute F1, 2 tp / (2 tp + fn + fp): the harmonic mean of precision and recall.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes, as in `precision_score`. None gives the score of each.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where a class is neither true nor predicted. ``"warn"`` gives 0 with a
        warning, and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The F1 score, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> f1_score([0, 1, 1, 1], [1, 1, 0, 0])
    0.4
    >>> f1_score([0, 1, 2, 2], [0, 2, 2, 2], average="macro")
    0.6
    """
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(METRIC_REGISTRY["f1"])


@overload
def fbeta_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    beta: float,
    average: ClassAverage = ...,
    **options: Unpack[PerClassOptions],
) -> float: ...
@overload
def fbeta_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    beta: float,
    average: None,
    **options: Unpack[PerClassOptions],
) -> ResultArray: ...
@retry_on_device_oom
def fbeta_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    beta: float,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> float | ResultArray:
    """Compute F-beta: F1 with recall counting `beta` times as much as precision.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    beta : float
        The weight of recall, at least 0. A weight of 0 gives precision, and infinity gives recall.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default "binary"
        How to combine the classes, as in `precision_score`. None gives the score of each.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0, where a class is neither true nor predicted. ``"warn"`` gives 0 with a
        warning, and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    float or array of shape (n_classes,)
        The F-beta score, from 0 to 1, or that of each class if `average` is None.

    Examples
    --------
    >>> fbeta_score([0, 1, 1, 1], [1, 1, 0, 0], beta=2)
    0.35714285714285715
    """
    return create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    ).compute_score(_get_f_beta_metric(beta))


@overload
def precision_recall_fscore_support(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: None = ...,
    **options: Unpack[_FScoreSupportOptions],
) -> tuple[ResultArray, ResultArray, ResultArray, ResultArray]: ...
@overload
def precision_recall_fscore_support(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    average: ClassAverage,
    **options: Unpack[_FScoreSupportOptions],
) -> tuple[float, float, float, None]: ...
@retry_on_device_oom
def precision_recall_fscore_support(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    beta: float = 1.0,
    labels: LabelList | None = None,
    pos_label: Label | None = 1,
    average: ClassAverage | None = None,
    warn_for: Collection[str] = ("precision", "recall", "f-score"),
    sample_weight: ArrayLike | None = None,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> tuple[float | ResultArray, float | ResultArray, float | ResultArray, ResultArray | None]:
    """Compute precision, recall, F-beta and support from one count of the rows.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    beta : float, default 1.0
        How many times as much recall counts as precision in the F-score.
    labels : array-like, optional
        The classes to score, in order, unless `average` is ``"binary"``. The default is all.
    pos_label : label, default 1
        The class that ``average="binary"`` scores.
    average : {"binary", "micro", "macro", "weighted", "samples"} or None, default None
        How to combine the classes, as in `precision_score`. None gives the score of each.
    warn_for : collection of str, default ("precision", "recall", "f-score")
        The scores that warn of 0/0.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0. ``"warn"`` gives 0 with a warning, and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    precision, recall, fscore : float or array of shape (n_classes,)
        The three scores: arrays if `average` is None, and otherwise floats.
    support : array of shape (n_classes,) or None
        The number or total weight of each class's true rows. It is None if there is an average.

    Examples
    --------
    >>> precision_recall_fscore_support([0, 1, 1, 1], [1, 1, 0, 0], average="binary")
    (0.5, 0.3333333333333333, 0.4, None)
    """
    metrics = {"precision": METRIC_REGISTRY["precision"], "recall": METRIC_REGISTRY["recall"]}
    metrics["f-score"] = _get_f_beta_metric(beta)
    averager = create_averager(
        y_true, y_pred, labels, pos_label, average, sample_weight, zero_division, backend
    )
    precision, recall, fscore = (
        averager.compute_score(metric, should_warn=name in warn_for)
        for name, metric in metrics.items()
    )
    if average is not None:
        return precision, recall, fscore, None
    support = unscale_counts(
        averager.confusion_counts.support, averager.predictions.weights, as_counts=False
    )
    return precision, recall, fscore, averager.to_output_array(support)


def _get_f_beta_metric(beta: float) -> MetricDefinition:
    if not beta >= 0:
        raise InputError("invalid_beta", "beta must be at least 0, not {beta}.", beta=beta)
    return build_f_beta_metric(float(beta))
