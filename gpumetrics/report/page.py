"""The text content of an HTML report: its sections, glossary and description of the input."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpumetrics.metrics.name_parser import METRIC_ALIASES
from gpumetrics.report import text_tables
from gpumetrics.report.gate import GateReport
from gpumetrics.report.leaderboard import WORSE_MARK, Leaderboard, ValueWithInterval
from gpumetrics.report.plot_data import PlotData
from gpumetrics.utils.formatting import format_count, format_list
from gpumetrics.utils.tables import Columns, select_rows

# This row limit per table keeps a report under 2 MB.
MAX_REPORT_ROWS = 200
_MAX_GATE_ROWS = 20
_MAX_ALL_PAIRS_TESTS = 40
_TEST_METHOD_TITLES = {"delong": "DeLong", "mcnemar": "McNemar"}


class Section(NamedTuple):
    """A titled table. `report.html` refers to the fields by name."""

    title: str
    caption: str
    table: text_tables.TextTable  # Text after a line break in a table cell is rendered smaller.
    text_column_count: int = 1  # The leading columns hold names, and the others numbers.
    bars: Sequence[
        ValueWithInterval | None
    ] = ()  # The first rows' intervals, in percent of a common scale.


class Page(NamedTuple):
    """The text of a report. `report.html` refers to the fields by name."""

    title: str
    verdict: str
    facts: dict[str, str]
    titles: dict[str, str]  # By metric name.
    before_plots: list[Section]
    after_plots: list[Section]
    gate_sections: Sequence[Section] = ()  # These directly follow the verdict.
    gate: GateReport | None = None
    leaderboard: Leaderboard | None = None

    def iterate_texts(self) -> Iterator[str]:
        """Yield every string that may contain a glossary term."""
        headline = self.gate.format_headline() if self.gate else ""
        yield from (self.verdict, *self.facts.values(), headline)
        for section in (*self.gate_sections, *self.before_plots, *self.after_plots):
            yield from (section.title, section.caption, *(c for row in section.table for c in row))


def build_comparison_page(
    leaderboard: Leaderboard, gate: GateReport | None, facts: dict[str, str]
) -> Page:
    after_plots = [_build_test_section(leaderboard)] if len(leaderboard.all_tests["model"]) else []
    gate_lists_regressions = gate is not None and 0 < gate.check.regression_count <= _MAX_GATE_ROWS
    if not gate_lists_regressions:
        caption = "These are significant, allowing for all the groups and models of a metric."
        for table in leaderboard.build_worse_group_tables(MAX_REPORT_ROWS):
            after_plots.append(Section("Worse in groups", caption, table, text_column_count=3))
    return Page(
        title="Model comparison",
        verdict=leaderboard.format_verdict(),
        facts=facts,
        titles=leaderboard.titles,
        before_plots=list(_build_metric_sections(leaderboard)),
        after_plots=[*after_plots, *_build_group_sections(leaderboard)],
        gate_sections=[] if gate is None else list(_build_gate_sections(gate)),
        gate=gate,
        leaderboard=leaderboard,
    )


def build_evaluation_page(
    summary: str, values: text_tables.TextTable, per_class: Columns | None, facts: dict[str, str]
) -> Page:
    after_plots = []
    if per_class is not None:
        columns = (column[:MAX_REPORT_ROWS].tolist() for column in per_class.values())
        rows = [
            (str(label), f"{support:,.10g}", *map(text_tables.format_number, class_values))
            for label, support, *class_values in zip(*columns, strict=True)
        ]
        table = text_tables.append_omitted_count([list(per_class), *rows], len(per_class["class"]))
        after_plots = [Section("Classes", "", table)]
    titles = {name: name for name, _ in values[1:]}
    return Page(
        "Model evaluation",
        f"{summary}.",
        facts,
        titles,
        [Section("Metrics", "", values)],
        after_plots,
    )


def _build_gate_sections(gate: GateReport) -> Iterator[Section]:
    if table := gate.build_regression_table(_MAX_GATE_ROWS):
        reference = gate.leaderboard.reference
        caption = f"The difference is the model less {reference}. The surest comes first."
        yield Section("Regressions", caption, table, text_column_count=3)
    if table := gate.build_requirement_table(_MAX_GATE_ROWS):
        yield Section("Requirements", "", table, text_column_count=2)


def _build_metric_sections(leaderboard: Leaderboard) -> Iterator[Section]:
    caption = f"Best {leaderboard.primary_title} first; {leaderboard.task_description}."
    if leaderboard.p_values:
        caption += (
            f" Each model is tested against {leaderboard.reference} on the same rows, so a"
            " difference can be real even where two intervals overlap."
        )
    bars = _scale_intervals(
        [
            leaderboard.estimates.get((model, leaderboard.primary_metric))
            for model in leaderboard.models[:MAX_REPORT_ROWS]
        ]
    )
    yield Section(
        "Leaderboard",
        caption,
        text_tables.truncate_table(leaderboard.build_ranking_table(), MAX_REPORT_ROWS),
        bars=bars,
    )
    if len(leaderboard.titles) > 1:
        table = text_tables.truncate_table(
            leaderboard.build_secondary_table(intervals=True), MAX_REPORT_ROWS
        )
        has_intervals = any("\n" in cell for row in table for cell in row[1:])
        caption = f"Below a value is its {leaderboard.interval_title}, where it has one."
        yield Section("Other metrics", caption if has_intervals else "", table)


def _build_group_sections(leaderboard: Leaderboard) -> Iterator[Section]:
    caption = f"{WORSE_MARK} marks a value that is significantly worse."
    for table in leaderboard.build_group_tables(MAX_REPORT_ROWS, marked=True):
        is_marked = any(WORSE_MARK in cell for row in table for cell in row[2:])
        yield Section("Groups", caption if is_marked else "", table)


def _build_test_section(leaderboard: Leaderboard) -> Section:
    caption = (
        "The difference is the model less the other. Holm's p allows for all tests of a metric."
    )
    tests = leaderboard.all_tests
    if len(tests["model"]) > _MAX_ALL_PAIRS_TESTS:
        tests = leaderboard.tests
        caption += f" Only the tests against {leaderboard.reference} are shown."
    shown = select_rows(tests, slice(MAX_REPORT_ROWS))
    differences = leaderboard.format_difference_columns(shown)
    columns = {
        "metric": differences.pop("metric"),
        "model": shown["model"],
        "against": shown["baseline"],
        "test": [_TEST_METHOD_TITLES.get(method, method) for method in shown["method"]],
        **differences,
        "p": map(text_tables.format_p_value, shown["p_value"]),
        "p (Holm)": map(text_tables.format_p_value, shown["p_adjusted"]),
    }
    table = text_tables.build_table(columns, len(tests["model"]))
    return Section("Paired tests", caption, table, text_column_count=4)


def _scale_intervals(estimates: list[ValueWithInterval | None]) -> list[ValueWithInterval | None]:
    """Rescale all intervals to a common range of 0 to 100. A missing interval becomes a point."""
    bounds = [
        bound for estimate in estimates if estimate for bound in estimate if math.isfinite(bound)
    ]
    if len(estimates) < 2 or len(set(bounds)) < 2:
        return []
    low, high = min(bounds), max(bounds)

    def rescale(estimate: ValueWithInterval) -> ValueWithInterval:
        finite_bounds = (bound if math.isfinite(bound) else estimate.value for bound in estimate)
        return ValueWithInterval(
            *(round(100 * (bound - low) / (high - low), 1) for bound in finite_bounds)
        )

    return [
        rescale(estimate) if estimate and math.isfinite(estimate.value) else None
        for estimate in estimates
    ]


_METRIC_DEFINITIONS = {
    "roc_auc": "How often a positive row scores above a negative one. 0.5 is chance, 1 is perfect.",
    "gini": "Twice the ROC AUC, less 1. 0 is chance, 1 is perfect.",
    "group_roc_auc": "The ROC AUC within each group or query, averaged by their size.",
    "average_precision": "The precision at each positive row, averaged. Chance gives the share of "
    "positives.",
    "ks": "The widest gap between the shares of positives and of negatives above any threshold.",
    "break_even": "The precision when as many rows are flagged as are positive.",
    "accuracy": "The share of rows that are decided rightly.",
    "error_rate": "The share of rows that are decided wrongly. Lower is better.",
    "balanced_accuracy": "The recall of each class, averaged.",
    "top_k_accuracy": "The share of rows whose class is among that many best-scored ones.",
    "precision": "Of the rows that are flagged, the share that are positive.",
    "recall": "Of the positive rows, the share that are flagged.",
    "specificity": "Of the negative rows, the share that are not flagged.",
    "fpr": "The false positive rate: of the negative rows, the share that are flagged. Lower is "
    "better.",
    "npv": "Of the rows that are not flagged, the share that are negative.",
    "f1": "A mean of precision and recall, which is high only if both are.",
    "jaccard": "Of the rows that are positive or flagged, the share that are both.",
    "youden": "Recall less the false positive rate. 0 is chance.",
    "lift": "How many times likelier a flagged row is to be positive than any row.",
    "mcc": "The correlation between the decisions and the labels. 0 is chance, 1 is perfect.",
    "kappa": "The agreement with the labels beyond chance. 0 is chance, 1 is perfect.",
    "cost": "The cost per row, at these prices of false alarms and misses. Lower is better.",
    "net_benefit": "True positives per row, less false ones at the odds of the threshold.",
    "log_loss": "How surprised the probabilities are by the labels. Lower is better.",
    "normalized_entropy": "Log loss, over that of predicting the base rate. Lower is better.",
    "brier": "The mean squared error of the probabilities. Lower is better.",
    "calibration_error": "The mean gap between predicted and observed rates. Lower is better.",
    "calibration_ratio": "Predicted positives over observed ones. Nearest to 1 is best.",
    "calibration_slope": "Below 1 the probabilities are too extreme, and above 1 too timid.",
    "calibration_intercept": "Below 0 the probabilities are too high, and above 0 too low.",
    "ndcg": "How near each query's order is to the best one, with the top counting most.",
    "mrr": "1 over the rank of each query's first relevant row, averaged.",
    "map": "The average precision within each query, averaged.",
    "hit_rate": "The share of queries with a relevant row in the top.",
}
_OPTION_DEFINITIONS = {
    r"roc_auc@": "Only thresholds up to that false positive rate count.",
    r".*@[\d.e+]+%?$": "Only that many of the best-scored rows count.",
    r".*@(fpr|precision|recall|specificity)=": "It is the best among thresholds within that limit.",
}
_AVERAGE_DEFINITIONS = {
    "micro": "The rows of all classes are pooled.",
    "macro": "Each class counts equally.",
    "weighted": "Each class counts by its size.",
}
# Each (term, definition) is listed if its key occurs in the report.
_TERM_DEFINITIONS = {
    "interval": (
        "Interval",
        "Where the value could lie on other rows drawn the same way. It does not cover a shift in "
        "the data.",
    ),
    "p (Holm)": (
        "p (Holm)",
        "How often chance alone would give such a difference, allowing for all the tests made.",
    ),
    "too close": ("Too close", "These rows cannot tell the two apart. They may still differ."),
    "baseline": ("Baseline", "The model that the others are tested against."),
    "egression": (  # In either letter case.
        "Regression",
        "A model is worse than the baseline, by more than chance and any margin can explain.",
    ),
    "threshold": ("Threshold", "A row is flagged as positive from this score up."),
    "macro": ("Macro average", "The mean over the classes, each of which counts equally."),
    "vary together": ("Cluster", "Rows that belong together, such as one user's."),
    "DeLong": ("DeLong", "The usual paired test of two ROC AUCs."),
    "McNemar": ("McNemar", "A paired test on the rows that only one of two models gets right."),
    "influence": ("Influence", "A paired test, from how far each row moves the two values."),
    "bootstrap": ("Bootstrap", "A paired test, from drawing the rows again many times."),
    "ROC curves": (
        "ROC curve",
        "Recall against false alarms, at each threshold. Higher is better.",
    ),
    "Calibration curves": (
        "Calibration",
        "Whether rows that are given 10% are positive 10% of the time. The diagonal is perfect.",
    ),
    "Confusion matrix": ("Confusion matrix", "The rows, by their true and their predicted class."),
}


def describe_metric(name: str) -> str:
    """Return the glossary definition of the metric `name`, with its option and averaging."""
    name, separator, option = "".join(name.lower().split()).partition("@")
    base, _, average = name.rpartition("_")
    if average not in _AVERAGE_DEFINITIONS:
        base, average = name, ""
    base = re.sub(r"^f[\d.]+$", "f1", re.sub(r"^top_\d+", "top_k", METRIC_ALIASES.get(base, base)))
    if base not in _METRIC_DEFINITIONS:
        return "A metric that the author of this report defined."
    canonical = base + separator + option
    option_text = next(
        (text for pattern, text in _OPTION_DEFINITIONS.items() if re.match(pattern, canonical)), ""
    )
    return " ".join(
        filter(None, [_METRIC_DEFINITIONS[base], option_text, _AVERAGE_DEFINITIONS.get(average)])
    )


def build_glossary(texts: Iterable[str], titles: dict[str, str]) -> dict[str, str]:
    """Return the glossary: each metric by its title, then the other terms in `texts`."""
    text = " ".join(texts)
    general_terms = dict(entry for phrase, entry in _TERM_DEFINITIONS.items() if phrase in text)
    return {title: describe_metric(name) for name, title in titles.items()} | general_terms


def describe_input(
    row_count: int,
    plot_data: PlotData,
    *,
    is_weighted: bool,
    ignored_row_count: int | None = 0,
    unit_counts: Mapping[str, int | None] | None = None,
    group_counts: Mapping[str, int] | None = None,
) -> dict[str, str]:
    """Return the report's description of the input, by heading.

    `unit_counts` has the number of clusters, queries and folds, for those that were passed.
    `group_counts` has the number of groups in each slicing.
    """
    facts = {"Rows": f"{row_count:,}", "Task": f"{plot_data.task}, {plot_data.describe_task()}"}
    if (prevalence := plot_data.compute_prevalence()) is not None:
        facts["Positives"] = f"{100 * prevalence:.3g}% of the {'weight' if is_weighted else 'rows'}"
    facts["Weights"] = "each row counts by its weight" if is_weighted else "none"
    if unit_counts is not None:
        if "queries" not in unit_counts:
            facts["Clusters"] = "none, so the rows are taken to be independent"
        for name, count in unit_counts.items():
            count_text = "given" if count is None else f"{count:,}"  # Dask does not count clusters.
            facts[name.title()] = count_text + ", whose rows vary together" * (name != "folds")
    if group_counts:
        descriptions = [
            f"{title} ({format_count(count, 'group')})" for title, count in group_counts.items()
        ]
        facts["Groups"] = format_list(descriptions, 10, str)
    ignored = "any rows" if ignored_row_count is None else format_count(ignored_row_count, "row")
    return facts | {
        "Left out": "no rows" if ignored_row_count == 0 else f"{ignored} with the ignored label"
    }
