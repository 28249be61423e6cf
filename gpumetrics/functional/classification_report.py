"""The per-class table of precision, recall, F1 and support, in scikit-learn's format."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Unpack, overload

import numpy as np

from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.functional.averaging import ClassAverage, ScoreAverager, ZeroDivision
from gpumetrics.inputs.columns import unscale_counts
from gpumetrics.inputs.labels import to_label_array
from gpumetrics.inputs.predicted_labels import IndicatorMatrices, load_labels_or_indicators
from gpumetrics.metrics.name_parser import parse_metrics
from gpumetrics.public_types import ArrayLike, CommonOptions, Label, LabelList

_REPORT_METRICS = parse_metrics(["precision", "recall", "f1"])
_HEADINGS = ("precision", "recall", "f1-score", "support")
type _ReportLine = tuple[str, Sequence[float]]  # a title, and a value for each heading


class _ReportOptions(CommonOptions, total=False):
    labels: LabelList | None
    target_names: Collection[Label] | ArrayLike | None
    digits: int
    zero_division: ZeroDivision


@overload
def classification_report(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    output_dict: Literal[False] = ...,
    **options: Unpack[_ReportOptions],
) -> str: ...
@overload
def classification_report(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    output_dict: Literal[True],
    **options: Unpack[_ReportOptions],
) -> dict[str, Any]: ...
@overload
def classification_report(
    y_true: ArrayLike, y_pred: ArrayLike, *, output_dict: bool, **options: Unpack[_ReportOptions]
) -> str | dict[str, Any]: ...
@retry_on_device_oom
def classification_report(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: LabelList | None = None,
    target_names: Collection[Label] | ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    digits: int = 2,
    output_dict: bool = False,
    zero_division: ZeroDivision = "warn",
    backend: BackendName | None = None,
) -> str | dict[str, Any]:
    """Tabulate the precision, recall, F1 and support of each class, with their averages.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels or, for multilabel input, a dense or sparse matrix of 0 and 1.
    y_pred : array-like of shape (n_rows,) or (n_rows, n_labels)
        The predicted labels, in the same form.
    labels : array-like, optional
        The classes to list, in order. By default, they are all that occur, sorted.
    target_names : array-like of str, optional
        A name to show for each of those classes.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    digits : int, default 2
        The number of decimal places in the text. A dict is never rounded.
    output_dict : bool, default False
        Whether to return a dict instead of text.
    zero_division : {"warn", 0, 1, NaN}, default "warn"
        The value of 0/0. ``"warn"`` gives 0 with a warning, and NaN is left out of averages.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the result.

    Returns
    -------
    str or dict
        The table has a line for each class, then ``"accuracy"``, ``"macro avg"`` and
        ``"weighted avg"``. If `labels` leaves out a class, or the input is multilabel,
        ``"micro avg"`` replaces ``"accuracy"``. Multilabel input adds ``"samples avg"``. The dict
        maps ``"accuracy"`` to a float, and each other line to a dict with the keys ``"precision"``,
        ``"recall"``, ``"f1-score"`` and ``"support"``.

    Examples
    --------
    >>> classification_report([0, 1, 1, 1], [1, 1, 0, 0], output_dict=True)["accuracy"]
    0.25
    >>> classification_report(["a", "b"], ["a", "b"], output_dict=True)["b"]
    {'precision': 1.0, 'recall': 1.0, 'f1-score': 1.0, 'support': 1.0}
    """
    if digits < 0:
        raise InputError(
            "invalid_digits", "digits must be at least 0, not {digits}.", digits=digits
        )
    with select_backend(backend, y_pred, y_true, sample_weight) as selected_backend:
        predictions = load_labels_or_indicators(selected_backend, y_true, y_pred, sample_weight)
        per_class = ScoreAverager.from_predictions(predictions, labels, None, zero_division)
        present_classes = (
            predictions.get_column_indices(None).tolist()
            if isinstance(predictions, IndicatorMatrices)
            else predictions.classes
        )
        classes = present_classes if labels is None else to_label_array(labels).tolist()
        names = _get_class_titles(classes, target_names, has_labels=labels is not None)
        support = unscale_counts(
            per_class.confusion_counts.support, predictions.weights, as_counts=False
        )
        columns = [
            column.tolist() for column in (*map(per_class.compute_values, _REPORT_METRICS), support)
        ]
        class_lines: list[_ReportLine] = list(zip(names, zip(*columns, strict=True), strict=False))

        titles: dict[ClassAverage, str] = {
            "micro": "micro avg",
            "macro": "macro avg",
            "weighted": "weighted avg",
        }
        if isinstance(predictions, IndicatorMatrices):
            titles["samples"] = "samples avg"
        elif set(classes) >= set(present_classes):
            titles["micro"] = "accuracy"
        average_lines: list[_ReportLine] = []
        for average, title in titles.items():
            averager = ScoreAverager.from_predictions(predictions, labels, average, zero_division)
            scores = [
                float(averager.compute_score(metric, should_warn=average == "samples"))
                for metric in _REPORT_METRICS
            ]
            average_lines.append((title, [*scores, np.sum(support).item()]))

    if not output_dict:
        return _format_report(class_lines, average_lines, digits)
    report: dict[str, Any] = {
        title: dict(zip(_HEADINGS, map(float, line), strict=True))
        for title, line in class_lines + average_lines
    }
    if titles["micro"] == "accuracy":
        report["accuracy"] = report["accuracy"]["precision"]
    return report


def _get_class_titles(classes: list[Any], target_names: Any, *, has_labels: bool) -> list[str]:
    if target_names is not None and len(target_names) != len(classes):
        mismatch = f"There are {len(classes)} classes, but {len(target_names)} target_names."
        if not has_labels:
            raise InputError(
                "target_names_mismatch",
                "{mismatch} Pass labels to select the classes that they name.",
                mismatch=mismatch,
            )
        emit_warning(mismatch, UserWarning)
    return list(map(str, classes) if target_names is None else target_names)


def _format_report(
    class_lines: list[_ReportLine], average_lines: list[_ReportLine], digits: int
) -> str:
    width = max(digits, *(len(str(title)) for title, _ in class_lines + average_lines))

    def format_fields(title: str, fields: Sequence[str]) -> str:
        return f"{title!s:>{width}} " + "".join(f" {field:>9}" for field in fields) + "\n"

    def format_line(line: _ReportLine, blank_count: int = 0) -> str:
        title, (*scores, support) = line
        score_fields = [f"{score:.{digits}f}" for score in scores[blank_count:]]
        return format_fields(title, [*[""] * blank_count, *score_fields, str(support)])

    averages = (
        format_line(line, blank_count=2 * (line[0] == "accuracy")) for line in average_lines
    )
    return "\n".join(
        [format_fields("", _HEADINGS), "".join(map(format_line, class_lines)), "".join(averages)]
    )
