"""`evaluate`, which computes the metrics of one model, and the steps it shares with `Evaluator`."""

from dataclasses import replace
from typing import Any

from gpumetrics.api.results import Evaluation
from gpumetrics.backends.dispatch import (
    BackendName,
    resolve_backend_name,
    retry_on_device_oom,
    select_backend,
)
from gpumetrics.engine.executor import Executor, compute_overall_state
from gpumetrics.engine.in_memory import InMemoryExecutor
from gpumetrics.engine.model_evaluation import ModelMetrics, apply_metrics
from gpumetrics.engine.planning import MAX_MATRIX_CLASSES, EvaluationSettings, has_query_statistic
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import is_dask
from gpumetrics.inputs.data_frames import validate_row_order
from gpumetrics.inputs.grouping import GroupingSpec
from gpumetrics.inputs.options import WeightType
from gpumetrics.inputs.summary import TaskName, TaskOptions
from gpumetrics.inputs.targets import RawInputs, TargetLoader
from gpumetrics.metrics.name_parser import parse_metrics
from gpumetrics.public_types import ArrayLike, Label, LabelList, MetricNames, ThresholdLike
from gpumetrics.statistics.rank_sums import RankStatistic

DEFAULT_METRICS = (
    *("roc_auc", "average_precision", "ks", "break_even", "top_5_accuracy"),
    *("log_loss", "normalized_entropy", "brier", "calibration_error"),
    *("accuracy", "error_rate", "balanced_accuracy", "precision", "recall", "specificity"),
    *("npv", "f1", "mcc", "kappa"),
)


@retry_on_device_oom
def evaluate(
    y_true: ArrayLike,
    y_score: ArrayLike,
    metrics: MetricNames | None = None,
    threshold: ThresholdLike | None = None,
    pos_label: Label | None = None,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    task: TaskName | None = None,
    curves: bool = True,
    *,
    queries: ArrayLike | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    weight_type: WeightType | None = None,
    backend: BackendName | None = None,
) -> Evaluation:
    """Compute every metric that applies to one model, with one validation pass and one sort.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels, or a matrix of 0 and 1, or a tensor with a label for each element. Any
        argument may be a Dask collection.
    y_score : array-like of shape (n_rows,) or (n_rows, n_classes)
        Scores, probabilities or predicted labels. A tensor may have one more axis, for the classes.
    metrics : str, Metric or iterable of them, optional
        Names such as ``"roc_auc"``, ``"f2_weighted"`` or ``"recall@threshold=0.3"``. Each must
        apply. By default, the result has every common metric that applies.
    threshold : float or list of float, optional
        A row is predicted positive at ``score >= threshold``. It is 0.5 for probabilities. A
        multilabel task may have one for each label.
    pos_label : label, optional
        The positive class of a binary task. It is inferred for pairs such as 0 and 1.
    labels : array-like, optional
        All the classes, in the order of the columns of `y_score`.
    sample_weight : array-like of shape (n_rows,), optional
        The weight of each row.
    task : {"binary", "multiclass", "multilabel"}, optional
        By default, it is inferred from the shapes.
    curves : bool, default True
        Whether to keep downsampled ROC, precision-recall and calibration curves.
    queries : array-like of shape (n_rows,), optional
        Each row's request or user, in any order, for metrics such as ``"ndcg@10"``. The labels may
        then be grades, of which any above 0 is positive.
    from_logits : bool, default False
        Whether the scores are logits. Every metric then applies, and `threshold` is a probability.
    ignore_index : int, optional
        Rows with this label, or elements if the task is multilabel, are skipped and not validated.
    class_axis : int, optional
        Which axis of the scores holds the classes, where the shapes allow more than one.
    weight_type : {"sampling", "value"}, optional
        The meaning of `sample_weight`, which top-k metrics such as ``"precision@100"`` require.
        With ``"sampling"``, a row represents that many rows, so k is a total weight. With
        ``"value"``, a weight is an amount, so k counts rows, and the metric on them is weighted.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the metrics.

    Returns
    -------
    Evaluation
        A mapping from each metric's name to its value, with the confusion matrix and notes.

    Examples
    --------
    >>> result = evaluate([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
    >>> result["roc_auc"], result["recall"]
    (0.75, 0.5)
    """
    options = TaskOptions.from_arguments(threshold, pos_label, labels, task)
    options = options.with_tensor_options(from_logits, ignore_index, class_axis)
    settings = build_single_model_settings(metrics, options, curves).with_weight_type(weight_type)
    settings = settings.resolve_query_metrics(has_queries=queries is not None)
    settings.validate_sample_weight(sample_weight)
    return build_evaluation(
        evaluate_inputs(settings, backend, y_true, y_score, sample_weight, queries)
    )


