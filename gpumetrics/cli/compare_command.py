"""Runs `gpumetrics compare`: loads the files, compares the models and applies the gate."""

from pathlib import Path
from typing import Any

import gpumetrics as gm
from gpumetrics.api.comparison import Comparison
from gpumetrics.cli.gate import GateOptions
from gpumetrics.cli.messages import create_dialect, format_error, format_note
from gpumetrics.cli.output import CommandResult, print_to_stderr
from gpumetrics.dataset.loader import load_dataset, resolve_files
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.engine.planning import EvaluationSettings
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.summary import TaskOptions
from gpumetrics.io.discovery import get_display_name, list_table_files
from gpumetrics.io.session import open_read_session
from gpumetrics.metrics.name_parser import parse_metrics
from gpumetrics.utils.formatting import format_list
from gpumetrics.utils.optional_imports import require_plot_extra


def compare_files(
    request: DatasetOptions, options: dict[str, Any], gate_options: GateOptions, report: Path | None
) -> CommandResult:
    """Compare the models with `options` for `gm.compare`. `report` is validated, not written."""
    _validate_options(request, options, gate_options)
    resolve_files(request)
    if report is not None:
        _validate_report_path(report, request)
    with open_read_session(has_one_file=len(request.files) == 1) as workspace:
        predictions = load_dataset(request, workspace, progress=options["progress"])
        for line in predictions.selection_notes:
            print_to_stderr(line)
        if gate_options.is_enabled and predictions.suspect_columns:
            raise InputError(
                "possibly_broken_model",
                "The gate would skip {columns}, which may be a broken model. Name the models with "
                "--score.",
                columns=format_list(predictions.suspect_columns, 5, str),
            )
        dialect = create_dialect(
            {"y_true": predictions.label_column, "sample_weight": request.weight}
        )
        model_count = len(predictions.arguments["models"])

        def compare(**changes: Any) -> Comparison:
            try:
                return gm.compare(**predictions.arguments | options | changes)
            except InputError as error:
                raise ValueError(format_error(error.message, dialect, model_count)) from None

        result = compare()
        if gate_options.is_enabled:
            missing_predictions = predictions.find_missing_predictions(result.baseline)
            dropped_rows = predictions.missing_rows.count_dropped_rows()
            result._gate = gate_options.build_gate(
                result, compare, missing_predictions, dropped_rows
            )
    result.notes = predictions.notes + [format_note(note, dialect) for note in result.notes]
    result.facts = _add_file_facts(
        request, predictions.label_column, result.facts, predictions.excluded_rows_text
    )
    return CommandResult(
        result, result._gate, predictions.notes, gate_options.get_exit_status(result._gate)
    )


def _validate_options(
    request: DatasetOptions, options: dict[str, Any], gate_options: GateOptions
) -> None:
    """Raise for options that are invalid whatever the files hold, before any is read."""
    if not 0 < options["confidence"] < 1:
        raise InputError(
            "invalid_confidence",
            "--confidence must lie between 0 and 1, such as 0.95, not {value:g}.",
            value=options["confidence"],
        )
    if names := [*(options["metrics"] or []), *(rule.metric for rule in gate_options.rules)]:
        task_options = TaskOptions.from_arguments(
            threshold=None, pos_label=None, labels=None, task=None
        )
        settings = EvaluationSettings.from_metrics(
            parse_metrics(names), are_metrics_explicit=True, options=task_options, curves=False
        )
        has_groups = len(set(request.by)) == 1
        settings = settings.with_weight_type(options["weight_type"])
        settings = settings.resolve_query_metrics(
            has_queries=request.query is not None, has_groups=has_groups
        )
        settings.validate_sample_weight(request.weight)


def _validate_report_path(report: Path, request: DatasetOptions) -> None:
    """Raise if `report` cannot be written, so that this is known before the computation."""
    require_plot_extra()
    if report.is_dir() or not report.parent.is_dir():
        raise InputError(
            "invalid_report_path",
            "--report {path} must be a file in a directory that exists.",
            path=report,
        )
    sources = filter(None, [*request.files, request.truth])
    files = (file for source in sources for file in list_table_files(source))
    if report.exists() and any(file.exists() and report.samefile(file) for file in files):
        raise InputError(
            "report_overwrites_input", "--report {path} would overwrite an input file.", path=report
        )
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError("invalid_report_suffix", "--report {path} must end in .html.", path=report)


def _add_file_facts(
    request: DatasetOptions, label: str, library_facts: dict[str, str], left_out: str
) -> dict[str, str]:
    """Return `library_facts` with the names of the files and the columns added."""
    files = [get_display_name(name) for name in request.files]
    truth_suffix = "" if request.truth is None else f" of {get_display_name(request.truth)}"
    facts = {
        "Files": format_list(files, 10, str),
        "Labels": f"column {label}{truth_suffix}",
        **library_facts,
    }
    roles = {"Weights": request.weight, "Clusters": request.cluster}
    for fact, column in (roles | {"Queries": request.query, "Folds": request.fold}).items():
        if column is not None:
            facts[fact] = f"column {column}: {facts[fact]}"
    return facts | {"Left out": left_out or facts["Left out"]}
