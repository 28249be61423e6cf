"""Parses metric names such as `f2_weighted@threshold=0.3`, for every interface."""

import difflib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from gpumetrics.exceptions import InputError

# Importing a module registers its metrics.
from gpumetrics.metrics import classification, custom, probabilistic, ranking, retrieval  # noqa: F401
from gpumetrics.metrics.registry import (
    METRIC_REGISTRY,
    OPTION_SPECS,
    InferenceMethod,
    MetricAverage,
    MetricDefinition,
    MetricOptionError,
    validate_option,
)
from gpumetrics.statistics.calibration_line import CalibrationLineStatistic
from gpumetrics.statistics.confusion_counts import ConfusionCountsStatistic
from gpumetrics.statistics.rank_sums import RankStatistic
from gpumetrics.utils.formatting import format_list, join_with_conjunction

METRIC_ALIASES = {
    **dict.fromkeys(["auc", "auroc"], "roc_auc"),
    **dict.fromkeys(["ap", "auprc", "pr_auc"], "average_precision"),
    **dict.fromkeys(["sensitivity", "tpr"], "recall"),
    "ppv": "precision",
    "iou": "jaccard",
    "dice": "f1",
    "logloss": "log_loss",
    "ece": "calibration_error",
    "matthews_corrcoef": "mcc",
    "cohen_kappa": "kappa",
}
# Names that contain a number: an example of each, with its pattern and its factory.
_PARAMETRIC_METRICS: dict[str, tuple[str, Callable[[str], MetricDefinition]]] = {
    "top_5_accuracy": (
        r"top_([1-9]\d{0,8})_accuracy",
        lambda k: classification.build_top_k_accuracy_metric(int(k)),
    ),
    "f2": (r"f(\d+(?:\.\d+)?)", lambda beta: classification.build_f_beta_metric(float(beta))),
}
_NAME_PATTERN = re.compile(
    r"(?P<base>[^@]*?)(?:_(?P<average>micro|macro|weighted))?(?:@(?P<options>.*))?"
)


def parse_metrics(
    metrics: str | custom.Metric | Iterable[str | custom.Metric],
) -> list[MetricDefinition]:
    """Return the definitions of metric names and custom metrics, without repetitions."""
    requested = [metrics] if isinstance(metrics, str | custom.Metric) else list(metrics)
    if not requested:
        raise InputError(
            "empty_metrics",
            "{@metrics} must name at least one metric, or be None for the default ones.",
        )
    if invalid_metrics := [name for name in requested if not isinstance(name, str | custom.Metric)]:
        raise InputError(
            "invalid_metric_type",
            "Unknown metric {metric}. Give a name, or a function through Metric.from_counts "
            "or Metric.from_rows.",
            metric=repr(invalid_metrics[0]),
        )
    definitions = [
        parse_metric(name) if isinstance(name, str) else custom.get_metric_definition(name)
        for name in dict.fromkeys(requested)
    ]
    names = [metric.name for metric in definitions]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(
            "duplicate_metric_name",
            "Two of the metrics are named {name!r}. Give each a distinct name.",
            name=duplicates[0],
        )
    return definitions


@functools.lru_cache(maxsize=1024)
def parse_metric(name: str) -> MetricDefinition:
    """Return the metric that `name` denotes. Its `name` attribute keeps the caller's spelling."""
    match: Any = _NAME_PATTERN.fullmatch(" ".join(name.lower().split()))
    definition = _resolve_base_metric(match["base"], name)
    if match["options"] is not None or definition.needs_options:
        definition = _apply_options(definition, match["options"] or "", name)
    if match["average"]:
        definition = _apply_average(definition, match["average"], name)
    return replace(definition, name=name)


def _resolve_base_metric(base_name: str, name: str) -> MetricDefinition:
    if definition := METRIC_REGISTRY.get(METRIC_ALIASES.get(base_name, base_name)):
        return definition
    for pattern, build_metric in _PARAMETRIC_METRICS.values():
        if match := re.fullmatch(pattern, base_name):
            return build_metric(match[1])
    raise InputError(
        "unknown_metric",
        "Unknown metric {name!r}. {suggestion}",
        name=name,
        suggestion=_format_suggestion(base_name),
    )


