"""The settings of an evaluation, and the plan of the statistics that each model needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from gpumetrics.backends.cpu.threads import get_host_memory_limit
from gpumetrics.exceptions import InputError
from gpumetrics.inference.estimator import VarianceEstimator
from gpumetrics.inputs.options import WeightType, raise_ambiguous_top, validate_weight_type
from gpumetrics.inputs.summary import MetricNeeds, TaskOptions
from gpumetrics.inputs.task_inference import PredictionFormat, Task
from gpumetrics.messages import Message
from gpumetrics.metrics.ranking import select_top_by_count
from gpumetrics.metrics.registry import MetricDefinition
from gpumetrics.statistics.base import Statistic, deduplicate_statistics
from gpumetrics.statistics.confusion_counts import (
    ConfusionCountsStatistic,
    ConfusionMatrixStatistic,
    MappingAgreementStatistic,
    TopKHitsStatistic,
)
from gpumetrics.statistics.loss_sums import LossSumsStatistic
from gpumetrics.statistics.operating_points import TopRowsStatistic
from gpumetrics.statistics.rank_sums import RankingSumsStatistic, RankStatistic
from gpumetrics.statistics.retrieval import QueryMeanStatistic, QueryRankingSumsStatistic
from gpumetrics.utils.formatting import format_count

# A result holds only small data, and a matrix of this many classes takes 32 MB.
MAX_MATRIX_CLASSES = 2048
# The limit on groups times classes, and on resamples times classes.
MAX_SUBSET_CLASS_PAIRS = 1 << 26
_BYTES_PER_SUBSET_CLASS = 700  # as measured for two models and four metrics


class StatisticsPlan(NamedTuple):
    """The metrics and the statistics to compute for one model."""

    metrics: list[MetricDefinition]  # those that apply to the task
    notes: list[str]  # on the metrics and options that do not apply
    metric_statistics: list[Statistic[Any]]  # the inputs of `metrics`
    overall_statistics: list[Statistic[Any]]  # for all rows: also those of curves and matrices
    has_confusion_matrix: bool


@dataclass(frozen=True)
class EvaluationSettings:
    """The validated options of an evaluation, which do not depend on the data."""

    metrics: list[MetricDefinition]
    are_metrics_explicit: bool  # If so, an inapplicable metric raises. If not, it is omitted.
    options: TaskOptions
    curves: bool
    max_matrix_classes: int | None = MAX_MATRIX_CLASSES  # None for no confusion matrix
    max_thresholds: int | None = None
    model_count: int = 1
    max_group_count: int = 0  # over all group-by column combinations
    evaluates_slicings: bool = True
    inference: VarianceEstimator | None = None
    weight_type: WeightType | None = None
    thresholds_by_model: dict[str, Any] = field(default_factory=dict)

    def with_model_threshold(self, model: str) -> Self:
        """Return the settings with the threshold of `model`, if it has a separate one."""
        if model not in self.thresholds_by_model:
            return self
        model_options = self.options._replace(
            threshold=self.thresholds_by_model[model], is_class_symmetric=False
        )
        return replace(self, options=model_options)

    def plan_statistics(self, task: Task, name: str) -> StatisticsPlan:
        """Return the plan for `task`. `name` identifies the predictions in messages."""
        metrics, notes = self._select_applicable_metrics(task, name)
        self._validate_subset_count(task)
        max_classes = self.max_matrix_classes
        is_small = max_classes is not None and (
            task.kind != "multiclass" or len(task.classes) <= max_classes
        )
        has_confusion_matrix = is_small and not task.no_decisions_reason
        metric_statistics = deduplicate_statistics(
            s.specialize_for_task(task) for metric in metrics for s in metric.statistics
        )
        overall_statistics = deduplicate_statistics(
            [
                *metric_statistics,
                *self._list_extra_statistics(metric_statistics, task, has_confusion_matrix),
            ]
        )
        if self.max_thresholds:
            overall_statistics = [
                replace(s, max_thresholds=self.max_thresholds)
                if isinstance(s, RankStatistic)
                else s
                for s in overall_statistics
            ]
        return StatisticsPlan(
            metrics, notes, metric_statistics, overall_statistics, has_confusion_matrix
        )

    @classmethod
    def from_metrics(
        cls,
        metrics: list[MetricDefinition],
        are_metrics_explicit: bool,
        options: TaskOptions,
        curves: bool,
    ) -> Self:
        """Return the settings, with `options` extended by what `metrics` need from the input."""
        has_no_binary_options = options.task is None and options.threshold is None
        is_class_symmetric = has_no_binary_options and all(map(_is_class_symmetric, metrics))
        options = options._replace(is_class_symmetric=is_class_symmetric)
        options = options._replace(
            metric_needs=_classify_needs(metrics) if are_metrics_explicit else "default"
        )
        statistics = [statistic for metric in metrics for statistic in metric.statistics]
        statistics += [LossSumsStatistic()] * (curves and not _are_counts_only(statistics))
        fields = [statistic.get_required_reductions() for statistic in statistics]
        if options.from_logits and options.labels is None and None not in fields:
            needed = {name for statistic_fields in fields for name in statistic_fields or ()}
            options = options._replace(logit_fields=tuple(sorted(needed)))
        if options.ignored_class is not None:
            metrics = [replace(metric, ignored_class=options.ignored_class) for metric in metrics]
        return cls(metrics, are_metrics_explicit, options, curves)

    def with_weight_type(self, weight_type: WeightType | None) -> Self:
        """Return the settings in which top-K metrics select rows according to `weight_type`."""
        validate_weight_type(weight_type)
        by_count = weight_type == "value"
        metrics = list(map(select_top_by_count, self.metrics)) if by_count else self.metrics
        return replace(self, metrics=metrics, weight_type=weight_type)

    def validate_sample_weight(self, sample_weight: Any) -> None:
        """Raise if a top-K metric gets weighted rows and `weight_type` is None."""
        if sample_weight is not None and self.weight_type is None:
            for metric in self.metrics:
                if isinstance(metric.statistics[0], TopRowsStatistic):
                    raise_ambiguous_top(metric.name)

    def resolve_query_metrics(self, *, has_queries: bool, has_groups: bool = False) -> Self:
        """Return the settings with each metric's per-query variant if the rows have queries.

        Otherwise, raise if a metric requires queries, or requires groups and there are none.
        """
        if has_queries:
            for metric in self.metrics:
                if metric.per_query_metric and metric.average:
                    raise InputError(
                        "average_over_queries",
                        "{metric}: a mean over queries takes no other average.",
                        metric=metric.name,
                    )
            metrics = [
                replace(m.per_query_metric, name=m.name) if m.per_query_metric else m
                for m in self.metrics
            ]
            return replace(self, metrics=metrics, options=self.options._replace(has_queries=True))
        for metric in self.metrics:
            if isinstance(metric.statistics[0], QueryMeanStatistic):
                remedy = Message("remedy.pass_queries", "pass each row's request or user")
                raise InputError(
                    "queries_required",
                    "{metric} needs queries: {remedy}.",
                    metric=metric.name,
                    remedy=remedy,
                )
            if has_query_statistic(metric.statistics) and not has_groups:
                remedy = Message(
                    "remedy.pass_groups", "pass queries or, to compare, by with one slicing"
                )
                raise InputError(
                    "groups_required",
                    "{metric} needs groups: {remedy}.",
                    metric=metric.name,
                    remedy=remedy,
                )
        return self

    @property
    def needs_ranking(self) -> bool:
        return any(
            isinstance(s, RankStatistic | QueryMeanStatistic)
            for m in self.metrics
            for s in m.statistics
        )

    @property
    def needs_queries(self) -> bool:
        return any(has_query_statistic(metric.statistics) for metric in self.metrics)

    def _select_applicable_metrics(
        self, task: Task, name: str
    ) -> tuple[list[MetricDefinition], list[str]]:
        """Return the metrics that apply to `task`, and notes on what is omitted or unused."""
        metrics, notes = [], []
        omitted_by_reason: dict[str, list[str]] = {}
        if self.options.threshold is not None and task.prediction_format is PredictionFormat.LABELS:
            notes.append("The threshold is not used, as the predictions are labels.")
        if self.options.from_logits and not task.from_logits:
            notes.append("The predictions are labels or probabilities, and are not read as logits.")
        for metric in self.metrics:
            if (reason := metric.get_unsupported_reason(task)) is None:
                _validate_top_axis(metric, task, name)
                metrics.append(metric)
            elif self.are_metrics_explicit:
                raise InputError(
                    "metric_not_applicable",
                    "{metric} does not apply to {argument}: {reason}.",
                    metric=metric.name,
                    argument=name,
                    reason=reason,
                )
            elif len(task.classes) >= metric.min_class_count:
                omitted_by_reason.setdefault(reason, []).append(metric.name)
        notes += [
            Message(
                "note.metrics_omitted",
                "No {metrics}: {reason}.",
                metrics=", ".join(names),
                reason=reason,
            )
            for reason, names in omitted_by_reason.items()
        ]
        return metrics, notes

    def _list_extra_statistics(
        self, metric_statistics: list[Statistic[Any]], task: Task, has_confusion_matrix: bool
    ) -> Iterable[Statistic[Any]]:
        """Yield the statistics for curves, the confusion matrix and the column mapping check."""
        if task.class_mapping is not None and task.class_mapping.alternative_mapping is not None:
            yield MappingAgreementStatistic()
        if (
            has_confusion_matrix or task.kind != "binary"
        ):  # They also show which classes have true rows.
            yield ConfusionCountsStatistic()
        if has_confusion_matrix and task.kind == "multiclass":
            yield ConfusionMatrixStatistic()
        # Curves would cost an extra pass if the metrics need only confusion counts.
        if self.curves and any(
            isinstance(s, RankStatistic) and not s.micro for s in metric_statistics
        ):
            yield RankingSumsStatistic(curve_model_count=self.model_count)
        if (
            self.curves
            and not _are_counts_only(metric_statistics)
            and not task.no_probabilities_reason
        ):
            yield LossSumsStatistic(with_curves=True)

    def _validate_subset_count(self, task: Task) -> None:
        resamples = self.inference and self.inference.resamples
        counts = {
            "group": self.max_group_count,
            "resample": len(resamples.indices) if resamples else 0,
        }
        limit = int(min(MAX_SUBSET_CLASS_PAIRS, get_host_memory_limit() / _BYTES_PER_SUBSET_CLASS))
        for noun, count in counts.items():
            if count * len(task.classes) > limit:
                raise InputError(
                    "too_many_subsets",
                    "{subsets} times {class_count:,} classes is more than the "
                    "limit of {limit:,} on this machine.",
                    subsets=format_count(count, noun),
                    class_count=len(task.classes),
                    limit=limit,
                )


def _validate_top_axis(metric: MetricDefinition, task: Task, name: str) -> None:
    """Raise if the top K of multilabel scores may be each row's labels or each label's rows."""
    top = metric.statistics[0]
    if (
        task.kind == "multilabel"
        and isinstance(top, TopRowsStatistic)
        and top.size
        and not metric.average
    ):
        base_name, _, count = metric.name.partition("@")
        template = (
            "{metric} is ambiguous, since {argument} is multilabel. For the top {count} rows of "
            "each label, use {base_name}_macro@{count}."
        )
        if metric.per_query_metric:
            template += " For the top {count} labels of each row, {remedy}."
        remedy = Message(
            "remedy.flatten_with_queries",
            "flatten {@y_true} and {argument}, and pass each element's row index as queries",
            argument=name,
        )
        raise InputError(
            "ambiguous_top_axis",
            template,
            metric=metric.name,
            argument=name,
            count=count,
            base_name=base_name,
            remedy=remedy,
        )


def _are_counts_only(statistics: list[Statistic[Any]]) -> bool:
    return all(
        isinstance(statistic, ConfusionCountsStatistic | TopKHitsStatistic | QueryMeanStatistic)
        for statistic in statistics
    )


def _classify_needs(metrics: list[MetricDefinition]) -> MetricNeeds:
    statistics = [statistic for metric in metrics for statistic in metric.statistics]
    if all(isinstance(s, ConfusionCountsStatistic) and s.threshold is None for s in statistics):
        return "decisions"
    is_ranking = all(isinstance(s, RankStatistic | QueryMeanStatistic) for s in statistics)
    return "ranking" if is_ranking else "other"


def _is_class_symmetric(metric: MetricDefinition) -> bool:
    """Return whether the value of `metric` is the same whichever class is the positive one."""
    uses_only_counts = all(
        isinstance(s, ConfusionCountsStatistic) and s.threshold is None for s in metric.statistics
    )
    return (
        uses_only_counts
        and not metric.needs_options
        and (metric.average is not None or not metric.per_class)
    )


def has_query_statistic(statistics: Iterable[Statistic[Any]]) -> bool:
    return any(
        isinstance(statistic, QueryRankingSumsStatistic | QueryMeanStatistic)
        for statistic in statistics
    )
