"""The commands, their options and the exit status."""

import contextlib
import enum
import os
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import gpumetrics as gm
from gpumetrics.cli.gate import EXIT_GATE_FAILED, GateOptions
from gpumetrics.cli.messages import create_dialect, format_error
from gpumetrics.cli.output import OutputFormat, print_to_stderr
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.utils.temp_paths import remove_temp_paths

_TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")  # By name, as Windows lacks the last.


def install_signal_handlers() -> None:
    """Make SIGINT, SIGTERM and SIGHUP remove temporary files and end the process.

    KeyboardInterrupt is not enough, since imports and destructors swallow it. A signal that is
    being ignored, as under `nohup`, stays ignored.
    """
    for member in signal.Signals:
        if member.name in _TERMINATION_SIGNALS and signal.getsignal(member) != signal.SIG_IGN:
            signal.signal(member, _handle_signal)


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    try:
        remove_temp_paths()
    finally:
        # A shell ends its loop or script only if the signal itself ends the process.
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        os._exit(128 + signal_number)  # As PID 1, the process survives the signal.


app = typer.Typer(
    help="Exact, fast classifier evaluation on CUDA and NumPy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

EXIT_ERROR = 2
_EXAMPLES = r"""
Examples:
  gpumetrics compare predictions.csv --label target
  gpumetrics compare a.csv b.parquet --truth labels.csv --id id --label target
  gpumetrics compare runs/*.npy --truth labels.npy --logits --runs 'seed\d+'
  gpumetrics compare ads/ --label click --baseline prod --by country --fail-if-worse
  gpumetrics compare scores.csv --label y --report report.html

The exit status is 1 if the gate fails, 3 if it is inconclusive, and 2 for an error.
"""


class BackendChoice(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class WeightTypeChoice(enum.StrEnum):
    SAMPLING = "sampling"
    VALUE = "value"


class _SingleValueCommand(TyperCommand):
    """Rejects a second value for a single-valued option, which would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parsed_options = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(parsed_options).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                print_to_stderr(
                    f"Error: {option.opts[0]} is given {count} times, but takes one value."
                )
                raise typer.Exit(EXIT_ERROR)
        return super().parse_args(ctx, args)


def _create_option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def _create_flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


OptionalText = str | None
RepeatedText = list[str] | None


@app.command(cls=_SingleValueCommand, epilog="\b" + _EXAMPLES)
def compare(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="CSV, Parquet, JSON Lines, Arrow, .xlsx, .npy, .npz, .safetensors, .pt, or - for "
            "standard input. A directory or a quoted glob is one table.",
        ),
    ],
    # What the columns are.
    label: Annotated[OptionalText, _create_option("COLUMN", "The true labels.")] = None,
    positive: Annotated[
        OptionalText, _create_option("VALUE", "The label of the positive class.")
    ] = None,
    ignore_label: Annotated[
        OptionalText, _create_option("VALUE", "Leave out the rows with this label.")
    ] = None,
    score: Annotated[
        RepeatedText,
        _create_option("COLUMN", "A model, or a pattern such as 'new_*'; repeats. Default: all."),
    ] = None,
    logits: Annotated[bool, _create_flag("--logits", "The scores are logits.")] = False,
    class_axis: Annotated[
        int | None, _create_option("N", "The axis of an array's classes.")
    ] = None,
    weight: Annotated[OptionalText, _create_option("COLUMN", "Row weights.")] = None,
    weight_type: Annotated[
        WeightTypeChoice | None,
        typer.Option(help="Whether a top is by weight (sampling) or by rows."),
    ] = None,
    by: Annotated[
        RepeatedText,
        _create_option("COLUMN", "Also measure each group; repeats, and a comma crosses columns."),
    ] = None,
    cluster: Annotated[
        OptionalText, _create_option("COLUMN", "Rows that belong together, such as one user's.")
    ] = None,
    no_cluster: Annotated[
        bool,
        _create_flag("--no-cluster", "Rows are independent, even those of one image in an array."),
    ] = False,
    query: Annotated[
        OptionalText, _create_option("COLUMN", "Each row's request, for NDCG and the like.")
    ] = None,
    fold: Annotated[
        OptionalText, _create_option("COLUMN", "Each row's cross-validation fold.")
    ] = None,
    # How the rows are saved.
    truth: Annotated[
        OptionalText, _create_option("FILE", "The labels, if they are kept apart.")
    ] = None,
    id: Annotated[
        RepeatedText,
        _create_option(
            "COLUMN", "Matches the rows; repeats, for a key of several columns.", "--id"
        ),
    ] = None,
    same_order: Annotated[
        bool, _create_flag("--same-order", "Pair the files' rows by position.")
    ] = False,
    model_column: Annotated[
        OptionalText, _create_option("COLUMN", "Each row's model, in a long table.")
    ] = None,
    run_column: Annotated[
        OptionalText, _create_option("COLUMN", "Each row's seed, in a long table.")
    ] = None,
    runs: Annotated[
        OptionalText,
        _create_option("REGEX", "Models whose names are equal without it are runs of one."),
    ] = None,
    encoding: Annotated[
        OptionalText, _create_option("NAME", "Of text files. Default: UTF-8.")
    ] = None,
    drop_missing: Annotated[
        bool, _create_flag("--drop-missing", "Leave out the rows that have missing cells.")
    ] = False,
    # What to measure.
    metric: Annotated[
        RepeatedText,
        _create_option("NAME", "Such as f1 or recall@fpr=0.01; repeats. The first one ranks."),
    ] = None,
    threshold: Annotated[
        float | None,
        _create_option("T", "Positive from this score up. Default: 0.5 for probabilities."),
    ] = None,
    baseline: Annotated[
        OptionalText, _create_option("NAME", "Test each model against this one, not all pairs.")
    ] = None,
    confidence: Annotated[
        float, _create_option("LEVEL", "Of intervals and tests. Default: 0.95.")
    ] = 0.95,
    resamples: Annotated[
        int, _create_option("N", "Use the bootstrap, with so many resamples.")
    ] = 0,
    backend: Annotated[BackendChoice | None, typer.Option(help="Where to compute.")] = None,
    # What to decide, and to write.
    fail_if_worse: Annotated[
        bool,
        _create_flag("--fail-if-worse", "Fail if a model is worse than the baseline anywhere."),
    ] = False,
    margin: Annotated[
        RepeatedText,
        _create_option(
            "M", "By how much it may be worse: 0.002, 1% or f1=0.01; repeats. Default: 0."
        ),
    ] = None,
    allow_inconclusive: Annotated[
        bool,
        _create_flag(
            "--allow-inconclusive", "Exit with 0, not 3, if too much could not be tested."
        ),
    ] = False,
    require: Annotated[
        RepeatedText,
        _create_option("RULE", "Fail if a model misses it, such as 'f1 >= 0.6'; repeats."),
    ] = None,
    output: Annotated[
        OutputFormat, typer.Option("--format", help="How to print.")
    ] = OutputFormat.TABLE,
    report: Annotated[
        Path | None, _create_option("FILE.html", "Also write a report with plots.")
    ] = None,
    title: Annotated[OptionalText, _create_option("TEXT", "Of the report.")] = None,
) -> None:
    """Rank models by their predictions, and say which differences are real."""
    with _report_errors():
        # DuckDB takes a while to import, and `info` and `--help` do without it.
        from gpumetrics.cli.compare_command import compare_files

        gate_options = GateOptions.from_arguments(
            fail_if_worse=fail_if_worse,
            margins=margin or [],
            rules=require or [],
            allow_inconclusive=allow_inconclusive,
            baseline=baseline,
        )
        request = DatasetOptions(
            files=files,
            truth=truth,
            encoding=encoding,
            label=label,
            positive=positive,
            ignored_label=ignore_label,
            scores=score or [],
            are_logits=logits,
            weight=weight,
            by=by or [],
            cluster=cluster,
            query=query,
            fold=fold,
            ids=id or [],
            same_order=same_order,
            model_column=model_column,
            run_column=run_column,
            run_pattern=runs,
            drop_missing=drop_missing,
            is_gated=gate_options.is_enabled,
            baseline=baseline,
        )
        options = {
            "metrics": metric or None,
            "threshold": threshold,
            "from_logits": logits,
            "class_axis": class_axis,
            "weight_type": weight_type and weight_type.value,
            "baseline": baseline,
            "confidence": confidence,
            "n_resamples": resamples,
            "progress": sys.stderr.isatty(),
            "curves": report is not None,
            "backend": backend and backend.value,
        }
        if no_cluster and cluster is not None:
            raise gm.InputError(
                "conflicting_options",
                "--no-cluster contradicts --cluster {column}. Give one of them.",
                column=cluster,
            )
        if no_cluster:
            options["clusters"] = False
        outcome = compare_files(request, options, gate_options, report)
        try:
            if report is not None:
                outcome.result.save_report(report, title)
        finally:  # Neither output is lost if the other cannot be written.
            output.print_result(outcome, title)
    raise typer.Exit(outcome.exit_status)


@app.command()
def info() -> None:
    """Show which backends can run here, and why one cannot."""
    with _report_errors():
        typer.echo(f"gpumetrics {gm.__version__}\n{gm.backend_info()}")


@contextlib.contextmanager
def _report_errors() -> Iterator[None]:
    """Print an exception as one line where its cause is known, and exit with `EXIT_ERROR`."""
    try:
        yield
    except gm.InputError as error:
        print_to_stderr(f"Error: {format_error(error.message, create_dialect({}))}")
        raise typer.Exit(EXIT_ERROR) from None
    except BrokenPipeError:  # The reader has all that it needs, as `head` does.
        raise typer.Exit(EXIT_ERROR) from None
    except (ValueError, OSError, ImportError, MemoryError, gm.BackendUnavailableError) as error:
        print_to_stderr(f"Error: {str(error) or 'Out of memory.'}")
        raise typer.Exit(EXIT_ERROR) from None
    except Exception:  # Python would exit with 1, which says that the gate failed.
        traceback.print_exc()
        raise typer.Exit(EXIT_ERROR) from None


def main() -> None:
    install_signal_handlers()
    exit_status: Any = EXIT_ERROR
    try:
        app(prog_name="gpumetrics")
    except SystemExit as request:
        # Typer answers a closed pipe with the status of a failed gate.
        is_closed_pipe = request.code == EXIT_GATE_FAILED and isinstance(
            request.__context__, OSError
        )
        exit_status = EXIT_ERROR if is_closed_pipe else request.code
    except OSError:  # A help text or an error message could not be written.
        pass
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would flush again at exit, and change the status to 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_status)
