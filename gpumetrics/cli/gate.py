"""The options that can fail a build."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from gpumetrics.api.comparison import Comparison
from gpumetrics.exceptions import InputError
from gpumetrics.inference.gate import DroppedRowCounts
from gpumetrics.inference.gate_options import (
    Margin,
    Rule,
    evaluate_rules,
    match_metric_name,
    parse_margins,
)
from gpumetrics.report.gate import GateReport
from gpumetrics.utils.tables import concatenate_tables

EXIT_GATE_FAILED, EXIT_INCONCLUSIVE = 1, 3


class GateOptions(NamedTuple):
    margins: dict[str | None, Margin] | None  # or None, if regressions do not fail the build
    rules: list[Rule]
    allow_inconclusive: bool

    @classmethod
    def from_arguments(
        cls,
        *,
        fail_if_worse: bool,
        margins: list[str],
        rules: list[str],
        allow_inconclusive: bool,
        baseline: str | None,
    ) -> Self:
        if fail_if_worse and baseline is None:
            raise InputError(
                "missing_baseline",
                "--fail-if-worse needs --baseline, the model to be no worse than.",
            )
        for option, is_set in ("--margin", margins), ("--allow-inconclusive", allow_inconclusive):
            if is_set and not fail_if_worse:
                raise InputError(
                    "option_needs_gate",
                    "{option} applies only with --fail-if-worse.",
                    option=option,
                )
        parsed_margins = parse_margins(margins) if fail_if_worse else None
        return cls(
            parsed_margins,
            [Rule.from_text(rule) for rule in rules],
            allow_inconclusive,
        )

    @property
    def is_enabled(self) -> bool:
        return self.margins is not None or bool(self.rules)

    def build_gate(
        self,
        result: Comparison,
        compare: Callable[..., Comparison],
        missing_predictions: Sequence[tuple[str, int, list[str]]],
        dropped_rows: DroppedRowCounts,
    ) -> GateReport:
        """`compare` runs again with other arguments, for the metrics that only a rule names."""
        candidates, values = result._list_candidates(), result.metrics
        matches = {
            r.metric: match_metric_name(r.metric, result._gate_inputs.metrics) for r in self.rules
        }
        if other_metrics := [typed_name for typed_name, name in matches.items() if name is None]:
            # The tests are not used, and a baseline keeps them few.
            other_result = compare(
                metrics=other_metrics, curves=False, baseline=candidates[0], n_resamples=0
            )
            values = concatenate_tables([values, other_result.metrics])
        metric_names = {typed_name: name or typed_name for typed_name, name in matches.items()}
        requirements = evaluate_rules(self.rules, candidates, values, metric_names)
        return result._build_gate(self.margins, requirements, missing_predictions, dropped_rows)

    def get_exit_status(self, gate: GateReport | None) -> int:
        if gate is None or gate.check.status == "pass":
            return 0
        if gate.check.status == "fail":
            return EXIT_GATE_FAILED
        return 0 if self.allow_inconclusive else EXIT_INCONCLUSIVE