def _format_suggestion(base_name: str) -> str:
    """Return a sentence with similar names, ignoring the affixes that other libraries add."""
    if average := re.fullmatch(r"(micro|macro|weighted)_(.+)", base_name):
        return f"The average comes last, as in '{average[2]}_{average[1]}'."
    stem = re.sub(
        r"^(neg|binary|multiclass|multilabel|mean)_?|_?score(_loss)?$|_samples$", "", base_name
    )
    stem, known_names = {"fbeta": "f2"}.get(stem, stem), [*METRIC_REGISTRY, *_PARAMETRIC_METRICS]
    for candidates in (
        [name for name in [*known_names, *METRIC_ALIASES] if name == stem],
        [name for name in known_names if stem in name.split("_")],
        [name for name in known_names if len(stem) > 2 and name.replace("_", "").startswith(stem)],
        difflib.get_close_matches(stem, [*known_names, *METRIC_ALIASES], 3, cutoff=0.7),
    ):
        if candidates:
            return f"Did you mean {' or '.join(map(repr, candidates))}?"
    return f"The metrics are {format_list(known_names, len(known_names))}."


def _apply_average(metric: MetricDefinition, average: MetricAverage, name: str) -> MetricDefinition:
    if not metric.per_class:
        raise InputError(
            "unsupported_average",
            "{name}: {base_name} takes no average over the classes. Remove '_{average}'.",
            name=name,
            base_name=metric.name,
            average=average,
        )
    statistics = metric.statistics
    if average == "micro":
        supports_micro = all(
            isinstance(s, ConfusionCountsStatistic | RankStatistic) for s in statistics
        )
        if not supports_micro or isinstance(statistics[0], CalibrationLineStatistic):
            raise InputError(
                "unsupported_micro_average",
                "{name}: {base_name} has no micro average. Use '_macro' or '_weighted'.",
                name=name,
                base_name=metric.name,
            )
        micro: dict[str, Any] = {"micro": True}
        statistics = tuple(replace(statistic, **micro) for statistic in statistics)
    return replace(
        metric,
        title=f"{metric.title} ({average})",
        statistics=statistics,
        average=average,
        method=InferenceMethod.INFLUENCE
        if metric.method is InferenceMethod.WILSON
        else metric.method,
    )


def _apply_options(metric: MetricDefinition, text: str, name: str) -> MetricDefinition:
    """Apply the options in `text` with the first specification whose parameters match them."""
    specs = [spec for spec in OPTION_SPECS if spec.applies_to(metric)]
    if not specs:
        raise InputError(
            "unsupported_metric_options",
            "{name}: {base_name} takes nothing after an @.",
            name=name,
            base_name=metric.name,
        )
    try:
        validate_option(not re.match(r"\d+,\d", text), "a number has no commas")
        options = dict(map(_parse_option, option_texts := text.split(",") if text else []))
        validate_option(len(options) == len(option_texts), "an option is given twice")
        for spec in specs:
            _, *parameters = inspect.signature(spec.build_metric).parameters.values()
            required_names = {
                parameter.name for parameter in parameters if parameter.default is parameter.empty
            }
            if required_names <= options.keys() <= {parameter.name for parameter in parameters}:
                return spec.build_metric(metric, **options)
        rule = None
    except MetricOptionError as error:
        rule = error.message
    forms = join_with_conjunction([f"{metric.name}@{spec.example}" for spec in specs], 9, "or")
    if rule is None:
        raise InputError(
            "unknown_metric_options",
            "{name}: it takes a form such as {forms}.",
            name=name,
            forms=forms,
        )
    raise InputError(
        "invalid_metric_option",
        "{name}: {rule}. It takes a form such as {forms}.",
        name=name,
        rule=rule,
        forms=forms,
    )


def _parse_option(text: str) -> tuple[str, float]:
    key, _, value = (token.strip() for token in text.rpartition("="))
    if not key:
        key, value = ("percent", value[:-1]) if value.endswith("%") else ("count", value)
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    validate_option(math.isfinite(number), "{value!r} is not a finite number", value=value)
    if key != "count":
        return METRIC_ALIASES.get(key, key), number
    validate_option(number >= 1 and number % 1 == 0, "a row count must be an integer of at least 1")
    return key, int(number)
