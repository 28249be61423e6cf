"""Evaluation of one model, or of the runs of one configuration, overall and in each slicing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.protocol import Array, Backend, HostArray
from gpumetrics.engine.executor import Executor, ModelData, compute_overall_state
from gpumetrics.engine.planning import EvaluationSettings, StatisticsPlan, has_query_statistic
from gpumetrics.exceptions import InputError
from gpumetrics.inference.covariance import DecisionDeviations
from gpumetrics.inference.cross_validation import (
    CLASS_SIZES,
    FoldAverager,
    FoldPooling,
    is_poolable,
)
from gpumetrics.inference.estimates import Estimate, MetricEstimate
from gpumetrics.inference.estimator import ClusterLevel, GroupedStatistics
from gpumetrics.inputs.grouping import GroupByColumns, combine_group_columns
from gpumetrics.inputs.task_inference import Task
from gpumetrics.messages import Message
from gpumetrics.metrics.curves import build_calibration_curves, build_ranking_curves
from gpumetrics.metrics.registry import MetricDefinition, MetricValues, arrange_by_class
from gpumetrics.statistics.base import ModelStatistics
from gpumetrics.statistics.confusion_counts import (
    ConfusionCountsStatistic,
    ConfusionMatrixStatistic,
    MappingAgreementStatistic,
)
from gpumetrics.statistics.loss_sums import LossSumsStatistic
from gpumetrics.statistics.rank_sums import RankingSumsStatistic
from gpumetrics.utils.formatting import format_count, format_list
from gpumetrics.utils.tables import Columns


@dataclass
class ModelMetrics:
    """The overall metric values, curves and notes of one model, in host memory."""

    name: str  # identifies the predictions in messages
    task: Task
    row_count: int
    backend: str
    notes: list[str]
    is_weighted: bool
    values: dict[str, float] = field(default_factory=dict)
    undefined_metrics: set[str] = field(default_factory=set)  # NaN, or 0 by convention
    per_class: Columns | None = None
    values_by_metric: dict[MetricDefinition, MetricValues] = field(default_factory=dict)
    curves: Columns | None = None
    calibration: Columns | None = None
    confusion_matrix: HostArray | None = None


def apply_metrics(state: ModelStatistics, plan: StatisticsPlan) -> ModelMetrics:
    """Apply the metrics of `plan` to the statistics in `state`, and note undefined values."""
    task, statistics = state.task, state.statistics
    if task.class_mapping is not None and task.class_mapping.alternative_mapping is not None:
        task.class_mapping.validate_agreement(
            statistics[MappingAgreementStatistic()], state.input_summary.name
        )
    summary, notes = state.input_summary, list(plan.notes)
    result = ModelMetrics(
        summary.name, task, summary.row_count, state.backend_name, notes, summary.is_weighted
    )
    per_class, remarks = {}, []
    for metric in plan.metrics:
        if metric.needs_weight_scale and summary.weight_half_exponent:
            raise InputError(
                "weight_scale_out_of_range",
                "{metric} depends on the scale of {@sample_weight}, whose largest value must "
                "then lie between 1e-19 and 1e18.",
                metric=metric.name,
            )
        values = result.values_by_metric[metric] = metric.compute_values(task, statistics)
        result.values[metric.name] = values.mean.item()
        if values.is_average:
            per_class[metric.name] = values.class_values[:, 0]
        if values.is_missing.item():
            result.undefined_metrics.add(metric.name)
        if values.undefined_mask.any():
            location = (
                f" for {_format_class_names(task, values.undefined_mask)}"
                if values.is_average
                else ""
            )
            result.notes.append(_format_undefined_note(metric, location))
        if metric.build_note and (
            remark := metric.build_note(task, *metric.get_formula_arguments(task, statistics))
        ):
            remarks.append(remark)
    if task.kind != "binary":
        support = arrange_by_class(statistics[ConfusionCountsStatistic()].support, task)[:, 0]
        class_columns = {
            "class": np.array(task.classes),
            "support": state.input_summary.unscale_counts(support),
        }
        result.per_class = class_columns | per_class
    result.notes += _describe_absent_classes(task, result.values_by_metric)
    result.notes += sorted(set(remarks), key=str.lower)
    _add_curves_and_matrix(result, state, plan)
    return result


def _describe_absent_classes(
    task: Task, values_by_metric: dict[MetricDefinition, MetricValues]
) -> Iterator[str]:
    """Yield notes on which averages include the classes that have no true rows."""
    metrics_by_note: dict[tuple[str, str], list[str]] = {}
    for metric, values in values_by_metric.items():
        if values.support is None or values.is_included is None:
            continue
        is_absent, is_included = values.support[:, 0] == 0, values.is_included[:, 0]
        for verb, mask in ("include", is_absent & is_included), ("leave out", ~is_included):
            if mask.any():
                metrics_by_note.setdefault((verb, _format_class_names(task, mask)), []).append(
                    metric.name
                )
    for (verb, class_names), metric_names in metrics_by_note.items():
        yield (
            f"The averages of {', '.join(metric_names)} {verb} classes that have no true rows: "
            f"{class_names}."
        )


def describe_undefined_subsets(
    values_by_metric: dict[MetricDefinition, MetricValues], wording: tuple[str, str]
) -> Iterator[str]:
    """Yield a note for each metric with the number of groups or folds where it is undefined."""
    for metric, metric_values in values_by_metric.items():
        undefined = metric_values.undefined_mask.any(axis=0) | np.isnan(metric_values.mean)
        if undefined_count := int(undefined.sum()):
            class_suffix = " for a class" if metric_values.is_average else ""
            subsets = format_count(len(undefined), wording[0]) + wording[1]
            yield _format_undefined_note(
                metric, f"{class_suffix} in {undefined_count:,} of {subsets}"
            )


def _add_curves_and_matrix(
    result: ModelMetrics, state: ModelStatistics, plan: StatisticsPlan
) -> None:
    task, statistics = state.task, state.statistics
    columns = task.classes[1:] if task.kind == "binary" else task.classes
    for statistic in plan.overall_statistics:
        if isinstance(statistic, RankingSumsStatistic) and statistic.curve_model_count:
            result.curves = _add_class_column(
                build_ranking_curves(statistics[statistic], task), columns
            )
        if isinstance(statistic, LossSumsStatistic) and statistic.with_curves:
            calibration_classes = ["top class"] if task.kind == "multiclass" else columns
            result.calibration = _add_class_column(
                build_calibration_curves(statistics[statistic]), calibration_classes
            )
    if plan.has_confusion_matrix and task.kind == "multiclass":
        result.confusion_matrix = state.input_summary.unscale_counts(
            statistics[ConfusionMatrixStatistic()]
        )
    elif plan.has_confusion_matrix:
        matrices = state.input_summary.unscale_counts(
            statistics[ConfusionCountsStatistic()].to_binary_matrices()[:, 0, 1]
        )
        result.confusion_matrix = matrices[0] if task.kind == "binary" else matrices


def _add_class_column(points: Columns, classes: list[object]) -> Columns:
    """Replace the "column" indices of `points` with a "class" column of labels."""
    return {"class": np.array(classes)[points.pop("column")], **points}


def _format_undefined_note(metric: MetricDefinition, location: str) -> Message:
    return Message(
        "note.undefined_metric",
        "{metric} {outcome}{location}: {reason}.",
        metric=metric.name,
        outcome="is set to 0" if metric.undefined_is_zero else "is undefined",
        location=location,
        reason=metric.undefined_reason,
    )


def _format_class_names(task: Task, class_mask: HostArray) -> str:
    return format_list([task.classes[index] for index in np.flatnonzero(class_mask)])


EstimatesByMetric = dict[str, MetricEstimate]
"""The estimates for all rows, or for the groups of one slicing, keyed by metric name."""


class ModelResult(NamedTuple):
    """One model's overall metrics, and its estimates in each slicing."""

    model_metrics: ModelMetrics  # of the first run
    estimates_by_slicing: list[EstimatesByMetric]  # index 0 is for all rows

    def drop_deviations(self) -> "ModelResult":
        estimates_by_slicing = [
            {name: estimate._replace(deviations=None) for name, estimate in estimates.items()}
            for estimates in self.estimates_by_slicing
        ]
        return self._replace(estimates_by_slicing=estimates_by_slicing)


