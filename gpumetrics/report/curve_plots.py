"""Plots of ROC, precision-recall, gains, net benefit and calibration curves."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gpumetrics.backends.protocol import HostArray
from gpumetrics.metrics.curves import build_quantile_calibration, interpolate_net_benefits
from gpumetrics.metrics.registry import Ratio
from gpumetrics.report.plot_data import PlotData
from gpumetrics.report.plot_style import (
    COLOURS,
    GREY,
    NothingToPlotError,
    add_legend,
    apply_axes_style,
    create_axes,
)
from gpumetrics.utils.tables import Columns, select_rows

_LINE_STYLES = ["-", "--", "-.", ":"]  # These distinguish the curves in greyscale.
_REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": GREY,
    "linewidth": 0.8,
    "linestyle": ":",
    "zorder": 0,
}
_GRID = np.linspace(0, 1, 257)
# Below this prevalence or above this ROC AUC, a linear scale compresses the curve against an axis.
_LOW_PREVALENCE, _HIGH_ROC_AUC = 0.02, 0.95


class _Polyline(NamedTuple):
    x: HostArray
    y: HostArray


def plot_roc(plot_data: dict[str, PlotData], ax: Axes | None, *, log_fpr: bool = False) -> Axes:
    tables = _get_ranking_curves(plot_data)
    rates = np.concatenate([points["fpr"] for points in tables.values()])
    min_fpr = min(max(rates[rates > 0].min(), 1e-5), 0.1)
    grid = np.geomspace(min_fpr, 1, 129) if log_fpr else _GRID

    def build_curve(points: Columns) -> _Polyline:
        x, y = points["fpr"], points["tpr"]
        if not log_fpr:
            return _Polyline(x, y)
        # A line segment is curved on a log scale, so interpolate it on the grid.
        x, y = np.append(x[x >= min_fpr], grid), np.append(y[x >= min_fpr], np.interp(grid, x, y))
        order = np.lexsort([y, x])
        return _Polyline(x[order], y[order])

    ax = _draw_curves(
        ax, list(plot_data), tables, build_curve, "ROC", legend="lower right", grid=grid
    )
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    if log_fpr:
        min_tpr = min(float(np.nanmin(np.asarray(line.get_ydata()))) for line in ax.lines)
        ax.set(xscale="log", xlim=(min_fpr, 1), ylim=(min(min_tpr, 0.95) - 0.01, 1.005))
        ax.set_xlabel("False positive rate (log scale)")
        _label_log_axes(ax)
    ax.plot(grid, grid, **_REFERENCE_LINE_STYLE)
    return ax


def needs_log_fpr(plot_data: dict[str, PlotData]) -> bool:
    """Return whether the best model's ROC curves are illegible on a linear scale."""
    if not (points := next(iter(plot_data.values())).curves) or not len(points["class"]):
        return False
    curves = _split_by_class(points).values()
    median_auc = np.median([np.trapezoid(curve["tpr"], curve["fpr"]) for curve in curves])
    return bool(
        median_auc > _HIGH_ROC_AUC
        or np.median(list(map(_get_prevalence, curves))) < _LOW_PREVALENCE
    )


def plot_precision_recall(plot_data: dict[str, PlotData], ax: Axes | None) -> Axes:
    def build_curve(points: Columns) -> _Polyline:
        """Return steps, whose area is average precision. Linear interpolation is optimistic."""
        return _Polyline(points["tpr"].repeat(2)[1:-1], points["precision"].repeat(2)[2:])

    title = "Precision and recall"
    ax = _draw_curves(
        ax, list(plot_data), _get_ranking_curves(plot_data), build_curve, title, legend="best"
    )
    ax.set(xlabel="Recall", ylabel="Precision")
    # Precision is noisy at both ends of a curve, so fit the y limits to its interior.
    x, y = np.concatenate([line.get_xydata() for line in ax.lines]).T
    if len(inner := y[(x > 0.02) & (x < 0.9) & ~np.isnan(y)]) > 20:
        low = min(inner.min(), 0.9) if inner.min() > 0.5 else 0
        high = min(2 * inner.max(), 1)
        ax.set_ylim(low - 0.02 * (high - low), high + 0.02 * (high - low))
    return ax


