"""Evaluation of all models of a comparison, in memory-bounded batches, and their ranking."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpumetrics.engine.executor import Executor, ModelData
from gpumetrics.engine.model_evaluation import ModelResult, evaluate_model
from gpumetrics.engine.planning import EvaluationSettings
from gpumetrics.exceptions import InputError
from gpumetrics.inference.covariance import DeviationStore
from gpumetrics.inputs.models import ModelCollection, format_model_argument, get_run_predictions
from gpumetrics.messages import Message
from gpumetrics.metrics.registry import MetricDefinition
from gpumetrics.utils.formatting import suggest_names

# Above this count, each model is tested only against the leader, since pairs grow quadratically.
MAX_MODELS_FOR_ALL_PAIRS = 1000
# In rows times metrics. Below it, Python code dominates and threads only contend for the GIL.
_MIN_WORK_FOR_THREADS = 200_000


class RankedResults(NamedTuple):
    """The results of all models, ordered by the first metric."""

    models: dict[str, ModelResult]  # from best to worst
    metrics: list[MetricDefinition]  # those that apply to any model
    reference: str | None  # the baseline, or the leader if some tests need a single reference
    is_reference_leader: bool  # whether `reference` was selected from the data
    deviation_store: DeviationStore | None  # for the all-pairs tests


def rank_models(
    executor: Executor,
    models: ModelCollection,
    settings: EvaluationSettings,
    baseline: str | None,
    memory_budget: int,
    on_model_done: Callable[[], None],
) -> RankedResults:
    """Evaluate every model and return the results from best to worst.

    `on_model_done` is called after each model. `memory_budget` limits the bytes of deviations that
    are stored for the all-pairs tests.
    """
    names = list(models.predictions_by_name)
    _validate_model_names("baseline", {baseline} - {None}, names)
    _validate_model_names("threshold", set(settings.thresholds_by_model), names)
    reference, deviation_store = baseline, None
    if baseline is None and settings.inference is not None and len(names) > 1:
        if len(names) <= MAX_MODELS_FOR_ALL_PAIRS:
            # Two models take no more memory than a baseline would.
            total_budget = memory_budget if len(names) > 2 else 2**63
            deviation_store = DeviationStore(
                executor.backend, total_budget // (len(names) * len(settings.metrics))
            )
        if deviation_store is None or executor.grouping_spec.slicings:
            reference = _find_leader(executor, models, settings)

    results: dict[str, ModelResult] = {}
    reference_result: ModelResult | None = None

    def store_deviations(result: ModelResult, name: str) -> ModelResult:
        if deviation_store is not None:
            overall = result.estimates_by_slicing[0].items()
            deviation_store.add_model(
                name, {metric: estimate.deviations for metric, estimate in overall}
            )
        return result if name == reference else result.drop_deviations()

    # The reference is evaluated first, since the paired variances need its deviations.
    for is_reference in (True, False):
        selected_names = [name for name in names if (name == reference) == is_reference]
        for name, result in _evaluate_models(
            executor, models, selected_names, settings, reference_result, store_deviations
        ):
            _validate_same_task(results, name, result)
            results[name] = result.drop_deviations()
            reference_result = result if is_reference else reference_result
            on_model_done()
    computed_names = {name for result in results.values() for name in result.model_metrics.values}
    metrics = [metric for metric in settings.metrics if metric.name in computed_names]
    ranked_names = sorted(names, key=lambda name: _get_ranking_key(results[name], metrics[0]))
    ranked = {name: results[name] for name in ranked_names}
    return RankedResults(ranked, metrics, reference, reference != baseline, deviation_store)


def _validate_model_names(argument: str, requested: set[Any], model_names: list[str]) -> None:
    for name in requested.difference(model_names):
        raise InputError(
            "unknown_model",
            "{argument} {preposition}{name!r} is not one of the models. {suggestion}",
            argument=argument,
            preposition="for " if argument == "threshold" else "",
            name=name,
            suggestion=suggest_names(str(name), model_names, "The models are"),
        )


def _find_leader(executor: Executor, models: ModelCollection, settings: EvaluationSettings) -> str:
    """Return the name of the best model by the first metric that applies to any model."""
    names, overall_settings = (
        list(models.predictions_by_name),
        replace(settings, inference=None, evaluates_slicings=False),
    )
    for metric in settings.metrics:
        metric_settings = replace(
            overall_settings, metrics=[metric], curves=False, max_matrix_classes=None
        )
        results = dict(
            _evaluate_models(
                executor, models, names, metric_settings, None, lambda result, _: result
            )
        )
        if any(result.model_metrics.values for result in results.values()):
            break
    return min(names, key=lambda name: _get_ranking_key(results[name], metric))


def _evaluate_models(
    executor: Executor,
    models: ModelCollection,
    names: list[str],
    settings: EvaluationSettings,
    reference: ModelResult | None,
    postprocess: Callable[[ModelResult, str], ModelResult],
) -> Iterator[tuple[str, ModelResult]]:
    """Yield each model's name and `postprocess(result, name)`, loading one batch at a time."""

    def evaluate_runs(model: tuple[str, list[ModelData]]) -> ModelResult:
        return postprocess(evaluate_model(executor, model[1], settings, reference), model[0])

    work_size = executor.in_memory_row_count * (len(settings.metrics) + settings.curves)
    map_models = executor.backend.map_parallel if work_size >= _MIN_WORK_FOR_THREADS else map
    for batch in models.iterate_batches(names):
        loaded_models = [
            (
                name,
                [
                    executor.load_model(*run, settings.with_model_threshold(name))
                    for run in get_run_predictions(name, predictions).items()
                ],
            )
            for name, predictions in batch.items()
        ]
        yield from zip(batch, map_models(evaluate_runs, loaded_models), strict=True)


def _validate_same_task(results: dict[str, ModelResult], name: str, result: ModelResult) -> None:
    """Raise if `result` has a different task than the first of `results`."""
    first_name, first_result = next(iter(results.items()), (name, result))
    if (kind := result.model_metrics.task.kind) != first_result.model_metrics.task.kind:
        raise InputError(
            "model_task_mismatch",
            "By its form, {first_argument} is {first_kind}, but {argument} is {kind}, so their "
            "metrics do not compare. {remedy}.",
            first_argument=format_model_argument(first_name),
            first_kind=first_result.model_metrics.task.kind,
            argument=format_model_argument(name),
            kind=kind,
            remedy=Message("remedy.unify_model_forms", "Give all models in one form, or pass task"),
        )


def _get_ranking_key(result: ModelResult, metric: MetricDefinition) -> float:
    """Return a sort key that is lowest for the best model and infinite for a missing value."""
    estimate = result.estimates_by_slicing[0].get(metric.name)
    value = math.nan if estimate is None else estimate.estimate.value.item()
    return math.inf if math.isnan(value) else float(metric.to_cost(value))
