"""Formatting of a comparison as a verdict paragraph and tables of strings."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.report.plot_data import PlotData
from gpumetrics.report.text_tables import (
    TextTable,
    append_omitted_count,
    build_table,
    format_interval,
    format_number,
    format_p_value,
    format_signed,
)
from gpumetrics.utils.formatting import format_count, join_with_conjunction, truncate_sentences
from gpumetrics.utils.tables import Columns, concatenate_tables, is_overall, select_rows

TOO_CLOSE = "too close"
# A per-group table has columns for this many of the best models.
_MAX_GROUP_TABLE_MODELS = 6
# The table of differences has several rows for each model, so its row limit is multiplied.
_DIFFERENCE_ROW_FACTOR = 3
_NUMERIC_GROUP_PATTERN = re.compile(r"[-\d./ ]+|(?i:true|false)")
WORSE_MARK = "▼"


class ValueWithInterval(NamedTuple):
    """A metric's value with its confidence interval."""

    value: float
    low: float
    high: float


class Leaderboard:
    """Builds the verdict and the display tables of a comparison.

    `reference` is the baseline, or else the best model. `tests` holds the tests against it. The
    primary metric is the first one, which ranks the models.
    """

    def __init__(
        self,
        *,
        rows: int,
        metrics: Columns,
        tests: Columns,
        group_tests: Columns,
        confidence: float | None,
        baseline: str | None,
        titles: dict[str, str],
        sketches: dict[str, PlotData],
    ) -> None:
        self._row_count, self._confidence, self._baseline = rows, confidence or 0, baseline
        self.titles, self.all_tests, self.group_tests = titles, tests, group_tests
        self.primary_metric, self.primary_title = next(iter(titles.items()))
        self.models = list(sketches)
        self.task_description = sketches[self.models[0]].describe_task()
        self.reference = self.models[0] if baseline is None else baseline

        overall_count = int(is_overall(metrics).sum())  # Overall rows precede the group rows.
        self._group_metrics = select_rows(metrics, slice(overall_count, None))
        columns = (
            metrics[name][:overall_count] for name in ("model", "metric", "value", "low", "high")
        )
        records = zip(*(column.tolist() for column in columns), strict=True)
        self.estimates = {
            (model, metric): ValueWithInterval(*values) for model, metric, *values in records
        }

        self.tests = select_rows(tests, tests["baseline"] == self.reference)
        primary_tests = select_rows(self.tests, self.tests["metric"] == self.primary_metric)
        self.p_values: dict[str, float] = dict(
            zip(primary_tests["model"], primary_tests["p_adjusted"], strict=True)
        )
        verdicts = dict(zip(primary_tests["model"], primary_tests["verdict"], strict=True))
        verdicts[self.reference] = "best" if baseline is None else "baseline"
        self.verdicts: dict[str, str] = {model: verdicts.get(model) or "-" for model in self.models}
        self._worse_group_tests = _select_worse_tests(
            group_tests, include_reference=baseline is None
        )

    @cached_property
    def _has_duplicate_group_names(self) -> bool:
        """Whether two slicings have a group of the same name."""
        group_keys = set(zip(self._group_metrics["by"], self._group_metrics["group"], strict=True))
        return len({group for _, group in group_keys}) < len(group_keys)

    @property
    def interval_title(self) -> str:
        return f"{100 * self._confidence:g}% interval"

    def format_group_names(self, tests: Columns) -> list[str]:
        """Return each row's group name, prefixed with its slicing if it is numeric or ambiguous."""
        return [
            group
            if isinstance(group, str)
            and not (self._has_duplicate_group_names or _NUMERIC_GROUP_PATTERN.fullmatch(group))
            else f"{by} {group}"
            for by, group in zip(tests["by"], tests["group"], strict=True)
        ]

    def format_verdict(self) -> str:
        """Return the summary paragraph: the ranking, then the significantly worse results."""
        metric_sentences = truncate_sentences(list(self._describe_secondary_metrics()), "pair")
        group_sentences = truncate_sentences(list(self._describe_worse_groups()), "pair")
        return " ".join([self._describe_primary_metric(), *metric_sentences, *group_sentences])

    def _is_not_worse(self, models: HostArray) -> HostArray:
        """Return a mask of the `models` that are not significantly worse in the primary metric."""
        return np.array([self.verdicts[model] != "worse" for model in models], bool)

    def _describe_secondary_metrics(self) -> Iterator[str]:
        """Yield a sentence per model that is worse in a secondary metric but not the primary."""
        secondary_tests = select_rows(self.tests, self.tests["metric"] != self.primary_metric)
        worse_tests = _select_worse_tests(secondary_tests, include_reference=self._baseline is None)
        hidden = select_rows(worse_tests, self._is_not_worse(worse_tests["model"]))
        if self._baseline is None:
            hidden = select_rows(hidden, hidden["model"] == self.reference)
        for (model, other), row_indices in _group_by_model_pair(hidden):
            titles = [self.titles[metric] for metric in hidden["metric"][row_indices]]
            yield f"{model} is worse than {other} in {join_with_conjunction(titles, 7)}."

    def _describe_worse_groups(self) -> Iterator[str]:
        worse_tests = self._worse_group_tests
        if self._baseline is None:  # Other models are expected to be worse than the best.
            worse_tests = select_rows(worse_tests, worse_tests["model"] == self.reference)
        for (model, other), row_indices in _group_by_model_pair(worse_tests):
            groups = list(
                dict.fromkeys(self.format_group_names(select_rows(worse_tests, row_indices)))
            )
            scope = f"{format_count(len(groups), 'group')}: {join_with_conjunction(groups)}"
            yield f"{model} is worse than {other} in {scope}."

    def _describe_primary_metric(self) -> str:
        best_model, other_count = self.models[0], len(self.models) - 1
        value = self.estimates.get(
            (best_model, self.primary_metric), ValueWithInterval(math.nan, math.nan, math.nan)
        ).value
        prefix = f"On {format_count(self._row_count, 'row')},"
        if math.isnan(value):
            return f"{prefix} {self.primary_title} is undefined."
        if not other_count:
            return f"{prefix} the {self.primary_title} of {best_model} is {format_number(value)}."
        opening = f"{prefix} {best_model} has the best {self.primary_title}"
        too_close, untested, better, worse = (
            [model for model in self.models if self.verdicts[model] == verdict]
            for verdict in (TOO_CLOSE, "-", "better", "worse")
        )
        if len(untested) == other_count:
            return f"{opening}. No test says whether its lead is real."
        untested_note = (
            f" There is no test for {join_with_conjunction(untested)}." if untested else ""
        )
        if self._baseline is not None:
            return (
                f"{opening}. Against {self.reference}, the tests find {len(better):,} better, "
                f"{len(worse):,} worse and {len(too_close):,} too close to call.{untested_note}"
            )
        if too_close:
            names = join_with_conjunction(too_close)
            return f"{opening}, but {names} cannot be told apart from it.{untested_note}"
        names = join_with_conjunction(worse)
        return f"{opening}, and is significantly ahead of {names}.{untested_note}"

    def build_ranking_table(self) -> TextTable:
        """Return the table of the primary metric."""
        estimates = [self.estimates.get((model, self.primary_metric)) for model in self.models]
        columns = [
            ["model", *self.models],
            [self.primary_title, *(format_number(e.value if e else None) for e in estimates)],
        ]
        if any(estimate and not math.isnan(estimate.low) for estimate in estimates):
            columns.append(
                [self.interval_title, *(format_interval(*e[1:]) if e else "-" for e in estimates)]
            )
        if self.p_values:
            columns.append([self._verdict_title, *self.verdicts.values()])
            columns.append(
                ["p (Holm)", *(format_p_value(self.p_values.get(m)) for m in self.models)]
            )
        return list(zip(*columns, strict=True))

    @property
    def _verdict_title(self) -> str:
        return "vs. best" if self._baseline is None else "vs. baseline"

    def build_secondary_table(self, *, intervals: bool = False) -> TextTable:
        """Return the table of secondary metrics. `intervals` adds a second line to each value."""

        def format_estimate(estimate: ValueWithInterval | None) -> str:
            if estimate and intervals and not math.isnan(estimate.low):
                interval = format_interval(estimate.low, estimate.high)
                return f"{format_number(estimate.value)}\n{interval}"
            return format_number(estimate.value if estimate else None)

        metrics = list(self.titles)[1:]
        rows = [
            (m, *(format_estimate(self.estimates.get((m, metric))) for metric in metrics))
            for m in self.models
        ]
        return [("model", *(self.titles[metric] for metric in metrics)), *rows]

    def build_difference_tables(self, max_rows: int | None) -> Iterator[TextTable]:
        """Yield the table of each model minus the reference in every metric, if there are tests."""
        tests, ranks = self.tests, {model: rank for rank, model in enumerate(self.models)}
        if not len(tests["model"]):
            return
        tests = select_rows(tests, np.argsort([ranks[m] for m in tests["model"]], kind="stable"))
        shown = tests
        if max_rows:
            top_count = max(_DIFFERENCE_ROW_FACTOR * max_rows // len(self.titles), 1) * len(
                self.titles
            )
            # Past the row limit, keep the worse results that the primary metric does not reveal.
            is_hidden = self._is_not_worse(tests["model"]) & (tests["verdict"] == "worse")
            is_hidden[:top_count] = False
            is_shown = is_hidden & (is_hidden.cumsum() <= max_rows)
            is_shown[:top_count] = True
            shown = select_rows(tests, is_shown)
        columns = {f"vs. {self.reference}": shown["model"], **self.format_difference_columns(shown)}
        columns["verdict"] = [verdict or "-" for verdict in shown["verdict"]]
        yield build_table(columns, len(tests["model"]))

    def build_worse_group_tables(self, max_rows: int | None) -> Iterator[TextTable]:
        """Yield the table of significantly worse group results, if there are any.

        Without a baseline, it includes the groups in which the best model is worse than another.
        """
        if not (count := len(self._worse_group_tests["model"])):
            return
        shown = select_rows(self._worse_group_tests, slice(max_rows))
        columns: dict[str, Any] = {
            "worse in group": self.format_group_names(shown),
            "model": shown["model"],
        }
        if self._baseline is None:
            columns["than"] = shown["baseline"]
        yield build_table(columns | self.format_difference_columns(shown), count)

    def format_difference_columns(self, tests: Columns) -> dict[str, Any]:
        return {
            "metric": [self.titles[metric] for metric in tests["metric"]],
            "difference": list(map(format_signed, tests["difference"])),
            self.interval_title: list(map(format_interval, tests["low"], tests["high"])),
        }

    def build_group_tables(self, max_rows: int | None, *, marked: bool = False) -> list[TextTable]:
        """Return a table of values per slicing. `marked` flags significantly worse values."""
        table, worse_tests = self._group_metrics, self._worse_group_tests
        worse_keys = set(_iterate_row_keys(worse_tests)) if marked else set()
        return [
            self._build_group_table(select_rows(table, table["by"] == by), by, max_rows, worse_keys)
            for by in dict.fromkeys(table["by"])
        ]

    def _build_group_table(
        self, table: Columns, header: str, max_rows: int | None, worse_keys: set[Any]
    ) -> TextTable:
        """Return all metrics of a single model, or else one metric of the best models, by group."""
        if len(self.models) == 1:
            column_masks = {
                title: table["metric"] == metric for metric, title in self.titles.items()
            }
        else:
            metric = (
                self.primary_metric
                if self.primary_metric in table["metric"]
                else table["metric"][0]
            )
            table = select_rows(table, table["metric"] == metric)
            header = f"{self.titles[metric]} by {header}"
            models = [*self.models[:_MAX_GROUP_TABLE_MODELS], self.reference]
            column_masks = {model: table["model"] == model for model in models}
        shown = {
            title: np.flatnonzero(rows)[:max_rows]
            for title, rows in column_masks.items()
            if rows.any()
        }
        columns = [
            [
                f"{WORSE_MARK} " * (key in worse_keys) + format_number(value)
                for key, value in zip(
                    _iterate_row_keys(column_table), column_table["value"].tolist(), strict=True
                )
            ]
            for column_table in (select_rows(table, rows) for rows in shown.values())
        ]
        first_mask = column_masks[next(iter(shown))]
        names, sizes = table["group"][first_mask], table["rows"][first_mask]
        body = [
            (str(name), f"{size:,}", *values)
            for name, size, *values in zip(names, sizes, *columns, strict=False)
        ]
        return append_omitted_count([(header, "rows", *shown), *body], len(names))


