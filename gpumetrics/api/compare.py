"""`compare`, which ranks models on the same rows, with confidence intervals and paired tests."""

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gpumetrics.api.comparison import Comparison
from gpumetrics.backends.bootstrap import Resamples
from gpumetrics.backends.dispatch import (
    BackendName,
    resolve_backend_name,
    retry_on_device_oom,
    select_backend,
)
from gpumetrics.engine.comparison import rank_models
from gpumetrics.engine.executor import Executor, list_evaluated_group_bys, list_required_group_bys
from gpumetrics.engine.in_memory import InMemoryExecutor
from gpumetrics.engine.planning import MAX_MATRIX_CLASSES, EvaluationSettings
from gpumetrics.engine.result_tables import (
    build_result_tables,
    collect_inference_notes,
    collect_model_notes,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inference.estimator import VarianceEstimator
from gpumetrics.inputs.conversion import is_dask
from gpumetrics.inputs.data_frames import validate_row_order
from gpumetrics.inputs.grouping import GroupingSpec
from gpumetrics.inputs.models import ModelCollection, Runs, get_named_models, get_run_predictions
from gpumetrics.inputs.options import WeightType, validate_count
from gpumetrics.inputs.summary import TaskName, TaskOptions, parse_threshold
from gpumetrics.inputs.targets import RawInputs, TargetLoader
from gpumetrics.messages import Message
from gpumetrics.metrics.name_parser import parse_metrics
from gpumetrics.public_types import (
    ArrayLike,
    Label,
    LabelList,
    MetricNames,
    ModelsLike,
    SlicingsLike,
    ThresholdLike,
)
from gpumetrics.report.page import describe_input
from gpumetrics.report.plot_data import PlotData
from gpumetrics.utils.formatting import format_list
from gpumetrics.utils.progress import show_progress

DEFAULT_METRICS = (
    "roc_auc",
    "average_precision",
    "accuracy",
    "precision",
    "recall",
    "f1",
    "log_loss",
)
MAX_RESAMPLES = 100_000


@retry_on_device_oom
def compare(
    y_true: ArrayLike,
    models: ModelsLike,
    metrics: MetricNames | None = None,
    threshold: ThresholdLike | Mapping[Any, ThresholdLike] | None = None,
    pos_label: Label | None = None,
    labels: LabelList | None = None,
    sample_weight: ArrayLike | None = None,
    by: SlicingsLike | None = None,
    baseline: Label | None = None,
    confidence: float | None = 0.95,
    n_resamples: int = 0,
    clusters: ArrayLike | Literal[False] | None = None,
    seed: int = 0,
    progress: bool = False,
    task: TaskName | None = None,
    curves: bool = True,
    *,
    queries: ArrayLike | None = None,
    folds: ArrayLike | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    weight_type: WeightType | None = None,
    memory_budget: int = 4 * 2**30,
    backend: BackendName | None = None,
) -> Comparison:
    """Rank models by the first metric, with intervals and paired tests.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or (n_rows, n_labels)
        The true labels. Any per-row argument may be a Dask collection.
    models : mapping, data frame or matrix
        A mapping from model name to predictions, or one column per model. A `Runs` value holds the
        predictions of one configuration that was trained several times.
    metrics : str, Metric or iterable of them, optional
        The first metric ranks the models. The default is seven common metrics, where they apply.
    threshold : float, list or mapping, optional
        As in `evaluate`, or a mapping from model name to threshold.
    pos_label, labels, sample_weight, queries
        As in `evaluate`. A query's rows are treated as dependent, and must lie within one cluster.
    by : array-like of shape (n_rows,), data frame or mapping, optional
        Each row's group. Every metric is also computed and tested per group. A data frame groups by
        all its columns together. A mapping has a column or a data frame per slicing.
    baseline : str, optional
        The model to test the others against. By default, every pair is tested.
    confidence : float or None, default 0.95
        The confidence level. None skips all intervals and tests.
    n_resamples : int, default 0
        The number of bootstrap resamples. If positive, the bootstrap replaces influence values for
        the overall results.
    clusters : array-like of shape (n_rows,) or False, optional
        Each row's user or patient, where rows are not independent. By default, labels with several
        axes are clustered by the first, such as the image. False makes all rows independent.
    seed : int, default 0
        The random seed of the bootstrap.
    progress : bool, default False
        Whether to show a progress bar.
    task, curves, from_logits, ignore_index, class_axis, weight_type
        As in `evaluate`.
    folds : array-like of shape (n_rows,), optional
        Each row's cross-validation fold. A value is then the mean over the folds.
    memory_budget : int, default 4 GiB
        The maximum number of bytes kept for all-pairs tests. Above it, they are slightly noisier.
    backend : {"auto", "cpu", "cuda"}, optional
        The backend that computes the metrics.

    Returns
    -------
    Comparison
        The values, intervals and tests as columns. It prints as a leaderboard.

    Examples
    --------
    >>> models = {"a": [1, 2, 4, 3, 5, 6], "b": [1, 4, 5, 2, 3, 6]}
    >>> result = compare([0, 0, 0, 1, 1, 1], models, "roc_auc")
    >>> result.metrics["value"].round(3).tolist(), result.tests["p_value"].round(3).tolist()
    ([0.889, 0.556], [0.345])
    """
    if isinstance(clusters, bool) and clusters:
        raise InputError(
            "invalid_clusters", "{@clusters} must be each row's cluster, False or None, not True."
        )
    grouping = GroupingSpec.from_arguments(
        by, None if clusters is False else clusters, folds, queries
    )
    has_one_group_column = [len(columns) for columns in grouping.slicings.values()] == [1]
    default_metrics = [*DEFAULT_METRICS, *["group_roc_auc"] * has_one_group_column]
    parsed_metrics = parse_metrics(default_metrics if metrics is None else metrics)
    model_thresholds = _get_model_thresholds(threshold, models)
    options = TaskOptions.from_arguments(
        None if model_thresholds else threshold, pos_label, labels, task
    )
    options = options.with_tensor_options(from_logits, ignore_index, class_axis)
    settings = EvaluationSettings.from_metrics(parsed_metrics, metrics is not None, options, curves)
    settings = replace(
        settings.with_weight_type(weight_type),
        thresholds_by_model={
            str(name): parse_threshold(value) for name, value in model_thresholds.items()
        },
    ).resolve_query_metrics(has_queries=grouping.has_queries, has_groups=bool(grouping.queries))
    settings.validate_sample_weight(sample_weight)
    if confidence is not None and not (isinstance(confidence, numbers.Real) and 0 < confidence < 1):
        raise InputError(
            "invalid_confidence",
            "{@confidence} must lie between 0 and 1, or be None, not {value}.",
            value=repr(confidence),
        )
    validate_count("n_resamples", n_resamples, 0, MAX_RESAMPLES)
    if n_resamples == 1:
        raise InputError(
            "single_resample",
            "{@n_resamples} must be 0 or at least 2, not 1: one resample has no variance.",
        )
    validate_count("seed", seed, 0)
    validate_count("memory_budget", memory_budget, 0)
    if n_resamples and folds is not None:
        raise InputError(
            "resamples_with_folds",
            "With {@folds}, the variance between folds gives the intervals, "
            "so leave {@n_resamples} out.",
        )

    if is_dask(models):
        from gpumetrics.engine.dask.partitions import split_dask_models

        models = split_dask_models(models)
    scores_by_model = get_named_models(models)
    runs = {
        n: p
        for model in (scores_by_model or {}).items()
        for n, p in get_run_predictions(*model).items()
    }
    shared_inputs = {"y_true": y_true, "sample_weight": sample_weight, **grouping.columns}
    is_dask_input = is_dask(*runs.values(), *shared_inputs.values())
    notes = [
        *_iterate_run_notes(scores_by_model or {}),
        *["Each value is the mean over the folds."] * bool(grouping.folds),
    ]
    if confidence is not None and n_resamples and is_dask_input:
        notes.append("Dask input is not resampled: influence values replace the bootstrap.")

    def run_comparison(executor: Executor, scores_by_model: dict[str, Any] | None) -> Comparison:
        inference, has_clusters = None, bool(executor.grouping_spec.clusters)
        if confidence is not None:
            has_runs = len(runs) > len(scores_by_model or {})
            is_unweighted_iid = sample_weight is None and not has_clusters and not has_runs
            resamples = (
                Resamples.from_seed(seed, n_resamples)
                if n_resamples and not is_dask_input
                else None
            )
            inference = VarianceEstimator(confidence, is_unweighted_iid, has_clusters, resamples)
        model_set = ModelCollection(executor.backend, models, scores_by_model)
        baseline_name = None if baseline is None else str(baseline)
        run_settings = replace(settings, inference=inference)
        result = _build_comparison(
            executor, model_set, run_settings, baseline_name, memory_budget, progress
        )
        result.notes += notes
        return result

    if is_dask_input:
        from gpumetrics.engine.dask.executor import DaskExecutor

        group_by_columns = list_required_group_bys(grouping, settings)
        executor = DaskExecutor(
            resolve_backend_name(backend),
            y_true,
            sample_weight,
            settings.options,
            grouping,
            group_by_columns,
        )
        if confidence is not None:
            executor.persist_shuffled_rows(runs)
        return run_comparison(executor, scores_by_model)

    validate_row_order(shared_inputs | runs)
    inputs: list[Any] = list(runs.values()) or [models]
    if type(models) is np.ndarray and models.ndim == 2:
        inputs = [models[:, :1]]  # Models run one by one, so one column selects the backend.
    with select_backend(
        backend, *inputs, *shared_inputs.values(), needs_sort=settings.needs_ranking
    ) as array_backend:
        name, first_scores = next(iter(runs.items()), ("models", None))
        target_loader = TargetLoader(
            array_backend, RawInputs(y_true, first_scores, sample_weight, name), settings.options
        )
        may_infer_clusters = clusters is None and queries is None and confidence is not None
        if may_infer_clusters and math.prod(target_loader.row_shape[1:]) > 1:
            grouping = GroupingSpec.from_arguments(by, np.arange(target_loader.row_shape[0]), folds)
            notes.append(
                Message(
                    "note.default_clusters",
                    "The labels have shape {shape}, so each of the {cluster_count:,} along the "
                    "first axis is a cluster. If all are independent, pass {@clusters=False}.",
                    shape=tuple(target_loader.row_shape),
                    cluster_count=target_loader.row_shape[0],
                )
            )
        return run_comparison(
            InMemoryExecutor(
                array_backend, target_loader, grouping, list_required_group_bys(grouping, settings)
            ),
            scores_by_model,
        )


def _get_model_thresholds(threshold: Any, models: Any) -> dict[Any, Any]:
    """Return the thresholds by model name, or {} if `threshold` applies to all models.

    A series counts as a mapping only if its index names at least one model.
    """
    thresholds = dict(threshold.items()) if hasattr(threshold, "items") else {}
    model_names = (
        models if isinstance(models, Mapping) or not thresholds else getattr(models, "columns", ())
    )
    is_by_model = isinstance(threshold, Mapping) or any(name in model_names for name in thresholds)
    return thresholds if is_by_model else {}


def _iterate_run_notes(models: dict[str, Any]) -> Iterator[str]:
    run_counts = {
        name: len(model.runs) for name, model in models.items() if isinstance(model, Runs)
    }
    if multi_run_names := [name for name, count in run_counts.items() if count > 1]:
        names = format_list(multi_run_names, 5)
        yield f"{names}: Each value is the mean over the runs. Curves show the first."
    if single_run_names := [name for name, count in run_counts.items() if count == 1]:
        names = format_list(single_run_names, 5)
        yield f"{names}: One run shows no spread, so it counts as a fixed model."


def _build_comparison(
    executor: Executor,
    models: ModelCollection,
    settings: EvaluationSettings,
    baseline: str | None,
    memory_budget: int,
    progress: bool,
) -> Comparison:
    grouping, groups_by_columns = executor.grouping_spec, executor.group_index.groups
    if grouping.folds and len(groups_by_columns[grouping.folds].keys) < 2:
        raise InputError("too_few_folds", "{@folds} must have at least two different values.")
    if grouping.has_queries and not executor.group_index.is_nested_in(
        grouping.queries, grouping.clusters
    ):
        raise InputError(
            "query_spans_clusters",
            "A query must lie within one cluster, but some have rows in several. If each cluster "
            "numbers its own queries, give them ids that differ.",
        )
    # All confusion matrices together are no larger than the largest that `evaluate` keeps.
    max_matrix_classes = (
        math.isqrt(MAX_MATRIX_CLASSES**2 // len(models.predictions_by_name))
        if settings.curves
        else None
    )
    evaluated_columns = filter(None, list_evaluated_group_bys(grouping))
    group_count = max((len(groups_by_columns[key].keys) for key in evaluated_columns), default=0)
    settings = replace(
        settings,
        max_matrix_classes=max_matrix_classes,
        model_count=len(models.predictions_by_name),
        max_group_count=group_count,
    )
    with show_progress("Models", len(models.predictions_by_name), shown=progress) as advance:
        ranked_results = rank_models(executor, models, settings, baseline, memory_budget, advance)
    confidence = None if settings.inference is None else settings.inference.confidence
    tables = build_result_tables(
        executor, ranked_results, confidence, has_default_metrics=not settings.are_metrics_explicit
    )
    notes = collect_model_notes(ranked_results)
    if confidence is not None:
        notes += collect_inference_notes(ranked_results, tables, grouping)
    metrics_by_model = {
        name: result.model_metrics for name, result in ranked_results.models.items()
    }
    plot_data = {}
    for name, model in metrics_by_model.items():
        task, plot_tables = model.task, (model.curves, model.calibration, model.confusion_matrix)
        plot_data[name] = PlotData(task.kind, task.classes, task.effective_threshold, *plot_tables)
    unit_counts: dict[str, int | None] = {
        name: len(groups_by_columns[name,].keys) if (name,) in groups_by_columns else None
        for name in ("clusters", "queries", "folds")
        if name in grouping.columns
    }
    facts = describe_input(
        model.row_count,
        next(iter(plot_data.values())),
        is_weighted=model.is_weighted,
        ignored_row_count=0
        if settings.options.ignore_index is None
        else executor.ignored_row_count,
        unit_counts=unit_counts,
        group_counts={
            title: len(groups_by_columns[columns].keys)
            for title, columns in grouping.slicings.items()
        },
    )
    return Comparison(
        rows=model.row_count,
        backend="cuda" if any(m.backend == "cuda" for m in metrics_by_model.values()) else "cpu",
        metrics=tables.values,
        tests=tables.tests,
        group_tests=tables.group_tests,
        confidence=confidence,
        baseline=baseline,
        titles={metric.name: metric.title for metric in ranked_results.metrics},
        sketches=plot_data,
        notes=notes,
        facts=facts,
        _gate_inputs=tables.gate_inputs,
    )
