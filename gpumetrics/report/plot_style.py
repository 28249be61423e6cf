"""Colours, axes and legends for all plots, with user-supplied names rendered literally."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text

from gpumetrics.exceptions import InputError
from gpumetrics.report.text_tables import abbreviate_name, escape_control_characters

# The Okabe-Ito palette without yellow, which has too little contrast on white.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
GREY = "#9AA0A6"


class NothingToPlotError(InputError):
    """The result lacks the data that a plot requires."""


def create_axes(height: float = 5) -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(5, height), layout="constrained")[1]


def apply_axes_style(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#E8EAED", linewidth=0.6)
    ax.set_axisbelow(True)


def set_literal_text(text: Text, name: object, max_length: int = 28) -> None:
    """Set `text` to the abbreviated `name`, with mathtext and TeX disabled."""
    text.set(
        text=abbreviate_name(escape_control_characters(str(name)), max_length),
        parse_math=False,
        usetex=False,
    )


def set_literal_ticks(
    axis: Axis, names: Sequence[object], max_length: int, fontsize: int
) -> list[str]:
    """Label the ticks of `axis` with the abbreviated `names`, and return the labels.

    Matplotlib recreates tick labels on each draw, which resets `parse_math`, so dollar signs are
    escaped instead.
    """
    labels = [
        abbreviate_name(escape_control_characters(str(name)), max_length).replace("$", r"\$")
        for name in names
    ]
    axis.set_ticks(range(len(labels)), labels, fontsize=fontsize, usetex=False)
    return labels


def add_legend(ax: Axes, handles: Sequence[Artist], names: list[str], **options: Any) -> None:
    style: dict[str, Any] = {"fontsize": "small", "title_fontsize": "small", "edgecolor": "none"}
    legend = ax.legend(handles, ["-"] * len(names), **style, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        set_literal_text(text, name)
    legend.set_zorder(10)
