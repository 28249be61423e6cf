"""The tables of values and paired tests of a comparison, and the notes that accompany them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.engine.comparison import MAX_MODELS_FOR_ALL_PAIRS, RankedResults
from gpumetrics.engine.executor import Executor
from gpumetrics.inference import paired_tests
from gpumetrics.inference.confidence_intervals import compute_intervals
from gpumetrics.inference.distributions import MIN_P_VALUE, adjust_holm
from gpumetrics.inference.estimates import Estimate, InferenceMetadata
from gpumetrics.inference.gate import GateInputs, LossEstimates, SlicingGroups
from gpumetrics.inference.gate_options import GatedMetric
from gpumetrics.inputs.grouping import GroupingSpec
from gpumetrics.messages import Message
from gpumetrics.metrics.registry import InferenceMethod, MetricDefinition
from gpumetrics.utils.formatting import format_count, format_list
from gpumetrics.utils.tables import Columns

_VALUE_COLUMNS = {
    **dict.fromkeys(["model", "group", "metric"], object),
    **dict.fromkeys(["value", "low", "high"], float),
    "by": object,
    "rows": np.int64,
    "standard_error": float,
}
_TEST_COLUMNS: dict[str, type] = {
    **dict.fromkeys(["model", "baseline", "metric", "method"], object),
    **dict.fromkeys(["difference", "low", "high", "statistic", "p_value", "p_adjusted"], float),
    "verdict": object,
    "standard_error": float,
    "by": object,
    "group": object,
    **dict.fromkeys(LossEstimates._fields, float),
}
_VERDICTS = np.array([None, "too close", "better", "worse"], object)


class ResultTables(NamedTuple):
    values: Columns
    tests: Columns
    group_tests: Columns
    gate_inputs: GateInputs


class _StackedEstimates(NamedTuple):
    """The estimates of one metric in one slicing, of the models that have it, best first."""

    model_indices: HostArray  # their ranks among all models
    estimates: Estimate
    metadata: InferenceMetadata | None


def build_result_tables(
    executor: Executor,
    ranked_results: RankedResults,
    confidence: float | None,
    *,
    has_default_metrics: bool,
) -> ResultTables:
    """Return the tables of values and tests. With `confidence=None`, there is no inference."""
    names, group_index = np.array(list(ranked_results.models), object), executor.group_index
    model_metrics = next(iter(ranked_results.models.values())).model_metrics
    row_count, gated_metrics = model_metrics.row_count, {}
    slicings = [SlicingGroups(np.array(None), np.array([None]), np.array([row_count]))]
    for title, group_by in executor.grouping_spec.slicings.items():
        sizes = group_index.groups[group_by].sizes
        slicings.append(
            SlicingGroups(np.array(title, object), group_index.format_names(group_by), sizes)
        )

    values: list[dict[MetricDefinition, tuple[HostArray, Columns]]] = [{} for _ in slicings]
    tests: list[Columns] = []
    group_tests: list[Columns] = []
    for metric in ranked_results.metrics:
        metric_group_tests: list[Columns] = []
        value_range = metric.get_range(model_metrics.task.kind)
        gated_metrics[metric.name] = GatedMetric(
            title=metric.title,
            value_range=value_range,
            is_higher_better=not metric.lower_is_better and metric.target is None,
            is_default=has_default_metrics,
            has_baseline_value=_has_reference_value(ranked_results, metric),
        )
        for slicing_index, slicing in enumerate(slicings):
            if (stacked := _stack_estimates(ranked_results, slicing_index, metric)) is None:
                continue
            columns = {"value": stacked.estimates.value}
            if stacked.metadata is not None and confidence is not None:
                columns |= compute_intervals(
                    metric, stacked.estimates, stacked.metadata, confidence, value_range
                )
                tester = _PairedTester(
                    ranked_results, metric, stacked, slicing, confidence, value_range
                )
                if slicing_index:
                    metric_group_tests += tester.test_against_reference(
                        paired_tests.MIN_NORMAL_GROUP_CLASS_SIZE
                    )
                else:
                    tests += tester.test_overall()
            values[slicing_index][metric] = stacked.model_indices, columns
        if metric_group_tests and confidence is not None:
            group_tests += _add_holm_verdicts(metric_group_tests, confidence)

    overall, by_group = _concatenate_tests(tests), _concatenate_tests(group_tests)
    costs = LossEstimates(
        *(np.append(overall.pop(name), by_group.pop(name)) for name in LossEstimates._fields)
    )
    del overall["by"], overall["group"]
    gate_inputs = GateInputs(costs, gated_metrics, slicings[1:])
    return ResultTables(
        _build_values_table(names, slicings, values), overall, by_group, gate_inputs
    )


def _has_reference_value(ranked_results: RankedResults, metric: MetricDefinition) -> bool:
    if ranked_results.reference is None:
        return False
    result = ranked_results.models[ranked_results.reference]
    if (
        metric.name not in result.estimates_by_slicing[0]
        or metric.name in result.model_metrics.undefined_metrics
    ):
        return False
    return not np.isnan(result.estimates_by_slicing[0][metric.name].estimate.value.item())


def _stack_estimates(
    ranked_results: RankedResults, slicing_index: int, metric: MetricDefinition
) -> _StackedEstimates | None:
    """Stack the models' estimates of `metric` in one slicing, or return None if none has it."""
    estimates_by_model = (
        result.estimates_by_slicing[slicing_index] for result in ranked_results.models.values()
    )
    estimates_by_rank = {
        rank: by_metric[metric.name]
        for rank, by_metric in enumerate(estimates_by_model)
        if metric.name in by_metric
    }
    if not estimates_by_rank:
        return None
    estimates = Estimate.stack_models(
        metric_estimate.estimate for metric_estimate in estimates_by_rank.values()
    )
    return _StackedEstimates(
        np.array(list(estimates_by_rank)),
        estimates,
        next(iter(estimates_by_rank.values())).metadata,
    )


