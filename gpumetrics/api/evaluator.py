"""`Evaluator`, the streaming form of `evaluate`."""

import copy
import functools
import threading
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any, Concatenate, Self

from gpumetrics import version
from gpumetrics.api.evaluate import build_evaluation, build_single_model_settings, evaluate_inputs
from gpumetrics.api.results import Evaluation
from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.dispatch import (
    BackendName,
    resolve_backend_name,
    retry_on_device_oom,
    select_backend,
)
from gpumetrics.backends.protocol import Backend
from gpumetrics.engine.model_evaluation import apply_metrics
from gpumetrics.engine.streaming import buffers
from gpumetrics.engine.streaming.buffers import (
    BatchBuffer,
    PendingBatches,
    PendingQueue,
    can_defer,
    concatenate_query_batches,
)
from gpumetrics.engine.streaming.function_equality import has_same_definition
from gpumetrics.engine.streaming.state import EvaluatorState, compute_quantization_effects
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import is_dask
from gpumetrics.inputs.logits import LogitSummary
from gpumetrics.inputs.options import WeightType, validate_count
from gpumetrics.inputs.summary import TaskName, TaskOptions
from gpumetrics.inputs.targets import AllIgnoredError, RawInputs, get_shape, read_batch
from gpumetrics.public_types import ArrayLike, Label, LabelList, MetricNames, ThresholdLike
from gpumetrics.utils.formatting import format_count


