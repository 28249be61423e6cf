"""The immutable state of an `Evaluator`, and the validation of each batch against it.

`evaluate` infers the task from all rows at once, but the task of a stream can change: predictions
look like labels until a fraction arrives, and like probabilities until a logit does. So the state
accumulates the statistics of every candidate task, and the inference of `evaluate` selects one at
the end. A batch that leaves no candidate is rejected.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import MAX_ROWS, RankingFields
from gpumetrics.backends.sorted_runs import RunTable
from gpumetrics.engine.executor import create_all_ignored_error
from gpumetrics.engine.planning import EvaluationSettings, StatisticsPlan
from gpumetrics.engine.streaming import buffers
from gpumetrics.engine.streaming.buffers import BatchBuffer, QueryBatch, SharedList
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.class_mapping import infer_classes_from_names, match_exact_names
from gpumetrics.inputs.data_frames import normalize_name
from gpumetrics.inputs.labels import LOW_PADDING_LABELS, validate_no_low_padding
from gpumetrics.inputs.summary import InputSummary, TaskOptions
from gpumetrics.inputs.targets import Shape, infer_class_axis
from gpumetrics.inputs.task_batch import TaskBatch
from gpumetrics.inputs.task_inference import (
    Task,
    infer_score_columns,
    infer_task,
    validate_predicted_labels,
)
from gpumetrics.metrics.registry import MetricDefinition
from gpumetrics.statistics.base import (
    ModelStatistics,
    Statistic,
    StatisticMap,
    deduplicate_statistics,
)
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic, LabelPairTable
from gpumetrics.statistics.rank_sums import RankingSumsStatistic, RankStatistic
from gpumetrics.statistics.row_grouping import ALL_ROWS
from gpumetrics.utils.formatting import format_list

# Listing the distinct scores of this many rows takes about half a gigabyte.
_MAX_ROWS_PER_REDUCTION = 1 << 23

type Accumulators = dict[Hashable, StatisticMap[Any]]
"""For each candidate task's encoding, the accumulator of each statistic."""


def list_candidate_tasks(
    summary: InputSummary, settings: EvaluationSettings
) -> list[tuple[Task, list[Statistic[Any]]]]:
    """Return each task over scores that later rows could still lead to, with its statistics.

    If there is none, raise the error that the current rows cause.
    """
    candidates: dict[Hashable, tuple[Task, list[Statistic[Any]]]] = {}
    errors = []
    for continuation in summary.iterate_continuations():
        try:
            task = infer_task(continuation, settings.options)
            statistics = settings.plan_statistics(task, summary.name).overall_statistics
        except ValueError as error:
            errors.append(error)
        else:
            task, earlier_statistics = candidates.get(task.statistics_key, (task, []))
            candidates[task.statistics_key] = (
                task,
                deduplicate_statistics([*earlier_statistics, *statistics]),
            )
    if not candidates:
        raise errors[0]
    return list(candidates.values())


def validate_summary(
    summary: InputSummary, previous: InputSummary | None, settings: EvaluationSettings
) -> bool:
    """Raise if no later rows could make `summary` valid.

    Return whether it differs from `previous` in any property that validation depends on.
    """
    if previous is not None and _get_validation_key(previous) == _get_validation_key(summary):
        return False
    options, classes = settings.options, summary.classes
    is_named = (
        options.labels
        or not classes
        or infer_classes_from_names(sorted(classes), summary.score_column_names, "")
    )
    if not is_named:
        validate_no_low_padding(summary.true_classes)
    if not summary.may_be_labels:
        if _are_classes_column_indices(summary) or not may_gain_classes(summary, options):
            list_candidate_tasks(summary, settings)
        elif summary.column_count > 2:  # The task is multiclass for any set of classes.
            indexed = summary._replace(
                classes=frozenset([0]), score_column_names=None, categories=None
            )
            list_candidate_tasks(indexed, settings)
    elif len(classes) > 2:
        # Later rows decide whether a label is padding, so these classes count as listed.
        listed_options = options._replace(
            labels=options.labels or sorted(classes), label_set=classes
        )
        settings.plan_statistics(
            infer_task(summary, listed_options, lambda: summary.true_classes), summary.name
        )
    return True