def _build_values_table(
    names: HostArray,
    slicings: list[SlicingGroups],
    values: list[dict[MetricDefinition, tuple[HostArray, Columns]]],
) -> Columns:
    """Return the table of values, with rows ordered by slicing, model, metric and group."""
    blocks = [
        (slicing, by_metric)
        for slicing, by_metric in zip(slicings, values, strict=True)
        if by_metric
    ]
    sizes = [
        len(slicing.rows) * sum(len(model_indices) for model_indices, _ in by_metric.values())
        for slicing, by_metric in blocks
    ]
    table: Columns = {name: np.empty(sum(sizes), dtype) for name, dtype in _VALUE_COLUMNS.items()}
    for (slicing, by_metric), end, size in zip(blocks, np.cumsum(sizes), sizes, strict=True):
        block = {
            name: column[end - size : end].reshape(-1, len(slicing.rows))
            for name, column in table.items()
        }
        has_metric = np.zeros((len(names), len(by_metric)), bool)
        for metric_index, (model_indices, _) in enumerate(by_metric.values()):
            has_metric[model_indices, metric_index] = True
        row_indices = has_metric.cumsum().reshape(has_metric.shape) - 1
        block["model"][:] = names[has_metric.nonzero()[0], None]
        for name, slicing_values in slicing._asdict().items():
            block[name][:] = slicing_values
        for metric_index, (metric, (model_indices, columns)) in enumerate(by_metric.items()):
            block["metric"][row_indices[model_indices, metric_index]] = metric.name
            for name in ("value", "low", "high", "standard_error"):
                block[name][row_indices[model_indices, metric_index]] = columns.get(name, np.nan)
    return table


