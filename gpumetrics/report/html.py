"""Rendering of a report as one self-contained HTML file."""

import base64
import contextlib
import functools
import io
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpumetrics.report import comparison_plots, curve_plots
from gpumetrics.report.comparison_plots import DifferencePlot, partition_by_scale
from gpumetrics.report.leaderboard import Leaderboard
from gpumetrics.report.page import MAX_REPORT_ROWS, Page, build_glossary
from gpumetrics.report.plot_data import PlotData
from gpumetrics.report.plot_style import NothingToPlotError
from gpumetrics.report.text_tables import abbreviate_name, escape_control_characters
from gpumetrics.utils.temp_paths import reserve_temp_path
from gpumetrics.version import VERSION

_FIGURE_WIDTH = 4.6  # inches
_MAX_GROUP_PLOTS = 3
# Text stays text in the SVG, so that the browser renders it with fonts for every script.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpumetrics"}
# Matplotlib's rcParams and the warning filters are global. Two threads that each saved and restored
# them would restore each other's temporary values.
_GLOBAL_STATE_LOCK = threading.Lock()


def save_report(
    path: str | os.PathLike[str], page: Page, plot_data: dict[str, PlotData], notes: list[str]
) -> None:
    """Render `page` with its plots and `notes`, and write it atomically to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # A renamed attribute raises instead of rendering blank.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["abbreviate"] = lambda text, max_length: abbreviate_name(
        escape_control_characters(text), max_length
    )
    if len(notes) > MAX_REPORT_ROWS:
        notes = [
            *notes[:MAX_REPORT_ROWS],
            f"{len(notes) - MAX_REPORT_ROWS:,} more notes are left out.",
        ]
    plots = dict(_render_model_plots(plot_data))
    text = environment.get_template("report.html").render(
        page=page,
        status=page.gate and page.gate.check.status,
        headline=page.gate and page.gate.format_headline(),
        reasons=page.gate and page.gate.list_reasons(),
        differences=dict(_render_difference_plots(page.leaderboard)) if page.leaderboard else {},
        reference=page.leaderboard and page.leaderboard.reference,
        interval_title=page.leaderboard and page.leaderboard.interval_title,
        plots=plots,
        notes=notes,
        terms=build_glossary([*page.iterate_texts(), *plots], page.titles),
        version=VERSION,
    )
    try:
        _write_atomically(Path(path).resolve(), text)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def _write_atomically(target: Path, text: str) -> None:
    """Write `text` to `target` through a temporary file.

    An existing file keeps its permissions. Until they are copied, only the owner can read `text`.
    """
    target_exists = target.exists()
    with reserve_temp_path(target.parent, ".partial-") as temporary_path:
        temporary_path.touch(0o600 if target_exists else 0o666)
        temporary_path.write_text(text, "utf-8")
        if target_exists:
            # Only root may change a file's owner, and Windows has no `os.chown`.
            for user_and_group in (-1, target.stat().st_gid), (target.stat().st_uid, -1):
                with contextlib.suppress(OSError, AttributeError):
                    os.chown(temporary_path, *user_and_group)
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def _render_model_plots(plot_data: dict[str, PlotData]) -> Iterator[tuple[str, str]]:
    """Yield the description and the SVG of each plot for which there is data."""
    plot_functions: dict[str, Callable[..., Axes]] = {
        "ROC curves": functools.partial(
            curve_plots.plot_roc, log_fpr=curve_plots.needs_log_fpr(plot_data)
        ),
        "Precision-recall curves": curve_plots.plot_precision_recall,
        "Calibration curves": curve_plots.plot_adaptive_calibration,
        "Confusion matrix": comparison_plots.plot_confusion_matrix,
    }
    for description, plot in plot_functions.items():
        with contextlib.suppress(NothingToPlotError):
            yield description, _render_svg(functools.partial(plot, plot_data), _FIGURE_WIDTH)


def _render_difference_plots(leaderboard: Leaderboard) -> Iterator[tuple[str, str]]:
    """Yield the description and the SVG of each plot of differences.

    The primary metric is also plotted by group, as are a few metrics that have a worse group.
    """
    if not len(leaderboard.tests["model"]):
        return
    for metrics in partition_by_scale(leaderboard):
        with contextlib.suppress(NothingToPlotError):
            plot = DifferencePlot(leaderboard, metrics, in_groups=False)
            titles = ", ".join(leaderboard.titles[metric] for metric in metrics)
            yield f"Differences in {titles}", _render_svg(plot.draw_plot, plot.height)
    group_plots = {
        m: DifferencePlot(leaderboard, [m])
        for m in dict.fromkeys(leaderboard.group_tests["metric"])
    }
    shown = [
        m for index, m in enumerate(group_plots) if not index or group_plots[m].shows_worse_group
    ]
    for metric in shown[:_MAX_GROUP_PLOTS]:
        plot = group_plots[metric]
        yield (
            f"Differences in {leaderboard.titles[metric]} by group",
            _render_svg(plot.draw_plot, plot.height),
        )


def _render_svg(draw: Callable[[Axes], Axes], height: float) -> str:
    """Call `draw` on a new figure, and return the figure as Base64-encoded SVG."""
    with (
        _GLOBAL_STATE_LOCK,
        matplotlib.style.context(["default", _SVG_STYLE]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=130, metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