def _iterate_row_keys(table: Columns) -> Iterator[tuple[Any, ...]]:
    return zip(*(table[name] for name in ("model", "metric", "by", "group")), strict=True)


def _select_worse_tests(tests: Columns, *, include_reference: bool) -> Columns:
    """Return the tests in which the model is significantly worse, by ascending p-value.

    With `include_reference`, they are preceded by the tests in which the baseline is worse, with
    the two models swapped.
    """
    tables = []
    for verdict in ["better", "worse"] if include_reference else ["worse"]:
        selected = select_rows(tests, tests["verdict"] == verdict)
        tables.append(select_rows(selected, selected["p_value"].argsort(kind="stable")))
    if include_reference:
        selected = tables[0]
        negated = {
            "difference": -selected["difference"],
            "low": -selected["high"],
            "high": -selected["low"],
        }
        tables[0] = (
            selected | negated | {"model": selected["baseline"], "baseline": selected["model"]}
        )
    return concatenate_tables(tables)


def _group_by_model_pair(tests: Columns) -> Iterator[tuple[tuple[str, str], HostArray]]:
    """Yield each (model, baseline) pair with the indices of its rows in `tests`."""
    indices_by_pair: dict[tuple[str, str], list[int]] = {}
    for index, pair in enumerate(zip(tests["model"], tests["baseline"], strict=True)):
        indices_by_pair.setdefault(pair, []).append(index)
    return ((pair, np.array(indices)) for pair, indices in indices_by_pair.items())