def validate_batch(batch: Batch, summary: InputSummary, settings: EvaluationSettings) -> None:
    """Raise if the predictions of `batch` are invalid regardless of the other batches."""
    options = settings.options
    are_labels = summary.may_be_labels and (
        summary.has_text_predictions or len(summary.classes) > 2 or options.task == "multiclass"
    )
    if are_labels and (options.labels or summary.has_text_predictions != summary.has_text_labels):
        validate_predicted_labels(summary, options, batch.predicted_labels)
    if not are_labels and not options.from_logits:
        metric_thresholds = (
            s.threshold
            for m in settings.metrics
            for s in m.statistics
            if type(s) is ConfusionCountsStatistic
        )
        option_thresholds = (
            options.threshold if isinstance(options.threshold, tuple) else [options.threshold]
        )
        for threshold in {*option_thresholds, *metric_thresholds}:
            if threshold is not None:
                batch.scores.compute_threshold_bits(
                    threshold
                )  # Raises if the dtype cannot represent it.


def may_gain_classes(summary: InputSummary, options: TaskOptions) -> bool:
    """Return whether classes in later batches could change the column-to-class mapping."""
    return (
        0 < len(summary.classes) < summary.column_count
        and options.labels is None
        and not (0 in summary.classes and _are_classes_column_indices(summary))
        # A partial match of a column name does not determine the label of an unseen class.
        and not match_exact_names(sorted(summary.classes), summary.score_column_names, summary.name)
    )


def _are_classes_column_indices(summary: InputSummary) -> bool:
    """Return whether the classes are valid column indices. With two columns it is ambiguous."""
    are_numbers = summary.column_count > 2 and summary.label_format == "numbers"
    return are_numbers and 0 <= min(summary.classes) <= max(summary.classes) < summary.column_count


def _get_validation_key(summary: InputSummary) -> tuple[Any, ...]:
    """Return the properties of `summary` that determine the outcome of `validate_summary`."""
    class_count = (
        min(len(summary.classes), 3) if summary.column_count == 1 else len(summary.classes)
    )
    properties = (
        summary.is_integral,
        summary.is_in_unit_interval,
        not summary.row_sum_error,
        not summary.one_hot_error,
    )
    return class_count, summary.classes.isdisjoint(LOW_PADDING_LABELS), *properties


class QuantizationEffects(NamedTuple):
    """The metrics that `max_thresholds` made approximate, and bounds on their exact values."""

    approximate: list[str]
    bounds: dict[str, tuple[float, float]]


def compute_quantization_effects(
    state: ModelStatistics, metrics: list[MetricDefinition], tables: StatisticMap[list[RunTable]]
) -> QuantizationEffects:
    """Return which `metrics` use quantized scores, with bounds for the Mann-Whitney U ones."""
    result = QuantizationEffects([], {})
    for metric in metrics:
        statistic = metric.statistics[0].specialize_for_task(state.task)
        if not isinstance(statistic, RankStatistic):
            continue
        if any(table.is_quantized for table in tables[statistic]):
            result.approximate.append(metric.name)
        if (
            not isinstance(statistic, RankingSumsStatistic)
            or statistic.ranking_fields is not RankingFields.U_STATISTIC
        ):
            continue
        # A pair within one quantization bin counts as a tie, but may be in either order.
        ranking_sums, bounds = state.statistics[statistic], []
        tied_pairs = [
            [table.ranges[0][0].count_tied_pairs() * table.is_quantized]
            for table in tables[statistic]
        ]
        doubled_u, uncertain_pairs = (
            ranking_sums.twice_u_statistic,
            np.array(tied_pairs, ranking_sums.twice_u_statistic.dtype),
        )
        rounding = (
            1e-12 * ranking_sums.positives * ranking_sums.negatives
            if doubled_u.dtype.kind == "f"
            else 0
        )
        for doubled_u_bound in (
            np.maximum(doubled_u - uncertain_pairs - rounding, 0),
            doubled_u + uncertain_pairs + rounding,
        ):
            bound_sums = ranking_sums._replace(twice_u_statistic=doubled_u_bound)
            bound_statistics = StatisticMap([(statistic, bound_sums)])
            bounds.append(metric.compute_values(state.task, bound_statistics).mean.item())
        result.bounds[metric.name] = bounds[0], bounds[1]
    return result


