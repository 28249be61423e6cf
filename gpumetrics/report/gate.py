"""Formatting of a release check as sentences and tables."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inference.gate import MAX_UNTESTED_FRACTION, BaselineCheck, ReleaseCheck
from gpumetrics.inference.gate_options import Requirement
from gpumetrics.report.leaderboard import Leaderboard
from gpumetrics.report.text_tables import (
    TextTable,
    build_table,
    format_interval,
    format_number,
    format_p_value,
    format_text_table,
    truncate_table,
    wrap_text,
)
from gpumetrics.utils.formatting import format_count, join_with_conjunction, truncate_sentences
from gpumetrics.utils.tables import Columns, is_overall, select_rows

_ENFORCED_HEADLINES = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}
_UNTESTED_METRIC_SENTENCES = {
    "no value": "{model} has no {metrics}, unlike {baseline}",
    "no baseline value": "{baseline} has no {metrics} to test {model} against",
    "no test": "There is no test of {model} against {baseline} in {metrics}",
}


class GateReport(NamedTuple):
    """Formats a `ReleaseCheck` for the terminal and the HTML report."""

    leaderboard: Leaderboard
    check: ReleaseCheck
    is_enforced: bool = True  # False if the report shows the check without a requested gate.

    def format_headline(self) -> str:
        status, count = self.check.status, self.check.regression_count
        if self.is_enforced:
            return f"The release gate {_ENFORCED_HEADLINES[status]}"
        if status == "inconclusive":
            return "The check for regressions is inconclusive"
        return f"{format_count(count, 'regression') if count else 'No regression'} found"

    def list_reasons(self) -> list[str]:
        """Return the sentences that explain the status, those that decide it first."""
        missing, requirements = self._describe_missing_predictions(), self._describe_requirements()
        if (check := self.check.baseline_check) is None:
            return [*missing, *requirements]
        regressions = self._describe_regressions(check)
        untested = [*self._describe_untested_metrics(check), *self._describe_untested_groups(check)]
        if self.check.status == "inconclusive":
            reasons = [*untested, *regressions, *requirements]
        else:
            reasons = [*missing, *regressions, *requirements, *untested]
        if check.excluded_metrics:
            names = join_with_conjunction(check.excluded_metrics, 8)
            reasons.append(
                f"The gate leaves out {names}, undefined for {self.leaderboard.reference}."
            )
        return [*reasons, *self._explain_disagreements(check)]

    def format_summary(self) -> str:
        return " ".join([f"{self.format_headline()}.", *self.list_reasons()])

    def format_text(self, max_rows: int | None) -> str:
        tables = map(format_text_table, self.build_tables(max_rows))
        return "\n\n".join([wrap_text(self.format_summary()), *tables])

    def _describe_missing_predictions(self) -> list[str]:
        sentences = [
            f"{model} has no prediction for {format_count(row_count, 'row')}"
            + (f", in {join_with_conjunction(groups)}." if groups else ".")
            for model, row_count, groups in self.check.missing_predictions
        ]
        advice = ["If a column is no model, name the models with --score."] if sentences else []
        return [*truncate_sentences(sentences, "model"), *advice]

    def _describe_regressions(self, check: BaselineCheck) -> list[str]:
        regressions, margins = check.regressions, set(check.margins.values())
        worse = f"worse than {self.leaderboard.reference}"
        if any(margin.amount for margin in margins):
            worse += f" by more than {'the margin' if len(margins) > 1 else margins.pop()}"
        if not self.check.regression_count:
            if self.check.status == "inconclusive" or self.check.missing_predictions:
                return [f"In what was tested, no model is shown to be {worse}."]
            scope = (
                ", on all rows or in any group"
                if len(self.leaderboard.group_tests["model"])
                else ""
            )
            return [f"No model is shown to be {worse}{scope}."]
        sentences = [
            f"{model} is {worse} "
            f"{self._format_scope(select_rows(regressions, regressions['model'] == model))}."
            for model in dict.fromkeys(regressions["model"])
        ]
        return truncate_sentences(sentences, "model")

    def _format_scope(self, tests: Columns) -> str:
        overall = is_overall(tests)
        scopes = ["on all rows"] if overall.any() else []
        if groups := list(
            dict.fromkeys(self.leaderboard.format_group_names(select_rows(tests, ~overall)))
        ):
            scopes.append(f"in {join_with_conjunction(groups)}")
        return " and ".join(scopes)

    def _describe_untested_metrics(self, check: BaselineCheck) -> list[str]:
        metric_names: dict[tuple[str, str], list[str]] = {}
        for model, metric, reason in check.untested_metrics:
            metric_names.setdefault((model, reason), []).append(metric)
        sentences = [
            _UNTESTED_METRIC_SENTENCES[reason].format(
                model=model,
                baseline=self.leaderboard.reference,
                metrics=join_with_conjunction(names, 8, "or"),
            )
            + ": see the notes."
            for (model, reason), names in metric_names.items()
        ]
        return truncate_sentences(sentences, "model")

    def _describe_untested_groups(self, check: BaselineCheck) -> list[str]:
        sentences = []
        for untested in check.untested_groups:
            by, groups, _ = untested.groups
            names = self.leaderboard.format_group_names(
                {"by": np.full(len(groups), by), "group": groups}
            )
            limit = f", where a pass allows {MAX_UNTESTED_FRACTION:.0%}" * untested.prevents_pass
            sentences.append(
                f"{untested.model} has no test of any metric in "
                f"{format_count(len(names), 'group')} ({join_with_conjunction(names)}), "
                f"with {100 * untested.row_fraction:.3g}% of the rows{limit}."
            )
        if sentences:
            return truncate_sentences(sentences, "model")
        table = check.tests.table
        differs = np.nan_to_num(table["difference"]) != 0
        is_untested = np.isnan(check.tests.p_values) & differs & ~is_overall(table)
        if not is_untested.any():
            return []
        return [f"Some metrics have no test {self._format_scope(select_rows(table, is_untested))}."]

    def _explain_disagreements(self, check: BaselineCheck) -> Iterator[str]:
        """Yield why the gate differs from a verdict in the tables, wherever it does."""
        tests, is_marked_worse = check.tests, check.tests.table["verdict"] == "worse"
        if (tolerated := is_marked_worse & ~tests.is_regression).any():
            has_margin = any(margin.amount for margin in check.margins.values())
            yield (
                f"The tables mark {self._format_tests(tests.table, tolerated)} as worse, which is "
                f"not significant once the gate {'allows the margin and ' * has_margin}adjusts "
                f"for {format_count(tests.family_size, 'test')}."
            )
        if (unmarked := tests.is_regression & ~is_marked_worse).any():
            yield (
                f"The tables do not mark {self._format_tests(tests.table, unmarked)} as worse, "
                "since their tests are two-sided and the gate's are one-sided."
            )

    def _format_tests(self, table: Columns, mask: HostArray) -> str:
        tests = select_rows(table, mask)
        models = join_with_conjunction(list(dict.fromkeys(tests["model"])))
        titles = join_with_conjunction(
            [self.leaderboard.titles[name] for name in dict.fromkeys(tests["metric"])]
        )
        return f"the {titles} of {models} {self._format_scope(tests)}"

    def _describe_requirements(self) -> Iterator[str]:
        requirements = self.check.requirements
        for rule in dict.fromkeys(requirement.rule for requirement in requirements):
            failing = [r.model for r in requirements if r.rule == rule and not r.is_met]
            verb = "miss" if failing[1:] else "misses"
            yield (
                f"{join_with_conjunction(failing)} {verb} {rule}." if failing else f"{rule} is met."
            )

    def build_regression_table(self, max_rows: int | None) -> TextTable | None:
        if self.check.baseline_check is None or not self.check.regression_count:
            return None
        shown = select_rows(self.check.baseline_check.regressions, slice(max_rows))
        columns = {
            "regression in": np.where(
                is_overall(shown), "all rows", self.leaderboard.format_group_names(shown)
            ).tolist(),
            "model": shown["model"],
            **self.leaderboard.format_difference_columns(shown),
            "p (Holm)": map(format_p_value, shown["p_adjusted"]),
        }
        return build_table(columns, self.check.regression_count)

    def build_requirement_table(self, max_rows: int | None) -> TextTable | None:
        """Return a row for each requirement, the missed ones first."""
        rows = [
            (
                r.rule,
                r.model,
                format_number(r.value),
                _format_requirement_interval(r),
                "met" if r.is_met else "missed",
            )
            for r in sorted(self.check.requirements, key=lambda requirement: requirement.is_met)
        ]
        header = "requirement", "model", "value", self.leaderboard.interval_title, "result"
        return truncate_table([header, *rows], max_rows) if rows else None

    def build_tables(self, max_rows: int | None) -> list[TextTable]:
        tables = self.build_regression_table(max_rows), self.build_requirement_table(max_rows)
        return [table for table in tables if table]


def _format_requirement_interval(requirement: Requirement) -> str:
    if requirement.low is None:
        return "-"
    return format_interval(
        requirement.low, math.inf if requirement.high is None else requirement.high
    )
