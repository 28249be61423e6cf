"""Prints a comparison as a table, JSON, CSV or Markdown."""

import csv
import dataclasses
import enum
import io
import json
import operator
import re
import sys
from typing import Any, NamedTuple

import typer

from gpumetrics.api.comparison import Comparison
from gpumetrics.report.gate import GateReport
from gpumetrics.report.text_tables import (
    MAX_PRINTED_ROWS,
    escape_control_characters,
    escape_markdown,
    format_markdown_table,
)
from gpumetrics.utils.tables import to_records

# GitHub takes 65,536 characters in a comment.
_MAX_COMMENT_LENGTH = 60_000
# With more groups than this, the tables are shortened as `print` does. JSON and CSV have all.
_MAX_LISTED_GROUPS = 1000
_STATUS_ICONS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️"}
_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class CommandResult(NamedTuple):
    result: Comparison
    gate: GateReport | None
    reading_notes: list[str]  # with which the result's notes start
    exit_status: int  # as the gate decides it


class OutputFormat(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"

    def print_result(self, outcome: CommandResult, title: str | None) -> None:
        """Print the result, and the notes and the gate on standard error unless already visible."""
        result, gate, reading_notes, _ = outcome
        typer.echo(self._format_result(outcome, title))
        is_on_screen = self is OutputFormat.TABLE and sys.stdout.isatty()
        for note in result.notes[len(reading_notes) if is_on_screen else 0 :]:
            print_to_stderr(f"Note: {note}")
        if gate is not None and not is_on_screen:
            print_to_stderr(gate.format_summary())

    def _format_result(self, outcome: CommandResult, title: str | None) -> str:
        result, gate, reading_notes, exit_status = outcome
        group_counts = (len(slicing.rows) for slicing in result._gate_inputs.slicings)
        max_rows = MAX_PRINTED_ROWS if max(group_counts, default=0) > _MAX_LISTED_GROUPS else None
        match self:
            case OutputFormat.TABLE:
                text = dataclasses.replace(result, notes=reading_notes).to_text(most_rows=max_rows)
                return text if gate is None else f"{text}\n\n{gate.format_text(max_rows)}"
            case OutputFormat.JSON:
                decision = {} if gate is None else _build_gate_json(gate, exit_status)
                return json.dumps({**result.to_dict(), **decision}, indent=2)
            case OutputFormat.CSV:
                return _format_csv(result, reading_notes, gate)
            case OutputFormat.MARKDOWN:
                heading = f"## {escape_markdown(title)}\n\n" if title else ""
                if gate is None:
                    return heading + result.to_markdown(most_rows=max_rows)
                return heading + _format_comment(result, gate, max_rows)


def print_to_stderr(line: str) -> None:
    typer.echo(escape_control_characters(line), err=True)


def _build_gate_json(gate: GateReport, exit_status: int) -> dict[str, Any]:
    check, baseline_check = gate.check, gate.check.baseline_check
    return {
        "passed": exit_status == 0,
        "regressions": [] if baseline_check is None else to_records(baseline_check.regressions),
        "requirements": [requirement._asdict() for requirement in check.requirements],
        "status": check.status,
        "reasons": gate.list_reasons(),
        "unresolved": to_records(check.unresolved),
    }


def _format_comment(result: Comparison, gate: GateReport, max_rows: int | None) -> str:
    """Return Markdown for a pull request: the decision, the leaderboard, and collapsed details."""
    for row_limit in max_rows, max_rows or 100, 30, 10:  # The tables shrink until the text fits.
        verdict, (leaderboard, *other_tables) = result._build_overview(row_limit)
        notes = "\n".join(f"- {escape_markdown(note)}" for note in result.notes[:row_limit])
        paragraphs = [
            f"### {_STATUS_ICONS[gate.check.status]} {gate.format_headline()}",
            escape_markdown(" ".join(gate.list_reasons())),
            *map(format_markdown_table, gate.build_tables(row_limit)),
            escape_markdown(verdict),
            format_markdown_table(leaderboard),
            notes,
        ]
        if other_tables:
            paragraphs += ["<details><summary>All metrics and groups</summary>"]
            paragraphs += [*map(format_markdown_table, other_tables), "</details>"]
        if len(text := "\n\n".join(filter(None, paragraphs))) <= _MAX_COMMENT_LENGTH:
            break
    return text


def _format_csv(result: Comparison, notes: list[str], gate: GateReport | None) -> str:
    rows = to_records(result.metrics)
    if gate is not None and gate.check.baseline_check is not None:
        key = operator.itemgetter("model", "metric", "by", "group")
        failing = set(map(key, to_records(gate.check.baseline_check.regressions)))
        rows = [row | {"regression": key(row) in failing} for row in rows]
    if notes:
        rows[0]["notes"] = " ".join(notes)
    header = list(rows[0])
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_escape_formula(row.get(name)) for name in header] for row in rows)
    return text.getvalue().removesuffix("\n")


def _escape_formula(field: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    if not isinstance(field, str):
        return field
    field = escape_control_characters(field)
    is_formula = field.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(field)
    return f"'{field}" if is_formula else field