def evaluate_model(
    executor: Executor,
    runs: list[ModelData],
    settings: EvaluationSettings,
    reference: ModelResult | None,
) -> ModelResult:
    """Return the estimates of one model, averaged over its `runs`, with their variances.

    The paired variances are relative to `reference`. `runs` is emptied, so that the memory of each
    run is released after its evaluation.
    """
    first_metrics: ModelMetrics | None = None
    estimates: list[dict[str, list[Estimate]]] = []
    totals: list[EstimatesByMetric] = []
    while runs:
        model_metrics, estimates_by_slicing = _evaluate_run(executor, runs.pop(0), settings)
        if first_metrics is None:
            first_metrics, totals, estimates = (
                model_metrics,
                estimates_by_slicing,
                [
                    {name: [] for name in slicing_estimates}
                    for slicing_estimates in estimates_by_slicing
                ],
            )
        else:
            _validate_matching_runs(first_metrics, model_metrics)
            first_metrics.notes += [
                note for note in model_metrics.notes if note not in first_metrics.notes
            ]
            totals = list(map(_sum_run_deviations, totals, estimates_by_slicing))
        for by_metric, slicing_estimates in zip(estimates, estimates_by_slicing, strict=True):
            for name, metric_estimate in slicing_estimates.items():
                by_metric[name].append(metric_estimate.estimate)
    assert first_metrics is not None
    references = [{}] * len(totals) if reference is None else reference.estimates_by_slicing
    estimates_by_slicing = [
        _add_variances(executor.backend, _average_runs(total, run_estimates), reference_estimates)
        for total, run_estimates, reference_estimates in zip(
            totals, estimates, references, strict=True
        )
    ]
    return ModelResult(first_metrics, estimates_by_slicing)