class _PairedTester(NamedTuple):
    """The paired tests of one metric in one slicing."""

    ranked_results: RankedResults
    metric: MetricDefinition
    stacked: _StackedEstimates
    slicing: SlicingGroups
    confidence: float
    value_range: tuple[float, float]

    def test_overall(self) -> Iterator[Columns]:
        """Yield the Holm-adjusted tests on all rows, of all pairs or against the reference."""
        deviation_store, model_count = (
            self.ranked_results.deviation_store,
            len(self.stacked.model_indices),
        )
        if deviation_store is None:
            # Selecting the leader compares all pairs implicitly, so all count in the adjustment.
            untested_count = (
                (model_count - 1) * (model_count - 2) // 2
                if self.ranked_results.is_reference_leader
                else 0
            )
            if family := list(self.test_against_reference(paired_tests.MIN_NORMAL_CLASS_SIZE)):
                yield from _add_holm_verdicts(family, self.confidence, untested_count)
        elif model_count > 1:
            variances = deviation_store.get_pair_variances(
                self.metric.name, self._model_names.tolist()
            )
            better_indices, worse_indices = np.triu_indices(model_count, 1)
            tests = self._test_pairs(
                worse_indices,
                better_indices,
                variances[better_indices, worse_indices, None],
                paired_tests.MIN_NORMAL_CLASS_SIZE,
            )
            yield from _add_holm_verdicts([tests], self.confidence)

    def test_against_reference(self, min_size_for_normal: int) -> Iterator[Columns]:
        """Yield the unadjusted tests of the other models against the reference model."""
        is_reference = self._model_names == self.ranked_results.reference
        if is_reference.any() and len(other_indices := np.flatnonzero(~is_reference)):
            variances = self.stacked.estimates.variance_from_reference[other_indices]
            yield self._test_pairs(
                other_indices,
                0 * other_indices + is_reference.argmax(),
                variances,
                min_size_for_normal,
            )

    @property
    def _model_names(self) -> HostArray:
        names: HostArray = np.array(list(self.ranked_results.models), object)
        return names[self.stacked.model_indices]

    def _test_pairs(
        self,
        model_indices: HostArray,
        baseline_indices: HostArray,
        variances: HostArray,
        min_size_for_normal: int,
    ) -> Columns:
        metric, (_, estimates, metadata), names = self.metric, self.stacked, self._model_names
        assert metadata is not None
        pair = estimates.select_models(model_indices), estimates.select_models(baseline_indices)
        minimum, maximum = self.value_range
        test_columns = paired_tests.run_paired_tests(
            metric,
            metadata.method,
            pair,
            variances,
            self.confidence,
            min_size_for_normal,
            maximum - minimum,
        )
        labels = {
            "model": names[model_indices, None],
            "baseline": names[baseline_indices, None],
            "metric": np.array(metric.name, object),
            "method": np.array(metadata.method, object),
            "by": self.slicing.by,
            "group": self.slicing.group,
        }
        return {
            name: np.broadcast_to(column, variances.shape)
            for name, column in (labels | test_columns).items()
        }


def _add_holm_verdicts(
    family: list[Columns], confidence: float, untested_count: int = 0
) -> Iterator[Columns]:
    """Yield the tests of `family` with Holm-adjusted p-values and verdicts.

    Each column has the shape (pairs, groups). `untested_count` hypotheses count in the adjustment
    without having a test.
    """
    p_values = [tests["p_value"].ravel() for tests in family]
    all_adjusted = adjust_holm(np.concatenate(p_values), untested_count)
    ends = np.cumsum(list(map(len, p_values)))
    for tests, flat_adjusted in zip(family, np.split(all_adjusted, ends[:-1]), strict=True):
        adjusted = flat_adjusted.reshape(tests["p_value"].shape)
        is_worse = np.minimum(tests["loss"], tests["other_loss"]) > 0
        verdicts = ~np.isnan(adjusted) + (adjusted < 1 - confidence) * (1 + is_worse)
        yield tests | {"p_adjusted": adjusted, "verdict": _VERDICTS[verdicts]}


def _concatenate_tests(tables: list[Columns]) -> Columns:
    """Concatenate `tables`, copying each element once, since most columns are large broadcasts."""
    sizes = [tests["p_value"].size for tests in tables]
    concatenated: Columns = {
        name: np.empty(sum(sizes), dtype) for name, dtype in _TEST_COLUMNS.items()
    }
    for tests, end, size in zip(tables, np.cumsum(sizes), sizes, strict=True):
        for name, column in concatenated.items():
            column[end - size : end].reshape(tests[name].shape)[:] = tests[name]
    return concatenated


def collect_model_notes(ranked_results: RankedResults) -> list[str]:
    """Return each distinct note, prefixed with its models' names unless all models have it."""
    models_by_note: dict[str, list[str]] = {}
    for model, result in ranked_results.models.items():
        for note in result.model_metrics.notes:
            models_by_note.setdefault(note, []).append(model)
    return [
        note
        if len(models) == len(ranked_results.models)
        else Message(
            "note.for_models", "{models}: {note}", models=format_list(models, 5), note=note
        )
        for note, models in models_by_note.items()
    ]


