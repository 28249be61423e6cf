"""The evaluator of a `Metrics`, which merges the rows of all processes of `torch.distributed`."""

import contextlib
import copy
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from gpumetrics.api.evaluator import Evaluator
from gpumetrics.api.results import Evaluation
from gpumetrics.backends.dispatch import BackendName, retry_on_device_oom, select_backend
from gpumetrics.engine.model_evaluation import apply_metrics
from gpumetrics.engine.streaming.state import compute_batch_state
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.batch import Batch
from gpumetrics.inputs.labels import ObservedClasses
from gpumetrics.inputs.summary import InputSummary
from gpumetrics.inputs.targets import AllIgnoredError, RawInputs, read_batch
from gpumetrics.inputs.task_inference import infer_task
from gpumetrics.statistics.loss_sums import CustomFunction

# GPUs add floats in no fixed order, so equal rows give values that differ by rounding.
_RELATIVE_TOLERANCE = 1e-9


class SyncOptions(NamedTuple):
    process_group: Any
    device: torch.device | None  # the CUDA device of this process, if it is known
    detects_duplicates: bool


class MergedEvaluation(NamedTuple):
    evaluation: Evaluation
    # The result of counting the rows once, if several processes appear to hold the same ones.
    deduplicated: Evaluation | None = None

    def validate_unambiguous(self, *, values_only: bool) -> None:
        """Raise if the result depends on whether processes hold copies of the same rows.

        With `values_only`, only the metric values must agree, and not the row counts.
        """
        merged, deduplicated = self
        if deduplicated is None or (values_only and _are_values_close(merged, deduplicated)):
            return
        raise InputError(
            "replicated_rows",
            "Each row appears to be in {replica_count} processes, so merging "
            "them would count {merged_row_count:,} rows for {row_count:,}. If every process "
            "has all rows, as after gather_for_metrics or without a distributed sampler, pass "
            "sync_on_compute=False to Metrics. If only some processes share rows, pass a "
            "process_group whose members do not. If the rows are distinct, pass "
            "sync_on_compute=True.",
            replica_count=merged.rows // deduplicated.rows,
            merged_row_count=merged.rows,
            row_count=deduplicated.rows,
        )


def evaluate_across_processes(evaluator: Evaluator, options: SyncOptions) -> MergedEvaluation:
    """Evaluate the rows of all processes in `options.process_group`. Each must call this."""
    evaluators = _gather_evaluators(evaluator, options)
    evaluation = _compute_merged(evaluators)
    distinct = _deduplicate_evaluators(evaluators) if options.detects_duplicates else None
    return MergedEvaluation(evaluation, _compute_merged(distinct) if distinct else None)


def _compute_merged(evaluators: Sequence[Evaluator]) -> Evaluation:
    return functools.reduce(Evaluator.merge, evaluators, evaluators[0].emptied()).compute()


def _gather_evaluators(evaluator: Evaluator, options: SyncOptions) -> list[Evaluator]:
    functions: dict[str, CustomFunction] = {}

    class EvaluatorPickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            """Refer to a custom function by name: every process has it, and it may not pickle."""
            if not isinstance(value, CustomFunction):
                return None
            return functions.setdefault(value.name, value).name

    class EvaluatorUnpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> CustomFunction:
            return functions[name]

    payload: bytes | tuple[int, str]  # the pickle, or the rank and the error message
    local_error = None
    try:
        EvaluatorPickler(buffer := io.BytesIO()).dump(evaluator)
        payload = buffer.getvalue()
    except Exception as error:  # This process must join the collective, or the others block.
        payload, local_error = (distributed.get_rank(), str(error)), error
    payloads: list[Any] = [None] * distributed.get_world_size(options.process_group)
    # With NCCL, all_gather_object sends from the current CUDA device.
    with torch.cuda.device(options.device) if options.device else contextlib.nullcontext():
        distributed.all_gather_object(payloads, payload, options.process_group)
    if failures := [payload for payload in payloads if isinstance(payload, tuple)]:
        rank, cause = failures[0]
        raise InputError(
            "process_failed", "In process {rank}: {cause}", rank=rank, cause=cause
        ) from local_error
    return [EvaluatorUnpickler(io.BytesIO(payload)).load() for payload in payloads]


def _deduplicate_evaluators(evaluators: Sequence[Evaluator]) -> list[Evaluator] | None:
    """Return one evaluator of each set of equal ones, if all sets have the same size above 1.

    Replication copies every row equally often. Sets of unequal sizes are a coincidence.
    """
    compute = functools.cache(Evaluator.compute)

    def are_equal(first: Evaluator, second: Evaluator) -> bool:
        if _get_signature(first) != _get_signature(second):
            return False
        try:
            return _are_evaluations_close(compute(first), compute(second))
        except ValueError:  # Task inference may fail on a shard with few rows.
            return False

    remaining = [evaluator for evaluator in evaluators if evaluator._state.summary is not None]
    distinct, replica_counts = [], set()
    while remaining:
        first, *others = remaining
        remaining = [other for other in others if not are_equal(first, other)]
        if len(remaining) == len(others):
            return None
        distinct.append(first)
        replica_counts.add(len(others) - len(remaining))
    return distinct if len(replica_counts) == 1 else None