def _evaluate_run(
    executor: Executor, model: ModelData, settings: EvaluationSettings
) -> tuple[ModelMetrics, list[EstimatesByMetric]]:
    """Return the overall metrics of one run, and its estimates for all rows and each slicing."""
    grouping_spec, plan, inference = executor.grouping_spec, model.plan, settings.inference
    state, overall = compute_overall_state(model)
    model_metrics = apply_metrics(state, plan)

    def evaluate_slice(title: str | None, group_by: GroupByColumns) -> EstimatesByMetric:
        # If the groups serve as queries, a mean over queries is undefined within a group.
        supports_query_metrics = grouping_spec.has_queries or not group_by
        metrics = [
            m
            for m in plan.metrics
            if supports_query_metrics or not has_query_statistic(m.statistics)
        ]
        if not metrics:
            return {}
        subset_columns, grouped, values = (
            combine_group_columns(group_by, grouping_spec.folds),
            overall,
            model_metrics.values_by_metric,
        )
        if subset_columns:
            required_keys = {
                s.specialize_for_task(overall.task).sharing_key
                for metric in metrics
                for s in metric.statistics
            }
            statistics = [s for s in plan.metric_statistics if s.sharing_key in required_keys]
            if (
                grouping_spec.folds
                and any(map(is_poolable, metrics))
                and CLASS_SIZES.sharing_key not in required_keys
            ):
                statistics.append(CLASS_SIZES)
            grouped = model.compute_statistics(subset_columns, statistics)
            values = {
                metric: metric.compute_values(grouped.task, grouped.statistics)
                for metric in metrics
            }
            if grouping_spec.folds:
                parent_indices = executor.group_index.compute_parent_indices(
                    subset_columns, group_by
                )
                values |= _pool_single_class_folds(
                    grouped, values, parent_indices, model_metrics.notes
                )
            model_metrics.notes += describe_undefined_subsets(
                values, _get_subset_wording(title, executor)
            )
        if grouping_spec.folds:
            folds = FoldAverager.from_design(
                executor.backend, parent_indices, grouped.get_design(ClusterLevel.DEFAULT)
            )
            if inference is None:
                return {
                    m.name: MetricEstimate(folds.compute_mean(metric_values))
                    for m, metric_values in values.items()
                }
            leaks = bool(grouping_spec.clusters) and not executor.group_index.is_nested_in(
                grouping_spec.clusters, grouping_spec.folds
            )
            return {
                m.name: folds.estimate_metric(metric_values, leaks=leaks)
                for m, metric_values in values.items()
            }
        if inference is None:
            return {
                m.name: MetricEstimate(Estimate.from_value(metric_values.mean))
                for m, metric_values in values.items()
            }
        return inference.estimate_metrics(grouped, values)

    estimates_by_slicing = [evaluate_slice(None, ())]
    for title, group_by in grouping_spec.slicings.items() if settings.evaluates_slicings else ():
        estimates_by_slicing.append(evaluate_slice(title, group_by))
        model.clear_sort_cache()
    model_metrics.values_by_metric = {}
    return model_metrics, estimates_by_slicing