def collect_inference_notes(
    ranked_results: RankedResults, tables: ResultTables, grouping_spec: GroupingSpec
) -> Iterator[str]:
    """Yield notes on the tests and intervals that are omitted or approximate, with the reasons."""
    yield from _describe_suppressed_tests(ranked_results, grouping_spec)
    if ranked_results.reference is not None and (
        grouping_spec.slicings or ranked_results.deviation_store is None
    ):
        reference_values = ranked_results.models[ranked_results.reference].model_metrics.values
        if missing_names := [
            metric.name for metric in ranked_results.metrics if metric.name not in reference_values
        ]:
            names = ", ".join(missing_names)
            yield f"{ranked_results.reference!r} has no {names}, so those are not tested."
    for metric in ranked_results.metrics:
        if metric.untestable_reason and len(ranked_results.models) > 1:
            yield Message(
                "note.no_paired_test",
                "{metric} has no paired test: {reason}.",
                metric=metric.name,
                reason=metric.untestable_reason,
            )
    yield from _describe_zero_variance(tables.tests)
    if any((table["p_value"] == MIN_P_VALUE).any() for table in (tables.tests, tables.group_tests)):
        yield f"A p-value too small for float64 is given as {MIN_P_VALUE:.1e}."
    if ranked_results.is_reference_leader and ranked_results.deviation_store is None:
        yield (
            f"With more than {MAX_MODELS_FOR_ALL_PAIRS:,} models, each is tested against the "
            "leader "
            "only. Since that was picked from these rows, Holm's adjustment counts all pairs."
        )
    if ranked_results.deviation_store is not None and (
        bucket_count := ranked_results.deviation_store.bucket_count
    ):
        yield (
            f"To fit the memory budget, the tests on all rows hash them into {bucket_count:,} "
            f"buckets, which moves their standard errors by about {(2 * bucket_count) ** -0.5:.2%}."
        )


def _describe_suppressed_tests(
    ranked_results: RankedResults, grouping_spec: GroupingSpec
) -> Iterator[str]:
    """Yield a note for each reason, with the groups where a model has a value but no verdict."""
    for slicing_index, title in enumerate([None, *grouping_spec.slicings]):
        by_reason: dict[str, dict[str, HostArray]] = {}
        for result in ranked_results.models.values():
            for name, metric_estimate in result.estimates_by_slicing[slicing_index].items():
                for reason, group_mask in (
                    metric_estimate.metadata.suppressed_reasons.items()
                    if metric_estimate.metadata
                    else ()
                ):
                    if group_mask.any():
                        masks_by_metric = by_reason.setdefault(reason, {})
                        masks_by_metric[name] = masks_by_metric.get(name, False) | group_mask
        for reason, masks_by_metric in by_reason.items():
            group_mask = np.any(list(masks_by_metric.values()), axis=0)
            location = (
                f" in {group_mask.sum():,} of {format_count(len(group_mask), 'group')}"
                * bool(slicing_index)
            )
            location += f" by {title!r}" * (slicing_index > 0 and len(grouping_spec.slicings) > 1)
            methods = {
                metric.method for metric in ranked_results.metrics if metric.name in masks_by_metric
            }
            exception = " unless it is Wilson's" * (InferenceMethod.WILSON in methods)
            yield Message(
                "note.suppressed_test",
                "No verdict on {metrics}{location}, and no interval{exception}: {reason}.",
                metrics=", ".join(masks_by_metric),
                location=location,
                exception=exception,
                reason=reason,
            )


def _describe_zero_variance(tests: Columns) -> Iterator[str]:
    if (has_zero_error := tests["standard_error"] == 0).any() and np.isnan(
        tests["p_value"][has_zero_error]
    ).any():
        metrics = ", ".join(
            dict.fromkeys(tests["metric"][has_zero_error & np.isnan(tests["p_value"])])
        )
        yield f"Some tests of {metrics} have no p-value: the difference shows no variation."