class EvaluatorState(NamedTuple):
    """All rows of an `Evaluator`, buffered or reduced.

    It is replaced by a single assignment, so an error or an interrupt cannot leave it inconsistent.
    """

    settings: EvaluationSettings
    buffer: BatchBuffer
    summary: InputSummary | None = None
    # The rows that were flushed from the buffer. At most one of these two fields is set.
    label_pairs: LabelPairTable | None = None
    accumulators: Accumulators | None = None
    column_classes: list[Any] | None = None  # as assumed by the accumulators
    used_cuda: bool = False
    # For metrics over queries, all rows are stored here.
    query_batches: SharedList[QueryBatch] = SharedList()
    has_ignored_batch: bool = False  # whether every label of some batch was `ignore_index`

    def with_query_mode(self, *, has_queries: bool) -> "EvaluatorState":
        """Return the state for a batch with or without queries. All must match the first batch."""
        if self.summary is None:
            return self._replace(
                settings=self.settings.resolve_query_metrics(has_queries=has_queries)
            )
        if has_queries != self.settings.options.has_queries:
            raise InputError(
                "inconsistent_queries",
                "The new rows have {received}, but the first batch had {expected}. Either all "
                "batches have queries, or none does.",
                received="queries" if has_queries else "queries=None",
                expected="queries=None" if has_queries else "queries",
            )
        return self

    def with_options(self, options: TaskOptions) -> "EvaluatorState":
        return self._replace(settings=replace(self.settings, options=options))

    def with_class_axis(self, label_shape: Shape, score_shape: Shape) -> "EvaluatorState":
        """Store the class axis that these shapes imply, since a later shape may be ambiguous."""
        options = self.settings.options
        if options.class_axis is not None or not 1 < len(label_shape) == len(score_shape) - 1:
            return self
        class_axis = infer_class_axis(label_shape, score_shape, None, "y_score")
        return self.with_options(options._replace(class_axis=class_axis))

    def with_batch(self, batch: Batch, queries: Any = None) -> "EvaluatorState":
        """Validate `batch` against the earlier rows, and return the state that includes it."""
        first_row = 0 if self.summary is None else self.summary.row_count
        summary = self._merge_summary(
            InputSummary.from_batch(batch, self.settings.options, first_row), None
        )
        validate_batch(batch, summary, self.settings)
        used_cuda = self.used_cuda or batch.backend.name == "cuda"
        if self.settings.needs_queries:
            if summary.column_count > 1:
                raise InputError(
                    "multi_column_query_scores",
                    "In batches, metrics over queries take one column of scores, but {@y_score} "
                    "has {column_count:,}. Pass one column, or use evaluate.",
                    column_count=summary.column_count,
                )
            query_batches = self.query_batches.with_items(QueryBatch.from_batch(batch, queries))
            return self._replace(query_batches=query_batches, summary=summary, used_cuda=used_cuda)
        added = self._replace(
            buffer=self.buffer.with_batch(replace(batch, grades=None) if batch.grades else batch),
            summary=summary,
            used_cuda=used_cuda,
        )
        return added._resize_or_flush(summary)

    def merge_with(self, other: "EvaluatorState") -> "EvaluatorState":
        if other.summary is None:
            return self._replace(has_ignored_batch=True) if other.has_ignored_batch else self
        self = self.with_query_mode(has_queries=other.settings.options.has_queries)
        summary = self._merge_summary(other.summary, other.column_classes)
        pairs = [table for table in (self.label_pairs, other.label_pairs) if table is not None]
        merged = self._replace(
            buffer=functools.reduce(BatchBuffer.with_batch, other.buffer.batches, self.buffer),
            summary=summary,
            label_pairs=LabelPairTable.from_chunks(pairs, summary.name) if pairs else None,
            accumulators=_merge_accumulators(self.accumulators, other.accumulators),
            column_classes=self.column_classes or other.column_classes,
            used_cuda=self.used_cuda or other.used_cuda,
            query_batches=self.query_batches.with_items(*other.query_batches.items),
        )
        return merged._resize_or_flush(summary)

    @property
    def can_be_reduced(self) -> bool:
        """Whether the column-to-class mapping is final, or the buffer is too large to wait."""
        if (summary := self.summary) is None or self.query_batches:
            return False
        is_quantized = self.settings.max_thresholds is not None
        max_buffered_elements = (
            buffers.MAX_QUANTIZED_CAPACITY if is_quantized else buffers.MAX_CAPACITY
        )
        exceeds_limit = summary.row_count * summary.column_count > max_buffered_elements
        return exceeds_limit or not may_gain_classes(summary, self.settings.options)

    @property
    def prefers_single_sort(self) -> bool:
        """Whether all rows are still buffered, so that a single sort is the fastest method."""
        is_all_buffered = (
            self.label_pairs is None
            and self.accumulators is None
            and len(self.buffer.group_compatible_batches()) == 1
        )
        return (
            is_all_buffered and self.settings.needs_ranking and self.settings.max_thresholds is None
        )

    def flush_buffer(self) -> "EvaluatorState":
        """Return the state with the buffered batches reduced to label pairs or accumulators."""
        summary, pairs, accumulators = self.summary, self.label_pairs, self.accumulators
        assert summary is not None
        batches = self.buffer.concatenate_batches(_MAX_ROWS_PER_REDUCTION)
        while summary.may_be_labels and (batch := next(batches, None)):
            with batch.backend:
                batch_pairs = LabelPairTable.from_batch(batch)
            pairs = (
                batch_pairs
                if pairs is None
                else LabelPairTable.from_chunks([pairs, batch_pairs], summary.name)
            )
            may_be_binary = len(summary.classes) <= 2 and self.settings.options.task != "multiclass"
            if may_be_binary and pairs.exceeds_label_limit:
                summary = summary._replace(is_integral=False)
        if not summary.may_be_labels:
            tasks = list_candidate_tasks(summary, self.settings)
            for batch in itertools.chain([pairs.to_batch(summary.name)] if pairs else [], batches):
                accumulators = _merge_accumulators(accumulators, _create_accumulators(batch, tasks))
            pairs = None
        flushed = self._replace(
            buffer=self.buffer.drop_batches(), label_pairs=pairs, accumulators=accumulators
        )
        return flushed._replace(summary=summary, column_classes=self._infer_column_classes(summary))

    def finalize_statistics(
        self,
    ) -> tuple[ModelStatistics, StatisticsPlan, StatisticMap[list[RunTable]]]:
        """Return the statistics of all rows, their plan, and the score tables of the rankings."""
        if (summary := self.summary) is None:
            if self.has_ignored_batch:
                raise create_all_ignored_error(self.settings.options.ignore_index)
            raise InputError(
                "empty_evaluator",
                "The evaluator has no rows. Call update() with a non-empty batch.",
            )
        summary.validate_total_weight()
        options = self.settings.options
        if self.prefers_single_sort:
            (batch,) = self.buffer.concatenate_batches(MAX_ROWS)
            with batch.backend:
                task = infer_task(
                    summary,
                    options,
                    lambda: batch.predicted_labels,
                    lambda: LabelPairTable.from_batch(batch),
                )
                return *compute_batch_state(batch, summary, task, self.settings), StatisticMap()

        flushed = self.flush_buffer()
        summary = flushed.summary or summary
        pair_batch = (
            None if flushed.label_pairs is None else flushed.label_pairs.to_batch(summary.name)
        )
        if pair_batch is None:
            task = infer_task(summary, options)
        else:
            task = infer_task(
                summary,
                options,
                lambda: pair_batch.predicted_labels,
                lambda: LabelPairTable.from_batch(pair_batch),
            )
        plan = self.settings.plan_statistics(task, summary.name)
        accumulators = (
            _create_accumulators(pair_batch, [(task, plan.overall_statistics)])
            if pair_batch
            else flushed.accumulators
        )
        assert accumulators is not None
        items = [
            (s, accumulators[task.statistics_key][s.accumulated_statistic])
            for s in plan.overall_statistics
        ]
        statistics = StatisticMap(
            (s, s.finalize_accumulator(accumulator)) for s, accumulator in items
        )
        tables = StatisticMap(item for item in items if isinstance(item[0], RankStatistic))
        return ModelStatistics(summary, task, "cpu", statistics), plan, tables

    def find_predicted_classes(self) -> frozenset[Any]:
        """Return the distinct predictions of all rows. The predictions must be labels."""
        classes = set(
            ()
            if self.label_pairs is None
            else np.unique(self.label_pairs.predicted_labels).tolist()
        )
        for batch in self.buffer.batches:
            with batch.backend:
                classes.update(batch.predicted_labels.classes)
        return frozenset(classes)

    def count_label_pairs(self) -> LabelPairTable:
        """Return the contingency table of all rows. The predictions must be labels."""
        assert self.summary is not None
        tables = [] if self.label_pairs is None else [self.label_pairs]
        for batch in self.buffer.concatenate_batches(_MAX_ROWS_PER_REDUCTION):
            with batch.backend:
                tables.append(LabelPairTable.from_batch(batch))
        return LabelPairTable.from_chunks(tables, self.summary.name)

    def compact_tables(self, *, fully: bool) -> None:
        """Merge the sorted runs in place, which changes no result.

        Call it only after the previous state, which shares the runs, has been discarded.
        """
        for table in self._iterate_tables():
            table.compact_runs(fully=fully)

    def _iterate_tables(self) -> Iterator[RunTable]:
        for accumulators in (self.accumulators or {}).values():
            for statistic, accumulator in accumulators.items():
                yield from accumulator if isinstance(statistic, RankStatistic) else ()

    def _resize_or_flush(self, summary: InputSummary) -> "EvaluatorState":
        """Return the state after growing a full buffer, or flushing it if it is still full."""
        if not (self.buffer.is_full and self.can_be_reduced):
            return self
        runs = (run for table in self._iterate_tables() for runs in table.ranges for run in runs)
        stored_score_count = sum(len(run.scores) for run in runs) + (
            len(self.label_pairs.weighted_counts) if self.label_pairs else 0
        )
        needs_ranking, is_quantized = (
            self.settings.needs_ranking,
            self.settings.max_thresholds is not None,
        )
        resized = self._replace(
            buffer=self.buffer.adjust_capacity(
                stored_score_count, needs_ranking=needs_ranking, is_quantized=is_quantized
            )
        )
        return resized.flush_buffer() if resized.buffer.is_full else resized

    def _infer_column_classes(self, summary: InputSummary) -> list[Any] | None:
        columns = infer_score_columns(summary, self.settings.options)
        return None if columns is None else columns.classes

    def _merge_summary(
        self, other_summary: InputSummary, other_classes: list[Any] | None
    ) -> InputSummary:
        """Return the validated merge of the input summary with `other_summary`."""
        summary = other_summary if self.summary is None else self.summary.merge_with(other_summary)
        if validate_summary(summary, self.summary, self.settings) or other_classes:
            for assumed in filter(None, [self.column_classes, other_classes]):
                current = self._infer_column_classes(summary) or []
                if assumed != current and list(map(normalize_name, assumed)) != list(
                    map(normalize_name, current)
                ):
                    raise InputError(
                        "column_mapping_changed",
                        "Earlier batches read the columns as the classes {classes}, which these "
                        "rows contradict. Pass {@labels}, with the class of each column.",
                        classes=format_list(assumed),
                    )
        return summary