def evaluate_inputs(
    settings: EvaluationSettings,
    backend: str | None,
    y_true: Any,
    y_score: Any,
    weights: Any,
    queries: Any,
) -> ModelMetrics:
    """Compute the metrics of one model from in-memory arrays or Dask collections."""
    grouping = GroupingSpec.from_arguments(queries=queries)

    def evaluate_with(executor: Executor) -> ModelMetrics:
        model = executor.load_model("y_score", y_score, settings)
        return apply_metrics(compute_overall_state(model)[0], model.plan)

    group_by_columns = [grouping.queries] * settings.needs_queries
    if is_dask(y_true, y_score, weights, queries):
        from gpumetrics.engine.dask.executor import DaskExecutor

        return evaluate_with(
            DaskExecutor(
                resolve_backend_name(backend),
                y_true,
                weights,
                settings.options,
                grouping,
                group_by_columns,
            )
        )
    validate_row_order(
        {"y_true": y_true, "y_score": y_score, "sample_weight": weights, "queries": queries}
    )
    with select_backend(
        backend, y_score, y_true, weights, queries, needs_sort=settings.needs_ranking
    ) as array_backend:
        target_loader = TargetLoader(
            array_backend, RawInputs(y_true, y_score, weights), settings.options
        )
        return evaluate_with(
            InMemoryExecutor(array_backend, target_loader, grouping, group_by_columns)
        )


def build_single_model_settings(
    metrics: MetricNames | None,
    options: TaskOptions,
    curves: bool,
    max_thresholds: int | None = None,
) -> EvaluationSettings:
    """Return the settings for one model, rejecting metrics that `max_thresholds` cannot support."""
    parsed_metrics = parse_metrics(DEFAULT_METRICS if metrics is None else metrics)
    settings = EvaluationSettings.from_metrics(parsed_metrics, metrics is not None, options, curves)
    if max_thresholds is None:
        return settings
    for metric in parsed_metrics:
        statistic = metric.statistics[0]
        needs_exact_scores = isinstance(statistic, RankStatistic) and statistic.needs_exact_scores
        if needs_exact_scores or has_query_statistic(metric.statistics):
            raise InputError(
                "metric_needs_exact_scores",
                "{metric} needs every score, so leave {@max_thresholds} out.",
                metric=metric.name,
            )
    return replace(settings, max_thresholds=max_thresholds)


def build_evaluation(model_metrics: ModelMetrics) -> Evaluation:
    """Convert a model's metrics to the public result."""
    task, notes = model_metrics.task, model_metrics.notes
    if task.kind == "multiclass" and model_metrics.confusion_matrix is None:
        notes.append(f"No confusion matrix is kept for more than {MAX_MATRIX_CLASSES:,} classes.")
    return Evaluation(
        model_metrics.values,
        task=task.kind,
        rows=model_metrics.row_count,
        backend=model_metrics.backend,
        classes=list(task.classes),
        threshold=task.effective_threshold,
        confusion_matrix=model_metrics.confusion_matrix,
        per_class=model_metrics.per_class,
        curves=model_metrics.curves,
        calibration=model_metrics.calibration,
        notes=notes,
        _is_weighted=model_metrics.is_weighted,
    )
