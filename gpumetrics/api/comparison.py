"""`Comparison`, the result of `compare`, and `ReleaseDecision`, the result of its gate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from gpumetrics.api.results import Result
from gpumetrics.exceptions import InputError, emit_warning
from gpumetrics.inference.gate import (
    BaselineCheck,
    DroppedRowCounts,
    GateInputs,
    ReleaseCheck,
    ReleaseStatus,
)
from gpumetrics.inference.gate_options import (
    Margin,
    MarginSpec,
    Requirement,
    Rule,
    evaluate_rules,
    find_metric_name,
    parse_margins,
)
from gpumetrics.report import text_tables
from gpumetrics.report.gate import GateReport
from gpumetrics.report.leaderboard import Leaderboard
from gpumetrics.report.page import Page, build_comparison_page
from gpumetrics.report.plot_data import PlotData
from gpumetrics.utils.formatting import format_list
from gpumetrics.utils.optional_imports import require_plot_extra
from gpumetrics.utils.tables import (
    Columns,
    add_empty_group_columns,
    concatenate_tables,
    is_overall,
    select_rows,
    to_records,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ReleaseDecision:
    """Whether the candidates may replace the baseline. It is true only if `status` is "pass".

    Attributes
    ----------
    status : {"pass", "fail", "inconclusive"}
        It fails if a regression is shown or a requirement is missed. Otherwise it is inconclusive
        if `unresolved` has a row.
    reasons : list of str
        The sentences that explain the status.
    regressions : dict of str to ndarray
        As `Comparison.regressions` returns them.
    unresolved : dict of str to ndarray
        What could not be tested and prevents a pass. The columns are `model`, `metric`, `by`,
        `group`, `rows` and `reason`. `group` is None for a metric on all rows, and `metric` is None
        for a group with no test of any metric.
    """

    status: ReleaseStatus
    reasons: list[str]
    regressions: Columns
    unresolved: Columns
    _text: str

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        return self._text


class ComparisonDict(TypedDict):
    """The JSON form of a `Comparison`, with one dict per table row."""

    rows: int
    backend: str
    metrics: list[dict[str, str | float | None]]
    tests: list[dict[str, str | float | None]]
    notes: list[str]
    group_tests: list[dict[str, str | float | None]]


@dataclass(repr=False, eq=False, kw_only=True)
class Comparison(Result):
    """Models ranked on the same rows. It prints as a leaderboard.

    Its tables are dicts of columns, which `pandas.DataFrame` and `polars.DataFrame` take.

    Attributes
    ----------
    rows : int
        The number of rows.
    backend : {"cpu", "cuda"}
        The backend that computed the values.
    metrics : dict of str to ndarray
        The columns are `model`, `group`, `metric`, `value`, `low`, `high`, `by`, `rows` and
        `standard_error`. The values of all rows, whose `group` and `by` are None, come before
        those of the groups. The best model comes first.
    tests : dict of str to ndarray
        The columns are `model`, `baseline`, `metric`, `method`, `difference`, `low`, `high`,
        `statistic`, `p_value`, `p_adjusted`, `verdict` and `standard_error`.
    group_tests : dict of str to ndarray
        The same columns, and `by` and `group`, for each model against the baseline or the leader.
    confidence : float or None
        The level of the intervals, or None if intervals and tests were skipped.
    baseline : str or None
        The model that the others were tested against, or None if all pairs were tested.
    titles : dict of str to str
        The heading of each metric, starting with the one that ranks the models.
    sketches : dict of str to PlotData
        Each model's `classes`, `curves`, `calibration` and `confusion_matrix`, best model first.
    notes : list of str
        Messages about omitted or undefined values, and anything else that affects the result.
    facts : dict of str to str
        The report's description of the input. You may add entries, such as the data's version.
    """

    rows: int
    backend: str
    metrics: Columns
    tests: Columns
    group_tests: Columns
    confidence: float | None
    baseline: str | None
    titles: dict[str, str]
    sketches: dict[str, PlotData]
    notes: list[str]
    facts: dict[str, str]
    _gate_inputs: GateInputs
    _gate: GateReport | None = None  # Set by the command line.

    def check_release(
        self, margin: MarginSpec = None, require: str | Sequence[str] = ()
    ) -> ReleaseDecision:
        """Decide whether the other models may replace the baseline.

        Parameters
        ----------
        margin : float, str, list or mapping, optional
            By how much a metric may be worse: ``0.002`` for all metrics, ``"1%"`` of the baseline's
            value, or ``"roc_auc=0.002"`` for one. A list combines these, and a mapping gives them
            by metric. A metric with none has a margin of 0.
        require : str or list of str, optional
            Rules such as ``"recall >= 0.6"``, which every model but the baseline must meet on all
            rows. With no baseline, only these are checked.

        Returns
        -------
        ReleaseDecision
            Its `status` is "pass", "fail" or "inconclusive", and its `reasons` say why.
        """
        rule_texts = [require] if isinstance(require, str) else require
        rules = [Rule.from_text(text) for text in rule_texts]
        metrics = self._gate_inputs.metrics
        names = {rule.metric: find_metric_name(rule.metric, metrics, "require") for rule in rules}
        requirements = evaluate_rules(rules, self._list_candidates(), self.metrics, names)
        only_rules = bool(rules) and self.baseline is None and margin is None
        gate = self._build_gate(None if only_rules else parse_margins(margin), requirements)
        baseline_check = gate.check.baseline_check
        no_regressions = select_rows(self.group_tests, slice(0))
        return ReleaseDecision(
            status=gate.check.status,
            reasons=gate.list_reasons(),
            regressions=no_regressions if baseline_check is None else baseline_check.regressions,
            unresolved=gate.check.unresolved,
            _text=gate.format_text(text_tables.MAX_PRINTED_ROWS),
        )

    def regressions(self, margin: MarginSpec = 0.0) -> Columns:
        """Find where a model is worse than the baseline, on all rows or in a group.

        The tests are one-sided, with Holm's adjustment over all of them together. So models that
        are no worse than the margin allows fail at most 1 - `confidence` of the time. An empty
        table is no pass: `check_release` also accounts for what could not be tested.

        Parameters
        ----------
        margin : float, str, list or mapping, default 0.0
            As in `check_release`.

        Returns
        -------
        dict of str to ndarray
            The columns of `group_tests`, with a row for each regression, most significant first.
            `group` is None for all rows. The statistic and p-values are those against the margin.
        """
        check = self._check_against_baseline(parse_margins(margin))
        test_counts = Counter(self.tests["metric"].tolist())
        if incomplete_metrics := [
            name for name in self.titles if test_counts[name] < len(self.sketches) - 1
        ]:
            emit_warning(
                f"Not every model is gated on {', '.join(incomplete_metrics)}, "
                "since not all have a value."
            )
        tests = check.tests
        is_untested = np.isnan(tests.p_values) & tests.exceeds_margin & is_overall(tests.table)
        if untested := to_records(select_rows(tests.table, is_untested)):
            names = format_list(
                [f"{row['metric']} of {row['model']!r}" for row in untested], 5, str
            )
            emit_warning(
                f"These are worse than the baseline's, but have no test: {names}. See the notes."
            )
        return check.regressions

    def plot_differences(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """Plot each model minus the baseline or best model, by metric and group, with intervals.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.
        metric : str, optional
            The one metric to show. By default it shows all, with the groups of the first and
            wherever a model is worse.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report.comparison_plots import DifferencePlot

        metrics = list(self.titles) if metric is None else [metric]
        return DifferencePlot(self._build_leaderboard(), metrics).draw_plot(ax)

    def to_dict(self) -> ComparisonDict:
        """Convert the result to strict JSON, in which NaN is None.

        Returns
        -------
        dict
            It has `rows`, `backend`, `notes`, and a dict for each row of `metrics`, `tests` and
            `group_tests`.
        """
        return {
            "rows": self.rows,
            "backend": self.backend,
            "metrics": to_records(self.metrics),
            "tests": to_records(self.tests),
            "notes": list(self.notes),
            "group_tests": to_records(self.group_tests),
        }

    def _build_leaderboard(self) -> Leaderboard:
        """Build a leaderboard. It is not cached, because users may modify the attributes."""
        return Leaderboard(
            rows=self.rows,
            metrics=self.metrics,
            tests=self.tests,
            group_tests=self.group_tests,
            confidence=self.confidence,
            baseline=self.baseline,
            titles=self.titles,
            sketches=self.sketches,
        )

    def _build_overview(self, max_rows: int | None) -> tuple[str, list[text_tables.TextTable]]:
        leaderboard = self._build_leaderboard()
        overall = [
            table
            for table in (leaderboard.build_ranking_table(), leaderboard.build_secondary_table())
            if table[0][1:]
        ]
        value_tables = [text_tables.truncate_table(table, max_rows) for table in overall]
        test_tables = [
            *leaderboard.build_difference_tables(max_rows),
            *leaderboard.build_worse_group_tables(max_rows),
        ]
        return leaderboard.format_verdict(), [
            *value_tables,
            *test_tables,
            *leaderboard.build_group_tables(max_rows),
        ]

    def _get_plot_data(self) -> dict[str, PlotData]:
        return self.sketches

    def _build_page(self) -> Page:
        gate = self._gate
        can_gate = self.baseline is not None and self.confidence is not None
        if gate is None and can_gate and len(self.sketches) > 1:
            gate = self._build_gate({}, [])._replace(is_enforced=False)
        return build_comparison_page(self._build_leaderboard(), gate, self.facts)

    def _list_candidates(self) -> list[str]:
        if not (candidates := [model for model in self.sketches if model != self.baseline]):
            raise InputError(
                "no_candidates",
                "The only model is the baseline, {baseline!r}, so none is gated.",
                baseline=self.baseline,
            )
        return candidates

    def _build_gate(
        self,
        margins: dict[str | None, Margin] | None,
        requirements: list[Requirement],
        missing_predictions: Sequence[tuple[str, int, list[str]]] = (),
        dropped_rows: DroppedRowCounts | None = None,
    ) -> GateReport:
        """Run the release check. `margins=None` skips the tests against the baseline."""
        baseline_check = (
            None if margins is None else self._check_against_baseline(margins, dropped_rows)
        )
        check = ReleaseCheck(self.rows, baseline_check, requirements, missing_predictions)
        return GateReport(self._build_leaderboard(), check)

    def _check_against_baseline(
        self, margins: dict[str | None, Margin], dropped_rows: DroppedRowCounts | None = None
    ) -> BaselineCheck:
        if self.baseline is None or self.confidence is None:
            raise InputError(
                "no_baseline_tests",
                "Regressions need tests against a baseline, but this comparison has "
                "baseline={baseline!r} and confidence={confidence!r}: pass {@baseline} to "
                "compare, and leave {@confidence} on.",
                baseline=self.baseline,
                confidence=self.confidence,
            )
        tests = concatenate_tables([add_empty_group_columns(self.tests), self.group_tests])
        candidates = [model for model in self.sketches if model != self.baseline]
        return BaselineCheck.from_tests(
            tests, self._gate_inputs, candidates, margins, self.confidence, dropped_rows or {}
        )
