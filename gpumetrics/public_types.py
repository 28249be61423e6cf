"""Type aliases and protocols for the arguments and results of the public interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from gpumetrics.backends.dispatch import BackendName
from gpumetrics.inputs.models import Runs
from gpumetrics.metrics.custom import Metric


class SupportsArray(Protocol):
    """Implemented by NumPy, JAX and Dask arrays, and pandas, Polars and Arrow columns or tables."""

    def __array__(self) -> Any: ...


class SupportsShape(Protocol):
    """Implemented by CuPy arrays, PyTorch tensors and SciPy sparse matrices."""

    @property
    def shape(self) -> Any: ...


type ArrayLike = SupportsArray | SupportsShape | Sequence[Any]
"""An input with a scalar or a vector for each row."""
type Label = str | bytes | int | float | np.generic
"""The value that identifies one class."""
type LabelList = Iterable[Label] | ArrayLike
type ModelsLike = Mapping[Any, ArrayLike | Runs] | ArrayLike | Runs
type SlicingsLike = Mapping[Any, ArrayLike] | ArrayLike
type MetricNames = str | Metric | Iterable[str | Metric]
type ThresholdLike = float | Sequence[float] | NDArray[Any]
"""One threshold, or one for each label of a multilabel task."""
type ResultArray = NDArray[Any]
"""A NumPy array, or a CuPy array if the input is on a GPU and was evaluated there."""


class CommonOptions(TypedDict, total=False):
    """Keyword arguments for overloads, which list only the one that determines the return type."""

    sample_weight: ArrayLike | None
    backend: BackendName | None


class BinaryOptions(CommonOptions, total=False):
    """Keyword arguments for the overloads of a function that has a positive class."""

    pos_label: Label | None