def _with_lock[Instance: "Evaluator", **Arguments, Result](
    method: Callable[Concatenate[Instance, Arguments], Result],
) -> Callable[Concatenate[Instance, Arguments], Result]:
    """Make `method` hold its evaluator's lock."""

    @functools.wraps(method)
    def locked_method(
        self: Instance, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        with self._lock:
            return method(self, *args, **kwargs)

    return locked_method


class Evaluator:
    """Accumulates batches of rows, and computes what `evaluate` would return for all of them.

    Its memory grows with the number of distinct scores. Each method is atomic: after an error or
    Ctrl-C, the state is that from before or after the call. A pickle holds host data, and is for
    transport within one version of gpumetrics. It is thread-safe: each method holds a lock.

    Parameters
    ----------
    metrics, threshold, pos_label, labels, task
        As in `evaluate`.
    max_thresholds : int, optional
        The maximum number of distinct scores to store per column. Above it, scores are quantized,
        which bounds the memory and makes the ranking metrics approximate.
    curves, from_logits, ignore_index, class_axis, weight_type, backend
        As in `evaluate`.
    defer_checks : bool, default False
        Whether `update` defers the validation of arrays and tensors, so as not to wait for the GPU.
        An invalid value then raises at a later call, which names its batch and drops only that one.

    Examples
    --------
    >>> evaluator = Evaluator("roc_auc")
    >>> evaluator.update([0, 1], [0.1, 0.2])
    >>> evaluator.update([0, 1], [0.7, 0.8])
    >>> evaluator.compute()["roc_auc"]
    0.75
    """

    def __init__(
        self,
        metrics: MetricNames | None = None,
        threshold: ThresholdLike | None = None,
        pos_label: Label | None = None,
        labels: LabelList | None = None,
        task: TaskName | None = None,
        max_thresholds: int | None = None,
        *,
        curves: bool = True,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        weight_type: WeightType | None = None,
        defer_checks: bool = False,
        backend: BackendName | None = None,
    ) -> None:
        options = TaskOptions.from_arguments(threshold, pos_label, labels, task)
        options = options.with_tensor_options(from_logits, ignore_index, class_axis)
        if max_thresholds is not None:
            validate_count("max_thresholds", max_thresholds, 2)
        resolve_backend_name(backend)
        self._backend, self._defer_checks = backend, defer_checks
        settings = build_single_model_settings(metrics, options, curves, max_thresholds)
        self._settings = settings.with_weight_type(weight_type)
        self._lock = threading.RLock()
        self._revision = 0  # Each call that may change the rows increments it.
        self.reset()

    @_with_lock
    def reset(self) -> None:
        """Discard all rows."""
        self._revision += 1
        self._state, self._pending = (
            EvaluatorState(self._settings, BatchBuffer.create_empty()),
            PendingQueue(),
        )
        self._batch_count = 0

    @_with_lock
    def emptied(self) -> Self:
        """Return a new evaluator with the same options and no rows.

        Returns
        -------
        Evaluator
        """
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._lock = threading.RLock()
        other.reset()
        inferred = self._state.settings.options
        options = other._state.settings.options._replace(
            class_axis=inferred.class_axis,
            matrix_elements_are_rows=inferred.matrix_elements_are_rows,
        )
        other._state = other._state.with_options(options)
        return other

    @_with_lock
    def update(
        self,
        y_true: ArrayLike,
        y_score: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        queries: ArrayLike | None = None,
    ) -> None:
        """Validate a batch and add a copy of it. A rejected batch leaves the state unchanged.

        Parameters
        ----------
        y_true, y_score, sample_weight
            As in `evaluate`. All batches need the same columns, and one may be empty.
        queries : array-like of shape (n_rows,), optional
            As in `evaluate`. A query may span batches, so metrics over queries keep all the rows.
        """
        if sample_weight is not None:  # Per-query top-K metrics select by row count.
            settings = (
                self._settings
                if queries is None
                else self._settings.resolve_query_metrics(has_queries=True)
            )
            settings.validate_sample_weight(sample_weight)
        inputs = RawInputs(y_true, y_score, sample_weight)
        arguments = inputs[: 2 if sample_weight is None else 3]
        self._batch_count += 1
        self._revision += 1
        if not is_dask(*arguments) and all(map(_is_empty, arguments)):
            return
        is_deferred = self._defer_checks and queries is None and can_defer(inputs)
        if self._pending.entries and not (
            is_deferred and self._pending.byte_count < buffers.MAX_PENDING_BYTES
        ):
            self._flush_pending()
        if is_deferred:
            self._defer_batch(inputs, backend=self._backend)
        else:
            self._update_state(
                functools.partial(_add_batch, inputs, queries), backend=self._backend
            )

    @retry_on_device_oom
    def _defer_batch(self, inputs: RawInputs, *, backend: BackendName | None) -> None:
        state = _configure_for_batch(self._state, inputs, None)
        with select_backend(
            backend, inputs.predictions, inputs.y_true, inputs.weights
        ) as selected_backend:
            self._pending.append_batch(
                selected_backend, inputs, state.settings.options, self._batch_count - 1
            )
        self._state = state

    def _flush_pending(self) -> None:
        """Validate and add the pending batches. Raise after all valid ones have been added."""
        entries, errors = self._pending.entries, []
        while entries:
            state = self._state
            try:
                state = self._add_pending(state, entries[0], None, backend=self._backend)
            except ValueError:
                for batch_index, inputs in entries[0].iterate_batches():
                    try:
                        state = self._add_pending(state, entries[0], inputs, backend=self._backend)
                    except ValueError as error:
                        errors.append(
                            (
                                batch_index,
                                error.message if isinstance(error, InputError) else str(error),
                            )
                        )
            self._state, entries[:] = state, entries[1:]
        self._pending.byte_count = 0
        self._state.compact_tables(fully=False)
        if errors:
            raise _create_dropped_batch_error(*errors[0], later_count=len(errors) - 1)

    @retry_on_device_oom
    def _add_pending(
        self,
        state: EvaluatorState,
        pending: PendingBatches,
        single_batch: RawInputs | None,
        *,
        backend: BackendName | None,
    ) -> EvaluatorState:
        """Return `state` with `single_batch` added, or with all of `pending` if that is None."""
        if backend == "cpu":
            state = state._replace(buffer=state.buffer.move_to_host())
        with (
            CpuBackend() if backend == "cpu" else pending.backend as selected_backend,
            pending.backend,
        ):
            inputs = single_batch or pending.concatenate_inputs()
            if isinstance(inputs.predictions, LogitSummary):
                inputs = inputs._replace(
                    predictions=inputs.predictions.to_backend(selected_backend)
                )
            return _add_batch_on_backend(selected_backend, state, inputs, None, copy=False)

    def merge(self, other: "Evaluator") -> Self:
        """Add the rows of another evaluator, which is not modified.

        Parameters
        ----------
        other : Evaluator
            An evaluator with the same options, whose custom metrics have the same functions.

        Returns
        -------
        Evaluator
            This one.
        """
        if not isinstance(other, Evaluator):
            raise TypeError(f"Only an Evaluator can be merged, not {type(other).__name__}.")
        self._validate_same_options(other)
        # The fixed order prevents a deadlock between a.merge(b) and b.merge(a).
        first_lock, second_lock = sorted([self._lock, other._lock], key=id)
        with first_lock, second_lock:
            self._revision += 1
            self._flush_pending()
            other._flush_pending()
            self._update_state(
                lambda state, _: state.merge_with(other._state), backend=self._backend
            )
        return self

    @_with_lock
    def compute(self) -> Evaluation:
        """Compute the metrics of all rows so far. More rows may follow.

        Returns
        -------
        Evaluation
            What `evaluate` would return.
        """
        self._flush_pending()
        if self._state.can_be_reduced and not self._state.prefers_single_sort:
            self._update_state(lambda state, _: state.flush_buffer(), backend=self._backend)
        return self._compute_evaluation(backend=self._backend)

    def _has_positive_weight(self) -> bool:
        self._flush_pending()
        return self._state.summary is not None and self._state.summary.has_positive_weight

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    @_with_lock
    def __getstate__(self) -> dict[str, Any]:
        """Return a snapshot, which is serialized after the lock is released."""
        self._flush_pending()
        if self._state.can_be_reduced:
            self._update_state(lambda state, _: state.flush_buffer(), backend=self._backend)
        self._state.compact_tables(fully=True)
        on_host = self._state._replace(buffer=self._state.buffer.move_to_host())
        snapshot = object.__new__(Evaluator)
        vars(snapshot).update(vars(self))
        del snapshot._lock
        snapshot._state, snapshot._pending = on_host, PendingQueue()
        return vars(snapshot) | {"version": version.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (pickled_by := state.pop("version", None)) != version.VERSION:
            raise InputError(
                "pickle_version_mismatch",
                "Only gpumetrics {version}, which pickled this Evaluator, can read it.",
                version=pickled_by,
            )
        vars(self).update(state)
        self._lock = threading.RLock()

    def _validate_same_options(self, other: "Evaluator") -> None:
        other_options = other._get_options()
        for name, value in self._get_options().items():
            if value != other_options[name]:
                raise InputError(
                    "evaluator_option_mismatch",
                    "The evaluators differ in {argument}: {value!r} and {other_value!r}.",
                    argument=name,
                    value=value,
                    other_value=other_options[name],
                )
        for metric, other_metric in zip(
            self._settings.metrics, other._settings.metrics, strict=True
        ):
            if not has_same_definition(metric, other_metric):
                raise InputError(
                    "custom_metric_mismatch",
                    "The evaluators differ in the function or the threshold of the custom metric "
                    "{metric!r}. Create both evaluators with the same Metric.",
                    metric=metric.name,
                )

    def _get_options(self) -> dict[str, Any]:
        settings = self._settings
        metric_names = (
            tuple(metric.name for metric in settings.metrics)
            if settings.are_metrics_explicit
            else None
        )
        other_options = {
            "curves": settings.curves,
            "max_thresholds": settings.max_thresholds,
            "weight_type": settings.weight_type,
        }
        return {"metrics": metric_names, **settings.options._asdict(), **other_options}

    @retry_on_device_oom
    def _update_state(
        self,
        transition: Callable[[EvaluatorState, BackendName | None], EvaluatorState],
        *,
        backend: BackendName | None,
    ) -> None:
        """Replace the state with `transition(state, backend)`, and compact any new sorted runs."""
        new_state = transition(self._get_state_for(backend), backend)
        has_new_runs, self._state = (
            new_state.accumulators is not self._state.accumulators,
            new_state,
        )
        if has_new_runs:
            self._state.compact_tables(fully=False)

    @retry_on_device_oom
    def _compute_evaluation(self, *, backend: BackendName | None) -> Evaluation:
        state = self._get_state_for(backend)
        if state.query_batches:
            backend_choice = "cuda" if state.used_cuda and backend != "cpu" else backend
            flat_options = state.settings.options._replace(ignore_index=None, class_axis=None)
            return build_evaluation(
                evaluate_inputs(
                    replace(state.settings, options=flat_options),
                    backend_choice,
                    *concatenate_query_batches(state.query_batches.items),
                )
            )
        statistics_state, plan, tables = state.finalize_statistics()
        result = build_evaluation(apply_metrics(statistics_state, plan))
        result.backend = "cuda" if state.used_cuda else "cpu"
        if (max_thresholds := state.settings.max_thresholds) is not None:
            result.approximate, result.bounds = compute_quantization_effects(
                statistics_state, plan.metrics, tables
            )
        if result.approximate:
            result.notes.append(
                f"Scores were pooled into at most {max_thresholds:,} thresholds, so the curves "
                f"and these metrics are approximate: {', '.join(result.approximate)}."
            )
        return result

    def _get_state_for(self, backend: BackendName | None) -> EvaluatorState:
        """Return the state, with its buffer on the host if `backend` is the CPU fallback."""
        if backend != self._backend:  # The GPU has run out of memory.
            self._state = self._state._replace(buffer=self._state.buffer.move_to_host())
        return self._state


def _create_dropped_batch_error(batch_index: int, cause: str, later_count: int) -> InputError:
    template = "In batch {batch_index:,}, which is left out: {cause}"
    if later_count:
        template += " Also left out: {later_batches}."
    return InputError(
        "invalid_deferred_batch",
        template,
        batch_index=batch_index,
        cause=cause,
        later_batches=format_count(later_count, "later bad one"),
    )


def _configure_for_batch(state: EvaluatorState, inputs: RawInputs, queries: Any) -> EvaluatorState:
    """Return `state` with the query mode and the class axis that this batch implies."""
    state = state.with_query_mode(has_queries=queries is not None)
    is_flat = getattr(inputs.predictions, "ndim", 3) <= 2
    return state if is_flat else state.with_class_axis(*map(get_shape, inputs[:2]))


def _add_batch(
    inputs: RawInputs, queries: Any, state: EvaluatorState, backend: BackendName | None
) -> EvaluatorState:
    state = _configure_for_batch(state, inputs, queries)
    with select_backend(
        backend, inputs.predictions, inputs.y_true, inputs.weights
    ) as selected_backend:
        return _add_batch_on_backend(selected_backend, state, inputs, queries, copy=True)


def _add_batch_on_backend(
    backend: Backend, state: EvaluatorState, inputs: RawInputs, queries: Any, *, copy: bool
) -> EvaluatorState:
    try:
        batch, targets = read_batch(backend, inputs, state.settings.options, copy=copy)
    except AllIgnoredError:
        return state._replace(has_ignored_batch=True)
    if targets.has_flattened_matrix and not state.settings.options.matrix_elements_are_rows:
        if state.summary is not None and state.summary.label_format == "a matrix":
            raise InputError(
                "label_matrix_after_multilabel",
                "{@y_true} has a class label in each element of a matrix, but earlier batches held "
                "only 0 and 1 and were read as multilabel. If each element is a class label, pass "
                "task='multiclass'.",
            )
        state = state.with_options(state.settings.options._replace(matrix_elements_are_rows=True))
    return state.with_batch(
        batch, None if queries is None else targets.load_groups("queries", queries)
    )


def _is_empty(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(value, Sized) and not len(value) if shape is None else shape[:1] == (0,)
