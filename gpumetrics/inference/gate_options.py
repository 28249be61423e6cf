"""The options of the release gate: margins, requirements, and the metrics that they name."""

import contextlib
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from gpumetrics.exceptions import InputError
from gpumetrics.metrics.name_parser import parse_metric
from gpumetrics.utils.formatting import suggest_names
from gpumetrics.utils.tables import Columns, is_overall, select_rows, to_records


class GatedMetric(NamedTuple):
    """It holds no formula, so a comparison with a custom metric can be pickled."""

    title: str
    value_range: tuple[float, float]
    is_higher_better: bool
    is_default: bool  # whether the caller named no metrics
    has_baseline_value: bool  # False if the baseline's is absent, NaN or 0 by convention


def match_metric_name(typed_name: str, metrics: dict[str, GatedMetric]) -> str | None:
    """Return the key of `metrics` that `typed_name` spells, such as "roc_auc" for "AUC"."""
    if typed_name in metrics:
        return typed_name
    with contextlib.suppress(ValueError):
        title = parse_metric(typed_name).title
        matches = [name for name, metric in metrics.items() if metric.title == title]
        return matches[0] if len(matches) == 1 else None
    return None


def find_metric_name(typed_name: str, metrics: dict[str, GatedMetric], parameter: str) -> str:
    """Return the same as `match_metric_name`, or raise an error that names `parameter`."""
    if (name := match_metric_name(typed_name, metrics)) is None:
        raise InputError(
            "unknown_gate_metric",
            "{argument} names {name!r}, which is not among the compared metrics. {suggestion}",
            argument=parameter,
            name=typed_name,
            suggestion=suggest_names(typed_name, list(metrics), "They are"),
        )
    return name


_RULE = re.compile(r"\s*(\S.*?)\s*(>=|<=)\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*")
# A value that misses its limit only by rounding meets it.
_RELATIVE_TOLERANCE = 1e-12


class Rule(NamedTuple):
    metric: str
    relation: str
    limit: float

    @classmethod
    def from_text(cls, text: str) -> Self:
        if not (isinstance(text, str) and (match := _RULE.fullmatch(text))):
            raise InputError(
                "invalid_rule",
                "{@require} {text!r} must be a metric, >= or <=, and a number, in quotes, such as "
                "'recall@fpr=0.01 >= 0.6'.",
                text=text,
            )
        return cls(match[1], match[2], float(match[3]))

    def is_met(self, value: float | None) -> bool:
        """An undefined value meets no limit."""
        sign = 1 if self.relation == ">=" else -1
        tolerance = _RELATIVE_TOLERANCE * abs(self.limit)
        return value is not None and sign * (value - self.limit) >= -tolerance


class Requirement(NamedTuple):
    """One rule, applied to one model's value on all rows."""

    model: str
    metric: str
    relation: str
    limit: float
    value: float | None
    low: float | None
    high: float | None
    is_met: bool

    @property
    def rule(self) -> str:
        return f"{self.metric} {self.relation} {self.limit:.15g}"


def evaluate_rules(
    rules: Iterable[Rule], models: list[str], values: Columns, metric_names: Mapping[str, str]
) -> list[Requirement]:
    """Apply each rule to each model. `metric_names` maps a rule's metric to that in `values`."""
    overall = to_records(select_rows(values, is_overall(values)))
    estimates = {(r["model"], r["metric"]): (r["value"], r["low"], r["high"]) for r in overall}
    requirements = []
    for rule in rules:
        for model in models:
            key = model, metric_names.get(rule.metric, rule.metric)
            value, low, high = estimates.get(key, (None, None, None))
            requirements.append(Requirement(model, *rule, value, low, high, rule.is_met(value)))
    return requirements


type MarginSpec = float | str | Sequence[float | str] | Mapping[str, float | str] | None


class Margin(NamedTuple):
    amount: float = 0.0
    is_percent: bool = False  # whether `amount` is in percent of the baseline's value

    def __str__(self) -> str:
        return f"{self.amount:g}{'%' * self.is_percent}"


def parse_margins(margin: MarginSpec) -> dict[str | None, Margin]:
    """Return the margins by metric name as typed. The key None has that of all other metrics."""
    entries: list[tuple[str | None, Any]]
    if isinstance(margin, Mapping):
        entries = [(str(name), amount) for name, amount in margin.items()]
    elif isinstance(margin, list | tuple):
        entries = list(map(_split_entry, margin))
    else:
        entries = [] if margin is None else [_split_entry(margin)]
    margins: dict[str | None, Margin] = {}
    for name, amount in entries:
        if name in margins:
            raise InputError(
                "duplicate_margin",
                "{@margin} is given twice for {scope}. Give it once.",
                scope=name or "all metrics",
            )
        margins[name] = _parse_amount(amount)
    return margins


def _split_entry(entry: Any) -> tuple[str | None, Any]:
    if not isinstance(entry, str):
        return None, entry
    name, _, amount = entry.rpartition("=")
    return name.strip() or None, amount


def _parse_amount(amount: Any) -> Margin:
    is_percent = isinstance(amount, str) and amount.strip().endswith("%")
    try:
        number = float(amount.strip().removesuffix("%")) if isinstance(amount, str) else amount
    except ValueError:
        number = math.nan
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < math.inf):
        raise InputError(
            "invalid_margin",
            "{@margin} must be a number from 0 up, not {amount!r}. Its forms are 0.002, 1%, "
            "roc_auc=0.002 and log_loss=1%.",
            amount=amount,
        )
    return Margin(float(number), is_percent)


def resolve_margins(
    margins: dict[str | None, Margin], metrics: dict[str, GatedMetric]
) -> dict[str, Margin]:
    """Return the margin of each of `metrics`, or raise if no loss could exceed one."""
    resolved = dict.fromkeys(metrics, margins.get(None, Margin()))
    for typed_name, margin in margins.items():
        if typed_name is not None:
            resolved[find_metric_name(typed_name, metrics, "margin")] = margin
    for name, margin in resolved.items():
        lowest, highest = metrics[name].value_range
        can_lose_all = metrics[name].is_higher_better and lowest >= 0
        limit = (100 if can_lose_all else math.inf) if margin.is_percent else highest - lowest
        if margin.amount >= limit:
            percent_advice = f", or {margin}% for that percentage of the baseline's value"
            raise InputError(
                "unreachable_margin",
                "No model can be worse by {@margin} {margin} in {metric}, which lies between "
                "{lowest:g} and {highest:g}. Pass a smaller margin in the metric's own unit, such "
                "as 0.01{percent_advice}. To give each metric its own, write {metric}=0.01.",
                margin=str(margin),
                metric=name,
                lowest=lowest,
                highest=highest,
                percent_advice="" if margin.is_percent else percent_advice,
            )
    return resolved