def compute_batch_state(
    batch: Batch, summary: InputSummary, task: Task, settings: EvaluationSettings
) -> tuple[ModelStatistics, StatisticsPlan]:
    """Compute the statistics of `batch` under `task`. The batch's backend must be entered."""
    plan, task_batch = settings.plan_statistics(task, summary.name), TaskBatch(batch, task)
    statistics = StatisticMap(
        (s, s.compute_value(task_batch, ALL_ROWS)) for s in plan.overall_statistics
    )
    return ModelStatistics(summary, task, batch.backend.name, statistics), plan


def _create_accumulators(
    batch: Batch, tasks: list[tuple[Task, list[Statistic[Any]]]]
) -> Accumulators:
    accumulators: Accumulators = {}
    with batch.backend:
        for task, statistics in tasks:
            task_batch = TaskBatch(batch, task)
            stored = deduplicate_statistics(
                statistic.accumulated_statistic for statistic in statistics
            )
            accumulators[task.statistics_key] = StatisticMap(
                (s, s.create_accumulator(task_batch, ALL_ROWS)) for s in stored
            )
    return accumulators


def _merge_accumulators(
    first: Accumulators | None, second: Accumulators | None
) -> Accumulators | None:
    """Merge the accumulators in both mappings. The others belong to tasks that are now excluded."""
    if first is None or second is None:
        return first or second
    return {
        encoding: StatisticMap(
            (statistic, statistic.merge_accumulators(accumulator, second[encoding][statistic]))
            for statistic, accumulator in accumulators.items()
            if statistic in second[encoding]
        )
        for encoding, accumulators in first.items()
        if encoding in second
    }