def _pool_single_class_folds(
    grouped: GroupedStatistics,
    values: dict[MetricDefinition, MetricValues],
    parent_indices: HostArray,
    notes: list[str],
) -> dict[MetricDefinition, MetricValues]:
    """Return the values of the metrics that must be pooled, and add a note that names them."""
    if not (metrics := list(filter(is_poolable, values))):
        return {}
    pooling = FoldPooling(grouped.statistics[CLASS_SIZES], parent_indices)
    if not pooling.is_pooled.any():
        return {}
    names = ", ".join(metric.name for metric in metrics)
    if (note := f"Where a fold has only one class, {names} pool the folds' counts.") not in notes:
        notes.append(note)
    return {m: pooling.pool_values(m, grouped.task, grouped.statistics, values[m]) for m in metrics}


def _get_subset_wording(title: str | None, executor: Executor) -> tuple[str, str]:
    """Return the noun that notes use for a subset, and the suffix that names the slicing."""
    noun = "fold" if executor.grouping_spec.folds else "group"
    is_unambiguous = title is None or (
        len(executor.grouping_spec.slicings) == 1 and noun == "group"
    )
    return noun, "" if is_unambiguous else f" by {title!r}"


def _validate_matching_runs(first: ModelMetrics, other: ModelMetrics) -> None:
    if (first.task.kind, list(first.values)) != (other.task.kind, list(other.values)):
        raise InputError(
            "run_format_mismatch",
            "The runs of one configuration must come in one form, but {first_argument} gives "
            "{first_metrics} and {argument} gives {metrics}.",
            first_argument=first.name,
            first_metrics=", ".join(first.values),
            argument=other.name,
            metrics=", ".join(other.values),
        )


def _sum_run_deviations(
    totals: EstimatesByMetric, run_estimates: EstimatesByMetric
) -> EstimatesByMetric:
    """Return `totals` with the deviations of one more run added."""
    return {
        name: estimate
        if estimate.deviations is None
        else estimate._replace(deviations=estimate.deviations + run_estimates[name].deviations)
        for name, estimate in totals.items()
    }


def _average_runs(
    totals: EstimatesByMetric, estimates_by_metric: dict[str, list[Estimate]]
) -> EstimatesByMetric:
    """Return the mean over the runs of each estimate, and of its summed deviations in `totals`."""

    def average_estimate(
        metric_estimate: MetricEstimate, run_estimates: list[Estimate]
    ) -> MetricEstimate:
        if len(run_estimates) == 1:
            return metric_estimate
        deviations = (
            None
            if metric_estimate.deviations is None
            else metric_estimate.deviations / len(run_estimates)
        )
        return metric_estimate._replace(
            estimate=Estimate.from_runs(run_estimates), deviations=deviations
        )

    return {
        name: average_estimate(metric_estimate, estimates_by_metric[name])
        for name, metric_estimate in totals.items()
    }


def _add_variances(
    backend: Backend, estimates: EstimatesByMetric, reference: EstimatesByMetric
) -> EstimatesByMetric:
    """Add to `estimates`, in place, each variance and that of the difference from `reference`.

    A variance is the sum of the squared deviations.
    """
    for name, metric_estimate in estimates.items():
        if isinstance(bit_deviations := metric_estimate.deviations, DecisionDeviations):
            estimate = metric_estimate.estimate._replace(variance=bit_deviations.compute_variance())
            if name in reference:
                paired_variance = bit_deviations.compute_paired_variance(reference[name].deviations)  # type: ignore[arg-type]
                estimate = estimate._replace(variance_from_reference=paired_variance)
            estimates[name] = metric_estimate._replace(estimate=estimate)
    for names in _group_by_unit_count(estimates):
        paired_names = [name for name in names if name in reference]
        vectors: list[Array] = [estimates[name].deviations for name in (*names, *paired_names)]
        reference_vectors = [None] * len(names) + [
            reference[name].deviations for name in paired_names
        ]
        sums = iter(backend.sum_squares(vectors, reference_vectors, estimates[names[0]].subsets))
        for name in names:
            estimate = estimates[name].estimate._replace(variance=next(sums))
            estimates[name] = estimates[name]._replace(estimate=estimate)
        for name in paired_names:
            estimate = estimates[name].estimate._replace(variance_from_reference=next(sums))
            estimates[name] = estimates[name]._replace(estimate=estimate)
    return estimates


def _group_by_unit_count(estimates: EstimatesByMetric) -> Iterator[list[str]]:
    """Return lists of metric names whose deviation vectors have equal length."""
    by_length: dict[int, list[str]] = {}
    for name, metric_estimate in estimates.items():
        if not isinstance(metric_estimate.deviations, DecisionDeviations | None):
            by_length.setdefault(len(metric_estimate.deviations), []).append(name)
    return iter(by_length.values())
