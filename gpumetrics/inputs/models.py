"""The `models` argument of `compare`: model names, repeated runs and batches of models.

A table with a column per model is distinguished from one model's column per class.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import Backend, HostArray, to_host
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.class_scores import are_class_probabilities
from gpumetrics.inputs.columns import ScoreColumn, validate_columns
from gpumetrics.inputs.conversion import is_bfloat16, is_dask, to_array
from gpumetrics.inputs.data_frames import (
    get_column_names,
    parse_name_integers,
    slice_rows,
    strip_common_affixes,
)
from gpumetrics.utils.formatting import format_count, format_list

SAMPLE_ROW_COUNT = 256
# With fewer rows, two models may disagree on every row by chance.
_MIN_DETECTION_ROWS = 30
# Models of the same labels correlate positively, and the logits of two classes negatively.
_MAX_LOGIT_CORRELATION = -0.5
_CLASS_PAIRS = [{"no", "yes"}, {"neg", "pos"}, {"negative", "positive"}]
# A batch of this many row-major columns reads complete cache lines.
_MAX_MODELS_PER_BATCH = 32


def validate_model_columns(models: Any) -> None:
    """Raise if the first rows of the matrix or data frame `models` are one model's class scores."""
    names = get_column_names(models)
    head = to_host(to_array(slice_rows(models, 0, SAMPLE_ROW_COUNT), "models", CpuBackend()))
    if head.shape[1] == 1 or not head.size or head.dtype.kind not in "biufV":
        return
    with np.errstate(all="ignore"):
        reason = _detect_single_model(head.astype(np.float64), names)
    if reason is not None:
        raise InputError(
            "single_model_matrix",
            "{reason}, not a column for each model. Pass a mapping: {{'name': models}} if it is "
            "one model, or else each model's name and its column.",
            reason=reason,
        )


def _detect_single_model(head: HostArray, names: list[Any] | None) -> str | None:
    """Return the evidence that `head` holds one model's class scores, or None."""
    has_enough_rows, has_fractions = len(head) >= _MIN_DETECTION_ROWS, (head % 1).any()
    if (has_enough_rows or has_fractions) and _are_probabilities(head):
        return "The rows of models sum to 1, so it holds one model's probabilities"
    if has_fractions and _are_probabilities(np.exp(head)):
        return "The exponentials of models sum to 1, so it holds one model's log-probabilities"
    if head.shape[1] > 2:
        return None
    if names is not None and set(strip_common_affixes(names)) in _CLASS_PAIRS:
        return "The columns of models are named after two classes, so it holds one model's scores"
    is_unnamed = names is None or set(parse_name_integers(names) or ()) == {0, 1}
    if is_unnamed and has_enough_rows and np.corrcoef(head.T)[0, 1] < _MAX_LOGIT_CORRELATION:
        return "One column of models rises as the other falls, so it holds one model's logits"
    return None


def _are_probabilities(rows: HostArray) -> bool:
    if not np.isfinite(rows).all():
        return False
    validate_columns(scores := ScoreColumn(CpuBackend(), "models", rows, matrix=True))
    return are_class_probabilities(scores)


class Runs:
    """Runs are one configuration, trained several times. They stand in for one model in `compare`.

    The value is their mean, and its interval and tests count their spread as well as the rows.

    Parameters
    ----------
    runs : iterable of array-like
        The predictions of each run, such as one for each seed, on the same rows.

    Examples
    --------
    >>> from gpumetrics import compare
    >>> runs = Runs([[0.1, 0.4, 0.3, 0.8], [0.2, 0.3, 0.6, 0.7]])
    >>> compare([0, 0, 1, 1], {"net": runs}, "roc_auc").metrics["value"].tolist()
    [0.875]
    """

    def __init__(self, runs: Iterable[Any]) -> None:
        if (
            isinstance(runs, Mapping)
            or get_column_names(runs) is not None
            or hasattr(runs, "shape")
        ):
            raise TypeError(
                "Runs takes a list with each run's predictions, since a table or an array does "
                "not say which of its axes holds the runs."
            )
        self.runs = list(runs)
        if not self.runs:
            raise InputError("empty_runs", "Runs needs the predictions of at least one run.")

    def __repr__(self) -> str:
        return f"<{format_count(len(self.runs), 'run')}>"


