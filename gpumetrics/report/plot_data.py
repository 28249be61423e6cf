"""The per-model data that a result keeps for its plots."""

from typing import NamedTuple

from gpumetrics.backends.protocol import HostArray
from gpumetrics.utils.tables import Columns

type ClassLabels = list[str | bytes | int | float | None]


class PlotData(NamedTuple):
    """The data that the plots show for one model. Its size is independent of the row count.

    Attributes
    ----------
    task : {"binary", "multiclass", "multilabel"}
        The inferred or specified task.
    classes : list of str, bytes, int, float or None
        The classes, in the order of the confusion matrix. In a binary task the positive class is
        last, and the negative class is None if it does not occur in the input.
    threshold : float or None
        The decision threshold, if one was applied.
    curves, calibration : dict of str to ndarray, or None
        As in `Evaluation`.
    confusion_matrix : ndarray or None
        As in `Evaluation`.
    """

    task: str
    classes: ClassLabels
    threshold: float | tuple[float, ...] | None
    curves: Columns | None
    calibration: Columns | None
    confusion_matrix: HostArray | None

    def describe_task(self) -> str:
        """Describe the positive class or the averaging, and the threshold.

        Returns
        -------
        str
            A phrase such as "positive class 1, threshold 0.5".
        """
        if self.task == "binary":
            text = f"positive class {self.classes[1]!r}"
        else:
            classes = "1 class" if len(self.classes) == 1 else f"{len(self.classes):,} classes"
            text = f"{classes}, macro averages by default"
        if isinstance(self.threshold, tuple):
            return f"{text}, a threshold for each"
        return text if self.threshold is None else f"{text}, threshold {self.threshold:g}"

    def compute_prevalence(self) -> float | None:
        """Return the fraction of positives in a binary task, from the matrix or the curves.

        Returns
        -------
        float or None
            None if the task is not binary, or if neither was kept.
        """
        if self.task == "binary" and self.confusion_matrix is not None:
            return float(self.confusion_matrix[1].sum() / self.confusion_matrix.sum())
        if self.task == "binary" and self.curves and len(self.curves["class"]):
            return float(self.curves["precision"][-1])
        return None
