"""The forest plot of differences between models, and the confusion matrix plot."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.metrics.registry import Ratio
from gpumetrics.report.leaderboard import Leaderboard
from gpumetrics.report.plot_data import PlotData
from gpumetrics.report.plot_style import (
    COLOURS,
    GREY,
    NothingToPlotError,
    add_legend,
    apply_axes_style,
    create_axes,
    set_literal_text,
    set_literal_ticks,
)
from gpumetrics.utils.formatting import suggest_names
from gpumetrics.utils.tables import (
    Columns,
    add_empty_group_columns,
    concatenate_tables,
    is_overall,
    select_rows,
)

_MAX_MODELS, _MAX_GROUPS = 5, 24
# More classes are illegible, so only those with the most errors are shown.
_MAX_CLASSES = 25
_MAX_ANNOTATED_CLASSES = 12
# The marker of a difference that is significantly worse.
_WORSE_MARKER_STYLE: dict[str, Any] = {
    "marker": "o",
    "linestyle": "none",
    "markersize": 9,
    "markerfacecolor": "none",
    "markeredgecolor": "#B3261E",
    "markeredgewidth": 1.4,
}

PlotRowKey = tuple[str, Any, Any]
"""The (metric, slicing, group) of a plot row. The last two are None for an overall result."""


class DifferencePlot:
    """A forest plot of differences from the reference model.

    If not all models and groups fit, those that are significantly worse take priority.
    """

    def __init__(
        self, leaderboard: Leaderboard, metrics: list[str], *, in_groups: bool = True
    ) -> None:
        if unknown_metrics := [metric for metric in metrics if metric not in leaderboard.titles]:
            hint = suggest_names(unknown_metrics[0], list(leaderboard.titles), "There are")
            raise InputError(
                "unknown_plot_metric",
                "There is no metric {metric!r}. {hint}",
                metric=unknown_metrics[0],
                hint=hint,
            )
        tests = add_empty_group_columns(leaderboard.tests)
        tests = concatenate_tables([tests, leaderboard.group_tests]) if in_groups else tests
        tests = select_rows(tests, np.isin(tests["metric"], metrics))
        if not len(tests["model"]):
            raise NothingToPlotError(
                "no_differences",
                "There are no differences: they require two models, "
                "and {@confidence} other than None.",
            )
        # Prioritize models that are worse somewhere although the primary metric is not worse.
        worse_models = set(tests["model"][tests["verdict"] == "worse"])
        tested_models = set(tests["model"])
        models = [model for model in leaderboard.models if model in tested_models]
        models.sort(
            key=lambda model: model not in worse_models or leaderboard.verdicts[model] == "worse"
        )
        self.models, self._hidden_model_count = models[:_MAX_MODELS], len(models[_MAX_MODELS:])
        self.models.sort(key=leaderboard.models.index)
        self.tests = select_rows(tests, np.array([m in self.models for m in tests["model"]]))
        self.leaderboard = leaderboard
        self.row_keys, self._hidden_group_count = self._select_rows(self.tests, metrics[0])

    def _select_rows(self, tests: Columns, primary_metric: str) -> tuple[list[PlotRowKey], int]:
        """Return the keys of the rows to plot, and the number of omitted groups.

        The candidates are all groups of `primary_metric`, and of other metrics the groups in which
        a model is worse.
        """
        is_worse = tests["verdict"] == "worse"
        candidates = np.flatnonzero(
            ~is_overall(tests) & (is_worse | (tests["metric"] == primary_metric))
        )
        by_severity = candidates[np.lexsort([tests["high"][candidates], ~is_worse[candidates]])]
        groups = list(dict.fromkeys(_get_row_keys(select_rows(tests, by_severity))))
        shown = set(groups[:_MAX_GROUPS])
        row_keys = [
            key for key in dict.fromkeys(_get_row_keys(tests)) if key[1] is None or key in shown
        ]
        metric_order = list(self.leaderboard.titles)
        return sorted(row_keys, key=lambda key: metric_order.index(key[0])), len(
            groups[_MAX_GROUPS:]
        )

    @property
    def shows_worse_group(self) -> bool:
        return bool((~is_overall(self.tests) & (self.tests["verdict"] == "worse")).any())

    @property
    def height(self) -> float:
        """The figure height in inches."""
        return 1.5 + len(self.row_keys) * (0.17 + 0.05 * len(self.models))

    def draw_plot(self, ax: Axes | None) -> Axes:
        ax, tests = ax or create_axes(self.height), self.tests
        row_indices = {key: index for index, key in enumerate(self.row_keys)}
        y_positions = np.array([row_indices.get(key, np.nan) for key in _get_row_keys(tests)])
        # If the palette allows, a model has the same colour as in the other plots.
        are_top_ranked = set(self.models) <= set(self.leaderboard.models[: len(COLOURS)])
        coloured = self.leaderboard.models if are_top_ranked else self.models
        colours = dict(zip(coloured, COLOURS, strict=False))
        handles = []
        for index, model in enumerate(self.models):
            model_mask = (tests["model"] == model) & ~np.isnan(y_positions)
            model_tests, offset = (
                select_rows(tests, model_mask),
                (index + 0.5) / len(self.models) - 0.5,
            )
            y, colour = y_positions[model_mask] + 0.7 * offset, colours[model]
            ax.hlines(y, model_tests["low"], model_tests["high"], colour, linewidth=1.2)
            handles += ax.plot(
                model_tests["difference"], y, "o", color=colour, markersize=4, label=model
            )
            is_worse = model_tests["verdict"] == "worse"
            ax.plot(model_tests["difference"][is_worse], y[is_worse], **_WORSE_MARKER_STYLE)
        names = list(self.models)
        if (tests["verdict"][~np.isnan(y_positions)] == "worse").any():
            handles, names = [*handles, Line2D([], [], **_WORSE_MARKER_STYLE)], [*names, "worse"]
        ax.axvline(0, color=GREY, linewidth=1, zorder=1)
        self._label_axes(ax)
        apply_axes_style(ax)
        add_legend(
            ax,
            handles,
            names,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=min(len(names), 3 if max(map(len, names)) < 12 else 2),
        )
        return ax

    def _label_axes(self, ax: Axes) -> None:
        leaderboard, (metrics, slicings, groups) = (
            self.leaderboard,
            np.array(self.row_keys, object).T,
        )
        names = leaderboard.format_group_names({"by": slicings, "group": groups})
        labels = [
            leaderboard.titles[metric] if by is None else name
            for metric, by, name in zip(metrics, slicings, names, strict=True)
        ]
        set_literal_ticks(ax.yaxis, labels, 22, fontsize=8)
        for label, by in zip(ax.get_yticklabels(), slicings, strict=True):
            label.set_fontweight("bold" if by is None else "normal")
        ax.set_ylim(len(labels) - 0.5, -0.5)
        ax.locator_params(axis="x", nbins=5)
        ax.tick_params(labelsize=8, left=False)
        hidden_counts = {"models": self._hidden_model_count, "groups": self._hidden_group_count}
        omitted_text = " and ".join(
            f"{count:,} more {noun}" for noun, count in hidden_counts.items() if count
        )
        set_literal_text(ax.xaxis.label, f"Difference from {leaderboard.reference}", 44)
        if omitted_text:
            ax.xaxis.label.set_text(f"{ax.get_xlabel()}\nNot shown: {omitted_text}")
        ax.xaxis.label.set_fontsize(9)


def partition_by_scale(leaderboard: Leaderboard) -> list[list[str]]:
    """Partition the metrics, so that those with much larger differences get a separate plot."""
    tests = leaderboard.tests
    magnitudes = np.nan_to_num(np.fmax(abs(tests["low"]), abs(tests["high"])))
    max_magnitudes = {
        name: magnitudes[tests["metric"] == name].max(initial=0) for name in leaderboard.titles
    }
    limit = 3 * np.median(list(max_magnitudes.values()))
    large_metrics = [name for name in max_magnitudes if max_magnitudes[name] > limit]
    return list(
        filter(
            None, [[name for name in max_magnitudes if name not in large_metrics], large_metrics]
        )
    )


def _get_row_keys(tests: Columns) -> list[PlotRowKey]:
    return list(zip(tests["metric"], tests["by"], tests["group"], strict=True))


def plot_confusion_matrix(
    plot_data: dict[str, PlotData], ax: Axes | None, model: object = None
) -> Axes:
    """Plot the confusion matrix of `model`, or else of the best model that has one."""
    if model is not None and str(model) not in plot_data:
        raise InputError(
            "unknown_plot_model",
            "There is no model {model}. {hint}",
            model=repr(model),
            hint=suggest_names(str(model), list(plot_data), "There are"),
        )
    for name in plot_data if model is None else [str(model)]:
        if (matrix := plot_data[name].confusion_matrix) is not None:
            return _draw_heatmap(ax or create_axes(), name, plot_data[name], matrix)
    raise NothingToPlotError(
        "no_confusion_matrix",
        "There is no confusion matrix: it requires predicted labels or a threshold, not too many "
        "classes and, in compare, {@curves=True}.",
    )


def _draw_heatmap(ax: Axes, model: str, model_data: PlotData, matrix: HostArray) -> Axes:
    """Draw `matrix` as a heatmap that is coloured by the row-normalized counts."""
    if is_multilabel := model_data.task == "multilabel":
        matrix = matrix.reshape(-1, 4)
        error_counts = matrix[:, 1] + matrix[:, 2]
    else:
        error_counts = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    shown_indices = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CLASSES])
    selection = (shown_indices,) if is_multilabel else np.ix_(shown_indices, shown_indices)
    row_fractions = Ratio(matrix, matrix.sum(axis=1, keepdims=True)).compute_quotient(0)[selection]
    row_labels = [model_data.classes[class_index] for class_index in shown_indices]
    outcome_labels = ["true negative", "false positive", "false negative", "true positive"]

    image = ax.imshow(
        row_fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto" if is_multilabel else None
    )
    for axis, names in [
        (ax.xaxis, outcome_labels if is_multilabel else row_labels),
        (ax.yaxis, row_labels),
    ]:
        labels = set_literal_ticks(axis, names, 16, fontsize=10 if len(shown_indices) < 7 else 7)
        if axis is ax.xaxis and len(labels) * max(map(len, labels)) > 36:
            axis.set_tick_params(rotation=90)
    if len(shown_indices) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), weighted_count in np.ndenumerate(matrix[selection]):
            colour = "white" if row_fractions[row, column] > 0.55 else "black"
            max_fixed_point = 10**9 if len(shown_indices) < 5 else 10**5
            text = (
                f"{weighted_count:,.0f}"
                if 100 <= weighted_count < max_fixed_point
                else f"{weighted_count:.3g}"
            )
            font_size = 11 if len(shown_indices) < 5 else 7
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=font_size)
    else:
        ax.figure.colorbar(image, ax=ax, shrink=0.6, format=PercentFormatter(1), label="of the row")
    is_truncated = len(shown_indices) < len(matrix)
    suffix = f" (the {len(shown_indices)} most confused of {len(matrix):,})" * is_truncated
    ax.set_ylabel(("Label" if is_multilabel else "True class") + suffix)
    ax.set_xlabel("" if is_multilabel else "Predicted class")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    set_literal_text(ax.title, f"Confusion matrix of {model}" if model else "Confusion matrix", 44)
    return ax