def get_run_predictions(model: str, predictions: Any) -> dict[str, Any]:
    """Return the predictions of each run of `model`, keyed by its name in messages."""
    if not isinstance(predictions, Runs):
        return {format_model_argument(model): predictions}
    return {
        f"run {index} of {format_model_argument(model)}": run
        for index, run in enumerate(predictions.runs)
    }


def format_model_argument(model: str) -> str:
    """Return the name of `model` in messages."""
    return f"model {model!r}"


def get_named_models(models: Any) -> dict[str, Any] | None:
    """Return the predictions by model name, or None for a matrix without column names."""
    if isinstance(models, Runs):
        return {"0": models}
    keys = list(models) if isinstance(models, Mapping) else get_column_names(models)
    if keys is None:
        return None
    if not keys:
        raise InputError("empty_models", "models is empty.")
    names = list(map(str, keys))
    if len(set(names)) < len(names):
        raise InputError(
            "duplicate_model_names",
            "Each model needs its own name, but they are {names}.",
            names=format_list(names),
        )
    if not isinstance(models, Mapping):
        validate_model_columns(models)
    return {name: models[key] for name, key in zip(names, keys, strict=True)}


class ModelCollection:
    """The predictions of each model, by name."""

    def __init__(
        self, backend: Backend, models: Any, predictions_by_name: dict[str, Any] | None
    ) -> None:
        self.backend, self._matrix = backend, None
        self.predictions_by_name = predictions_by_name or self._split_columns(models)

    def iterate_batches(self, names: list[str]) -> Iterator[dict[str, Any]]:
        """Yield predictions by name, in batches small enough to be evaluated together."""
        max_element_count = max(map(_count_elements, self.predictions_by_name.values()))
        batch_size = max(
            1,
            min(
                _MAX_MODELS_PER_BATCH,
                self.backend.sort_batch_elements // 2 // max(max_element_count, 1),
            ),
        )
        for first in range(0, len(names), batch_size):
            batch = {
                name: self.predictions_by_name[name] for name in names[first : first + batch_size]
            }
            if self._matrix is not None:
                start, stop = int(names[first]), int(next(reversed(batch))) + 1
                columns = self.backend.transpose(
                    self.backend.to_backend_array(self._matrix[:, start:stop])
                )
                batch = {name: columns[int(name) - start] for name in batch}
            yield batch

    def _split_columns(self, models: Any) -> dict[str, Any]:
        if (
            isinstance(models, list | tuple)
            and models
            and hasattr(models[0], "shape")
            and models[0].shape
        ):
            raise InputError(
                "models_as_list",
                "models is a list of arrays. Pass a mapping: {{'name': predictions}}.",
            )
        if isinstance(models, list | tuple) and any(
            isinstance(model, Runs) for model in models[:9]
        ):
            raise InputError(
                "models_as_list", "models is a list. Pass a mapping: {{'name': Runs(...)}}."
            )
        matrix = to_array(models, "models", self.backend)
        if matrix.ndim == 1:
            return {"0": models}
        if matrix.ndim != 2 or not matrix.size:
            raise InputError(
                "invalid_models_shape",
                "models must have a column for each model, not shape {shape}.",
                shape=matrix.shape,
            )
        self._matrix = matrix if matrix.dtype.kind in "biuf" or is_bfloat16(matrix.dtype) else None
        validate_model_columns(matrix)
        return {str(index): matrix[:, index] for index in range(matrix.shape[1])}


def _count_elements(predictions: Any) -> int:
    if isinstance(predictions, Runs):
        return sum(map(_count_elements, predictions.runs))
    return 1 if is_dask(predictions) else math.prod(getattr(predictions, "shape", ()))
