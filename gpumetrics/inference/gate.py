"""The release gate: one-sided tests against a margin, what is untested, and the status."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inference.distributions import adjust_holm, compute_t_survival
from gpumetrics.inference.gate_options import GatedMetric, Margin, Requirement, resolve_margins
from gpumetrics.utils.tables import Columns, concatenate_tables, is_overall, select_rows


class LossEstimates(NamedTuple):
    """Two estimates of the loss in each test, which differ only for a metric with a target."""

    loss: HostArray
    loss_error: HostArray
    other_loss: HostArray
    other_loss_error: HostArray
    degrees_of_freedom: HostArray
    baseline_value: HostArray
    is_identical: HostArray  # 1 where the model's predictions are the baseline's, else 0


class MarginTests(NamedTuple):
    """Each array has an entry for each row of `table`: all rows first, and then the groups."""

    table: Columns  # the paired tests, with the two-sided verdicts that the leaderboard shows
    statistics: HostArray
    p_values: HostArray  # NaN where there is no test
    adjusted_p_values: HostArray
    exceeds_margin: HostArray  # by the estimate alone
    is_regression: HostArray
    family_size: int  # the number of tests that Holm's adjustment covers

    def build_regression_table(self) -> Columns:
        """Return the rows that are regressions, the lowest p-value first."""
        indices = np.flatnonzero(self.is_regression)
        indices = indices[self.p_values[indices].argsort(kind="stable")]
        one_sided = {
            "statistic": self.statistics,
            "p_value": self.p_values,
            "p_adjusted": self.adjusted_p_values,
        }
        verdicts = np.full(len(indices), "worse", object)
        return select_rows(self.table | one_sided, indices) | {"verdict": verdicts}


def run_margin_tests(
    tests: Columns, losses: LossEstimates, margins: dict[str, Margin], confidence: float
) -> MarginTests:
    """Test each loss against its margin, with Holm's adjustment over all the tests.

    A test of identical predictions cannot reject, so it is not counted (Tarone's principle).
    """
    excesses = np.array([losses.loss, losses.other_loss])
    errors = np.array([losses.loss_error, losses.other_loss_error])
    for metric, margin in margins.items():
        if margin.amount:
            mask = tests["metric"] == metric
            unit = abs(losses.baseline_value[mask]) / 100 if margin.is_percent else 1
            excesses[:, mask] -= margin.amount * unit
    with np.errstate(all="ignore"):
        statistics = np.where(errors == 0, 0, excesses / errors).min(axis=0)
    p_values = compute_t_survival(statistics, losses.degrees_of_freedom)
    is_counted = ~np.isnan(p_values) & (losses.is_identical == 0)
    adjusted = adjust_holm(np.where(is_counted, p_values, np.nan))
    return MarginTests(
        table=tests,
        statistics=statistics,
        p_values=p_values,
        adjusted_p_values=adjusted,
        exceeds_margin=excesses.min(axis=0) > 0,
        is_regression=adjusted < 1 - confidence,
        family_size=int(is_counted.sum()),
    )


# Groups with no test may hold up to this fraction of the rows in a gate that passes.
MAX_UNTESTED_FRACTION = 0.01

# The rows that were dropped before the comparison, by slicing and then by group name.
type DroppedRowCounts = Mapping[str, Mapping[str, int]]


class SlicingGroups(NamedTuple):
    """The groups of one entry of `by`, named as the columns of the result tables are."""

    by: HostArray
    group: HostArray
    rows: HostArray


class UntestedMetric(NamedTuple):
    """A gated metric in which a candidate has no test on all rows."""

    model: str
    metric: str
    reason: Literal["no value", "no baseline value", "no test"]


class UntestedGroups(NamedTuple):
    """The groups of one slicing in which a candidate has no test of any gated metric."""

    model: str
    groups: SlicingGroups
    row_fraction: float

    @property
    def prevents_pass(self) -> bool:
        return self.row_fraction > MAX_UNTESTED_FRACTION


def find_excluded_metrics(metrics: dict[str, GatedMetric]) -> list[str]:
    """Return the default metrics that are undefined for the baseline, unless that is all."""
    excluded = [
        n for n, metric in metrics.items() if metric.is_default and not metric.has_baseline_value
    ]
    return excluded if len(excluded) < len(metrics) else []


def find_untested_metrics(
    tests: MarginTests, candidates: list[str], metrics: dict[str, GatedMetric]
) -> Iterator[UntestedMetric]:
    table, excluded = tests.table, find_excluded_metrics(metrics)
    overall = np.flatnonzero(is_overall(table))
    indices = {(table["model"][index], table["metric"][index]): index for index in overall}
    for model in candidates:
        for name, metric in metrics.items():
            index = indices.get((model, name))
            if name in excluded or (index is not None and not np.isnan(tests.p_values[index])):
                continue
            if not metric.has_baseline_value:
                yield UntestedMetric(model, name, "no baseline value")
            elif index is None or np.isnan(table["difference"][index]):
                yield UntestedMetric(model, name, "no value")
            else:
                yield UntestedMetric(model, name, "no test")


def find_untested_groups(
    tests: MarginTests,
    candidates: list[str],
    slicings: list[SlicingGroups],
    dropped_rows: DroppedRowCounts,
) -> Iterator[UntestedGroups]:
    """A group's size includes its dropped rows, so dropping them does not hide the group."""
    model_indices = {model: index for index, model in enumerate(candidates)}
    for slicing in slicings:
        # The tests of a slicing come in blocks: one for each model and metric, with every group.
        group_count, mask = len(slicing.rows), tests.table["by"] == slicing.by.item()
        block_models = [model_indices[model] for model in tests.table["model"][mask][::group_count]]
        is_tested = np.zeros((len(candidates), group_count), bool)
        has_test = ~np.isnan(tests.p_values[mask]).reshape(-1, group_count)
        np.logical_or.at(is_tested, np.array(block_models, np.intp), has_test)
        by, names, row_counts = _add_dropped_rows(slicing, dropped_rows.get(slicing.by.item(), {}))
        is_tested = np.pad(is_tested, [(0, 0), (0, len(names) - group_count)])
        for model, is_untested in zip(candidates, ~is_tested, strict=True):
            if is_untested.any():
                groups = SlicingGroups(by, names[is_untested], row_counts[is_untested])
                yield UntestedGroups(model, groups, float(groups.rows.sum() / row_counts.sum()))


def _add_dropped_rows(slicing: SlicingGroups, dropped_counts: Mapping[str, int]) -> SlicingGroups:
    """Add `dropped_counts` to the groups' sizes, and append the groups that have no row left."""
    if not dropped_counts:
        return slicing
    remaining_counts = dict(dropped_counts)
    row_counts = slicing.rows + [remaining_counts.pop(name, 0) for name in slicing.group]
    return SlicingGroups(
        slicing.by,
        np.append(slicing.group, np.array(list(remaining_counts), object)),
        np.append(row_counts, np.array(list(remaining_counts.values()), np.int64)),
    )


type ReleaseStatus = Literal["pass", "fail", "inconclusive"]

_UNRESOLVED_DTYPES = {
    **dict.fromkeys(["model", "metric", "by", "group"], object),
    "rows": np.int64,
    "reason": object,
}


class GateInputs(NamedTuple):
    """What a comparison keeps for the gate, besides its public tables."""

    losses: LossEstimates  # of the tests on all rows, and then of those in groups
    metrics: dict[str, GatedMetric]
    slicings: list[SlicingGroups]


class BaselineCheck(NamedTuple):
    """The candidates' tests against the baseline, and what those leave untested."""

    margins: dict[str, Margin]
    tests: MarginTests
    regressions: Columns
    excluded_metrics: list[str]
    untested_metrics: list[UntestedMetric]
    untested_groups: list[UntestedGroups]

    @classmethod
    def from_tests(
        cls,
        paired_tests: Columns,
        inputs: GateInputs,
        candidates: list[str],
        margins: dict[str | None, Margin],
        confidence: float,
        dropped_rows: DroppedRowCounts,
    ) -> Self:
        margin_by_metric = resolve_margins(margins, inputs.metrics)
        tests = run_margin_tests(paired_tests, inputs.losses, margin_by_metric, confidence)
        return cls(
            margins=margin_by_metric,
            tests=tests,
            regressions=tests.build_regression_table(),
            excluded_metrics=find_excluded_metrics(inputs.metrics),
            untested_metrics=list(find_untested_metrics(tests, candidates, inputs.metrics)),
            untested_groups=list(
                find_untested_groups(tests, candidates, inputs.slicings, dropped_rows)
            ),
        )


@dataclass(frozen=True, eq=False)
class ReleaseCheck:
    row_count: int
    baseline_check: BaselineCheck | None  # or None, if only requirements are checked
    requirements: Sequence[Requirement]
    # For each candidate that lacks predictions: its name, how many rows, and their groups.
    missing_predictions: Sequence[tuple[str, int, list[str]]] = ()

    @property
    def regression_count(self) -> int:
        return 0 if self.baseline_check is None else len(self.baseline_check.regressions["model"])

    @property
    def status(self) -> ReleaseStatus:
        meets_requirements = all(requirement.is_met for requirement in self.requirements)
        if self.regression_count or self.missing_predictions or not meets_requirements:
            return "fail"
        return "inconclusive" if len(self.unresolved["model"]) else "pass"

    @cached_property
    def unresolved(self) -> Columns:
        """A row for each metric and each group whose lack of a test prevents a pass."""
        tables = [_build_unresolved_rows(0, None, None, None, None, 0, None)]
        if (check := self.baseline_check) is not None:
            tables += [
                _build_unresolved_rows(1, model, metric, None, None, self.row_count, reason)
                for model, metric, reason in check.untested_metrics
            ]
            tables += [
                _build_unresolved_rows(len(u.groups.rows), u.model, None, *u.groups, "no test")
                for u in check.untested_groups
                if u.prevents_pass
            ]
        return concatenate_tables(tables)


def _build_unresolved_rows(row_count: int, *column_values: object) -> Columns:
    columns = zip(_UNRESOLVED_DTYPES.items(), column_values, strict=True)
    return {name: np.full(row_count, values, dtype) for (name, dtype), values in columns}