def _get_signature(evaluator: Evaluator) -> tuple[Any, ...]:
    """Return properties of the rows that tell most shards apart without evaluating them."""
    summary = evaluator._state.summary
    assert summary is not None
    return summary.row_count, summary.classes, summary.min_score, summary.max_score


def _are_evaluations_close(first: Evaluation, second: Evaluation) -> bool:
    def get_counts(evaluation: Evaluation) -> list[Any]:
        support = (evaluation.per_class or {}).get("support")
        return [counts for counts in (evaluation.confusion_matrix, support) if counts is not None]

    are_counts_close = map(_are_arrays_close, get_counts(first), get_counts(second))
    return _are_values_close(first, second) and all(are_counts_close)


def _are_values_close(first: Evaluation, second: Evaluation) -> bool:
    return _are_arrays_close(list(first.values()), list(second.values()))


def _are_arrays_close(first: Any, second: Any) -> bool:
    return np.shape(first) == np.shape(second) and bool(
        np.allclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True)
    )


class DistributedEvaluator(Evaluator):
    """An `Evaluator` whose `compute` merges all processes.

    A copy or a pickle of it is a base `Evaluator` with the rows of this process.
    """

    # Slots are not in `vars(self)`, which is the state that copies receive.
    __slots__ = ("_cached_result", "_get_sync_options", "_predicted_classes")

    def __init__(
        self, evaluator: Evaluator, get_sync_options: Callable[[], SyncOptions | None]
    ) -> None:
        """Take over the state of `evaluator`. `get_sync_options` returns None to skip merging."""
        vars(self).update(vars(evaluator))
        self._get_sync_options = get_sync_options
        self._clear_caches()

    def _clear_caches(self) -> None:
        self._cached_result: tuple[Hashable, MergedEvaluation] | None = None
        # The distinct predictions, and the row count at which they were complete.
        self._predicted_classes: tuple[frozenset[Any], int] = frozenset(), 0

    def reset(self) -> None:
        """Discard all rows."""
        with self._lock:
            self._clear_caches()
            super().reset()

    def emptied(self) -> Any:
        """Return a base `Evaluator` with the same options and no rows."""
        with self._lock:
            base_evaluator = object.__new__(Evaluator)
            vars(base_evaluator).update(vars(self))
            return base_evaluator.emptied()

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Evaluator,), self.__getstate__()

    def compute(self) -> Evaluation:
        """Return the evaluation of the rows of all processes. Each process must call it."""
        result = self._compute_merged()
        result.validate_unambiguous(values_only=False)
        return copy.deepcopy(result.evaluation)

    def compute_values(self) -> dict[str, float]:
        """Return only the metric values of `compute`."""
        result = self._compute_merged()
        result.validate_unambiguous(values_only=True)
        return dict(result.evaluation)

    def _compute_merged(self) -> MergedEvaluation:
        """Return the cached merged result, so that a repeated call needs no collective."""
        with self._lock:
            options = self._get_sync_options()
            key = self._revision, options and options._replace(device=None)
            if self._cached_result is None or self._cached_result[0] != key:
                if options is None:
                    self._cached_result = key, MergedEvaluation(super().compute())
                else:
                    self._cached_result = key, evaluate_across_processes(self, options)
            return self._cached_result[1]

    def evaluate_batch(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, queries: Any = None
    ) -> dict[str, float] | None:
        """Return the metric values of a batch that has been added, or None if it has no weight.

        The task is inferred from all rows so far, since one batch may lack a class.
        """
        with self._lock:
            self._flush_pending()
            if not self._state.settings.needs_queries:
                inputs = RawInputs(y_true, y_score, sample_weight)
                return self._evaluate_under_current_task(inputs, backend=self._backend)
        evaluator = self.emptied()
        evaluator.update(y_true, y_score, sample_weight, queries=queries)
        return dict(evaluator.compute()) if evaluator._has_positive_weight() else None

    @retry_on_device_oom
    def _evaluate_under_current_task(
        self, inputs: RawInputs, *, backend: BackendName | None
    ) -> dict[str, float] | None:
        summary = self._state.summary
        if summary is None or not len(inputs.y_true):
            return None
        settings = replace(self._state.settings, curves=False, max_thresholds=None)
        with select_backend(backend, inputs.predictions, inputs.y_true, inputs.weights) as selected:
            try:
                batch, _ = read_batch(selected, inputs, settings.options, copy=False)
            except AllIgnoredError:
                return None
            if not InputSummary.from_batch(batch, settings.options).has_positive_weight:
                return None
            find_predicted = functools.cache(lambda: self._find_predicted_classes(summary, batch))
            task = infer_task(
                summary, settings.options, find_predicted, self._state.count_label_pairs
            )
            return apply_metrics(*compute_batch_state(batch, summary, task, settings)).values

    def _find_predicted_classes(self, summary: InputSummary, last_batch: Batch) -> ObservedClasses:
        """Return the distinct predictions, scanning only `last_batch` if it alone is new."""
        classes, row_count = self._predicted_classes
        if row_count + len(last_batch.true_labels.values) == summary.row_count:
            classes = classes.union(last_batch.predicted_labels.classes)
        else:
            classes = self._state.find_predicted_classes()
        self._predicted_classes = classes, summary.row_count
        return ObservedClasses(summary.name, sorted(classes))
