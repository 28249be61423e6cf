"""`Result`, the base class that prints, plots and saves results, and `Evaluation`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal

from gpumetrics.backends.protocol import HostArray
from gpumetrics.inputs.options import validate_choice
from gpumetrics.public_types import Label
from gpumetrics.report import text_tables
from gpumetrics.report.page import Page, build_evaluation_page, describe_input
from gpumetrics.report.plot_data import ClassLabels, PlotData
from gpumetrics.utils.formatting import format_count
from gpumetrics.utils.optional_imports import require_plot_extra
from gpumetrics.utils.tables import Columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Result(ABC):
    """The base class of `Evaluation` and `Comparison`. Plots and reports need the `plot` extra.

    Attributes
    ----------
    notes : list of str
        Messages about omitted or undefined values, and anything else that affects the result.
    """

    notes: list[str]

    @abstractmethod
    def _build_overview(self, max_rows: int | None) -> tuple[str, list[text_tables.TextTable]]:
        """Return the summary paragraph and the tables, each of at most `max_rows` rows."""

    @abstractmethod
    def _get_plot_data(self) -> dict[str, PlotData]:
        """Return the plot data by model name, best model first."""

    @abstractmethod
    def _build_page(self) -> Page:
        """Return the text content of the HTML report."""

    def plot_roc(self, ax: "Axes | None" = None, *, log_fpr: bool = False) -> "Axes":
        """Draw a ROC curve for each model, or for each class of a single model.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.
        log_fpr : bool, default False
            Whether false positive rates are on a log scale, which suits rare positives and
            near-perfect models.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import curve_plots

        return curve_plots.plot_roc(self._get_plot_data(), ax, log_fpr=log_fpr)

    def plot_precision_recall(self, ax: "Axes | None" = None) -> "Axes":
        """Draw a precision-recall curve for each model, or for each class of a single model.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import curve_plots

        return curve_plots.plot_precision_recall(self._get_plot_data(), ax)

    def plot_gains(self, ax: "Axes | None" = None) -> "Axes":
        """Draw cumulative gains: recall against the fraction of top-scored rows.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import curve_plots

        return curve_plots.plot_gains(self._get_plot_data(), ax)

    def plot_net_benefit(self, ax: "Axes | None" = None) -> "Axes":
        """Draw a decision curve: the net benefit at each risk threshold.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import curve_plots

        return curve_plots.plot_net_benefit(self._get_plot_data(), ax)

    def plot_calibration(
        self, ax: "Axes | None" = None, *, strategy: Literal["uniform", "quantile"] = "uniform"
    ) -> "Axes":
        """Draw a reliability diagram: the observed frequency in each bin of probabilities.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.
        strategy : {"uniform", "quantile"}, default "uniform"
            Whether the ten bins have equal widths or nearly equal row counts. Quantile bins are
            derived from the ranking curves, so they are one-vs-rest.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import curve_plots

        validate_choice("strategy", strategy, ("uniform", "quantile"))
        return curve_plots.plot_calibration(self._get_plot_data(), ax, strategy)

    def plot_confusion_matrix(
        self, ax: "Axes | None" = None, *, model: Label | None = None
    ) -> "Axes":
        """Draw one model's confusion matrix, coloured by the row-normalized counts.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, pyplot creates them.
        model : str or int, optional
            The model's name. By default, it is the best model that has a matrix.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        require_plot_extra()
        from gpumetrics.report import comparison_plots

        return comparison_plots.plot_confusion_matrix(self._get_plot_data(), ax, model)

    def save_report(self, path: str | os.PathLike[str], title: str | None = None) -> None:
        """Write the tables, the plots and the notes as one self-contained HTML file.

        Parameters
        ----------
        path : str or path-like
            The output file, which is written atomically. An existing file keeps its permissions.
        title : str, optional
            The heading of the report.
        """
        require_plot_extra()
        from gpumetrics.report import html

        page = self._build_page()
        html.save_report(
            path, page._replace(title=title or page.title), self._get_plot_data(), self.notes
        )

    def to_markdown(self, *, most_rows: int | None = None) -> str:
        """Format the result as Markdown.

        Parameters
        ----------
        most_rows : int, optional
            The maximum number of models or groups in a table. By default, there is no limit.

        Returns
        -------
        str
            The summary, the tables and the notes.
        """
        summary, tables = self._build_overview(most_rows)
        blocks = [
            text_tables.escape_markdown(summary),
            *map(text_tables.format_markdown_table, tables),
        ]
        notes = "\n".join(f"- {text_tables.escape_markdown(note)}" for note in self.notes)
        return "\n\n".join([*blocks, notes]).rstrip()

    def to_text(self, *, notes: bool = True, most_rows: int | None = None) -> str:
        """Format the result as `print` shows it, but with every model and group.

        Parameters
        ----------
        notes : bool, default True
            Whether the notes follow the tables.
        most_rows : int, optional
            The maximum number of models or groups in a table. `print` shows 30.

        Returns
        -------
        str
            The summary, the tables and the notes.
        """
        summary, tables = self._build_overview(most_rows)
        blocks = [text_tables.wrap_text(summary), *map(text_tables.format_text_table, tables)]
        if notes and self.notes:
            blocks.append("\n".join(text_tables.wrap_text(note, "- ") for note in self.notes))
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return self.to_text(most_rows=text_tables.MAX_PRINTED_ROWS)

    def _repr_html_(self) -> str:
        return text_tables.format_html(
            *self._build_overview(text_tables.MAX_PRINTED_ROWS), self.notes
        )


@dataclass(repr=False, eq=False)
class Evaluation(Result, Mapping[str, float]):
    """A mapping from metric name to value, for one model.

    Its tables are dicts of columns, which `pandas.DataFrame` and `polars.DataFrame` take.

    Attributes
    ----------
    task : {"binary", "multiclass", "multilabel"}
        The inferred or specified task.
    rows : int
        The number of rows.
    backend : {"cpu", "cuda"}
        The backend that computed the values.
    classes : list of str, bytes, int, float or None
        The classes, in the order of the confusion matrix. In a binary task the positive class is
        last, and the negative class is None if it does not occur in the input.
    threshold : float or None
        The decision threshold, if one was applied. A metric's name may override it.
    confusion_matrix : ndarray of shape (n_classes, n_classes) or (n_labels, 2, 2), or None
        Rows are true classes. It is None if there are no predicted labels, or too many classes.
    per_class : dict of str to ndarray, or None
        The columns are `class`, `support` and each averaged metric. It is None for a binary task.
    curves : dict of str to ndarray, or None
        The columns are `class`, `fpr`, `tpr`, `precision` and `threshold`, downsampled for plots.
        It is None if nothing was ranked, or with `curves=False`.
    calibration : dict of str to ndarray, or None
        Each bin has its `class`, mean `probability`, observed `frequency` and `share` of the rows.
    notes : list of str
        Messages about omitted or undefined values, and anything else that affects the result.
    approximate : list of str
        The metrics that `max_thresholds` made inexact.
    bounds : dict of str to (float, float)
        With `max_thresholds`, the lower and upper bound of the exact `roc_auc`.
    """

    _values: dict[str, float]
    _: KW_ONLY
    task: str
    rows: int
    backend: str
    classes: ClassLabels
    threshold: float | tuple[float, ...] | None
    confusion_matrix: HostArray | None
    per_class: Columns | None
    curves: Columns | None
    calibration: Columns | None
    notes: list[str]
    approximate: list[str] = field(default_factory=list)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    _is_weighted: bool = False

    def __getitem__(self, metric: str) -> float:
        return self._values[metric]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _build_overview(self, max_rows: int | None) -> tuple[str, list[text_tables.TextTable]]:
        task_description = self._get_plot_data()[""].describe_task()
        summary = f"{self.task.capitalize()}, {format_count(self.rows, 'row')}, {task_description}"
        rows = [
            (name, "~" * (name in self.approximate) + text_tables.format_number(self[name]))
            for name in self
        ]
        return summary, [[("metric", "value"), *rows]]

    def _get_plot_data(self) -> dict[str, PlotData]:
        plot_tables = self.curves, self.calibration, self.confusion_matrix
        return {"": PlotData(self.task, self.classes, self.threshold, *plot_tables)}

    def _build_page(self) -> Page:
        summary, (values,) = self._build_overview(None)
        facts = describe_input(self.rows, self._get_plot_data()[""], is_weighted=self._is_weighted)
        del facts["Left out"]  # Ignored rows are not counted across batches.
        return build_evaluation_page(summary, values, self.per_class, facts)