def plot_gains(plot_data: dict[str, PlotData], ax: Axes | None) -> Axes:
    def build_curve(points: Columns) -> _Polyline:
        prevalence = _get_prevalence(points)
        return _Polyline(
            prevalence * points["tpr"] + (1 - prevalence) * points["fpr"], points["tpr"]
        )

    ax = _draw_curves(
        ax,
        list(plot_data),
        _get_ranking_curves(plot_data),
        build_curve,
        "Gains",
        legend="lower right",
    )
    ax.set(xlabel="Share of the rows, best scores first", ylabel="Share of the positives")
    ax.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    return ax


def plot_net_benefit(plot_data: dict[str, PlotData], ax: Axes | None) -> Axes:
    tables = _get_probability_curves(plot_data)
    classes = _split_by_class(next(iter(tables.values())))
    prevalence = float(np.mean([_get_prevalence(points) for points in classes.values()]))
    # Thresholds above 100 times the prevalence have no practical use.
    thresholds = np.linspace(0, min(0.99, 100 * prevalence), 199)[1:]

    def build_curve(points: Columns) -> _Polyline:
        return _Polyline(thresholds, interpolate_net_benefits(points, thresholds))

    ax = _draw_curves(
        ax,
        list(plot_data),
        tables,
        build_curve,
        "Net benefit",
        legend="upper right",
        grid=thresholds,
    )
    ax.plot(
        thresholds,
        prevalence - (1 - prevalence) * thresholds / (1 - thresholds),
        **_REFERENCE_LINE_STYLE,
    )
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=1)
    ax.set(xlabel="Threshold of risk (dotted: act on all rows)", ylabel="Net benefit")
    ax.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * prevalence, 1.05 * prevalence))
    return ax


def plot_calibration(
    plot_data: dict[str, PlotData], ax: Axes | None, strategy: str = "uniform"
) -> Axes:
    """Plot reliability diagrams.

    The bins have equal widths if `strategy` is "uniform", equal row counts if it is "quantile", and
    equal counts of positives if it is "positives".
    """

    def build_curve(points: Columns) -> _Polyline:
        if strategy != "uniform":
            points = build_quantile_calibration(points, by_positives=strategy == "positives")
        return _Polyline(points["probability"], points["frequency"])

    tables = (
        _get_calibration_tables(plot_data)
        if strategy == "uniform"
        else _get_probability_curves(plot_data)
    )
    ax = _draw_curves(
        ax,
        list(plot_data),
        tables,
        build_curve,
        "Calibration",
        legend="best",
        marker="o",
        grid=_GRID[::32],
    )
    is_top_label = next(iter(plot_data.values())).task == "multiclass" and strategy == "uniform"
    ax.set_xlabel("Probability of the top class" if is_top_label else "Predicted probability")
    ax.set_ylabel("Share that are right" if is_top_label else "Share that are positive")
    points = np.concatenate([line.get_xydata() for line in ax.lines])
    prevalence = next(iter(plot_data.values())).compute_prevalence()
    if strategy != "uniform" and prevalence is not None and prevalence < _LOW_PREVALENCE:
        positive_points = points[points > 0]
        lower_limit = max(float(np.nanmin(positive_points)), 1e-7) / 2
        limits = lower_limit, min(2 * np.nanmax(points), 1.05)
        ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
        _label_log_axes(ax)
    ax.plot([1e-9, 1], [1e-9, 1], **_REFERENCE_LINE_STYLE)
    return ax


def plot_adaptive_calibration(plot_data: dict[str, PlotData], ax: Axes | None) -> Axes:
    """Plot reliability diagrams with a binning strategy that suits the best model.

    With rare positives or a near-perfect model, most equal-width bins are nearly empty.
    """
    best = next(iter(plot_data.values()))
    if (prevalence := best.compute_prevalence()) is not None and best.calibration:
        with contextlib.suppress(NothingToPlotError):
            if prevalence < _LOW_PREVALENCE:
                return plot_calibration(plot_data, ax, "positives")
            if np.sort(best.calibration["share"])[-2:].sum() > 0.8:
                return plot_calibration(plot_data, ax, "quantile")
    return plot_calibration(plot_data, ax)


def _label_log_axes(ax: Axes) -> None:
    """Label log axes in percent. Powers of ten would be mathtext, whose fonts browsers lack."""
    for axis in ax.xaxis, ax.yaxis:
        if axis.get_scale() == "log":
            axis.set_major_locator(LogLocator(numticks=7))
            axis.set_major_formatter(
                FuncFormatter(lambda x, _: f"{100 * x:f}".rstrip("0").rstrip(".") + "%")
            )
            axis.set_minor_formatter(NullFormatter())


def _get_calibration_tables(plot_data: dict[str, PlotData]) -> dict[str, Columns]:
    if not (tables := {name: s.calibration for name, s in plot_data.items() if s.calibration}):
        raise NothingToPlotError(
            "no_calibration_curve",
            "There is no such curve: it requires probabilities, a metric of scores or "
            "probabilities, and {@curves=True}.",
        )
    return tables


def _get_probability_curves(plot_data: dict[str, PlotData]) -> dict[str, Columns]:
    """Return the ranking curves of the models whose thresholds are probabilities."""
    tables = _get_ranking_curves(
        {name: plot_data[name] for name in _get_calibration_tables(plot_data)}
    )
    if any(np.isnan(points["threshold"]).any() for points in tables.values()):
        raise NothingToPlotError(
            "plot_needs_exact_scores",
            "This plot needs the scores, which {@max_thresholds} discards.",
        )
    return tables


def _get_ranking_curves(plot_data: dict[str, PlotData]) -> dict[str, Columns]:
    tables = {n: s.curves for n, s in plot_data.items() if s.curves and len(s.curves["class"])}
    if not tables:
        raise NothingToPlotError(
            "no_ranking_curve",
            "There is no curve: it requires both classes, a metric that ranks scores, and "
            "{@curves=True}.",
        )
    return tables


def _split_by_class(points: Columns) -> dict[str, Columns]:
    classes = points["class"]
    starts = np.flatnonzero(np.append(True, classes[1:] != classes[:-1]))
    ends = np.append(starts[1:], len(classes))
    return {
        str(classes[start]): select_rows(points, slice(start, end))
        for start, end in zip(starts, ends, strict=True)
    }


def _get_prevalence(points: Columns) -> float:
    """Return the prevalence: the precision at the last point, which predicts all rows positive."""
    return float(points["precision"][-1])


def _average_curves(curves: list[_Polyline], grid: HostArray) -> _Polyline:
    """Return the vertical average of `curves` on `grid`."""
    if len(curves) == 1:
        return curves[0]
    heights = np.array([np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in curves])
    return _Polyline(
        grid, Ratio(np.nansum(heights, axis=0), (~np.isnan(heights)).sum(axis=0)).compute_quotient()
    )


def _draw_curves(
    ax: Axes | None,
    model_order: list[str],
    tables: dict[str, Columns],
    build_curve: Callable[[Columns], _Polyline],
    title: str,
    *,
    legend: Literal["lower right", "upper right", "best"],
    grid: HostArray = _GRID,
    marker: str = "",
) -> Axes:
    """Draw one curve per model, or per class of a single model.

    The first `len(COLOURS)` curves are coloured and named in the legend. The others are grey.
    """
    ax = ax or create_axes()
    models = {
        m: {c: build_curve(p) for c, p in _split_by_class(table).items()}
        for m, table in tables.items()
    }
    (first_model, class_curves), *other_models = models.items()
    legend_title, order = None, model_order  # A model has the same colour in every plot.
    if other_models or len(class_curves) == 1:
        curves = {
            model: _average_curves(list(curve.values()), grid) for model, curve in models.items()
        }
        legend_title = "mean of the classes" if len(class_curves) > 1 else None
    else:
        curves, order = class_curves, list(class_curves)
        # Only calibration curves have markers, and their area does not measure quality.
        if len(curves) > len(COLOURS) and not marker:
            order.sort(
                key=lambda name: float(np.trapezoid(class_curves[name].y, class_curves[name].x))
            )
            legend_title = "weakest classes"

    names, handles = [name for name in order[: len(COLOURS)] if name in curves], []
    for name in names:
        rank = order.index(name)
        style: dict[str, Any] = {
            "color": COLOURS[rank],
            "linestyle": _LINE_STYLES[rank % len(_LINE_STYLES)],
        }
        handles += ax.plot(
            *curves[name], label=name, marker=marker, markersize=3.5, zorder=9 - rank / 2, **style
        )
    if other_curves := [np.transpose(curve) for name, curve in curves.items() if name not in names]:
        alpha = min(0.7, max(0.08, 4 / len(other_curves) ** 0.5))
        lines = LineCollection(
            other_curves, colors=GREY, linewidths=0.6, alpha=alpha, rasterized=True
        )
        ax.add_collection(lines)
        handles.append(Line2D([], [], color=GREY, linewidth=0.8))
        names.append(f"{len(other_curves):,} more")
    if first_model or len(curves) > 1:
        add_legend(ax, handles, names, loc=legend, title=legend_title)
    ax.set(title=title, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), box_aspect=1)
    apply_axes_style(ax)
    return ax
