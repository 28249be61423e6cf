"""Conversion of any container to a NumPy or CuPy array, zero-copy where the layout allows.

Arguments that are commonly passed instead of a column are rejected with a remedy.
"""

import sys
from typing import Any

import numpy as np

from gpumetrics.backends.interop import get_cuda_device_id, get_library_name, has_cuda_interface
from gpumetrics.backends.protocol import Array, Backend
from gpumetrics.backends.value_range import get_bfloat16_dtype
from gpumetrics.exceptions import InputError
from gpumetrics.messages import Message
from gpumetrics.utils.formatting import format_list

_MAX_COLUMN_NAMES = 10
_PAD_MASKS_REMEDY = Message(
    "remedy.pad_masks",
    "For masks or sequences of unequal sizes, pad them to one shape and pass the "
    "padding label as ignore_index, or pass each to Evaluator.update with a leading "
    "axis of length 1",
)


def validate_container(name: str, value: Any) -> None:
    """Raise if `value` refers to rows but does not hold them."""
    type_name = type(value).__name__
    is_polars = get_library_name(value) == "polars"
    if isinstance(value, str):
        raise InputError(
            "column_name_as_input",
            "{argument} is the string {value!r}, but needs a value for each row. Pass the column "
            "itself, such as frame[{value!r}].",
            argument=name,
            value=value,
        )
    if is_polars and type_name == "LazyFrame":
        raise InputError(
            "lazy_frame_as_input",
            "{argument} is a Polars LazyFrame, which holds no rows. Call .collect(), and pass the "
            "resulting frame or its columns.",
            argument=name,
        )
    if is_polars and type_name == "Expr":
        raise InputError(
            "expression_as_input",
            "{argument} is the Polars expression {expression}, but needs a value for each row. "
            "Pass frame.select(expression).to_series().",
            argument=name,
            expression=str(value),
        )
    is_accumulator = hasattr(type(value), "update") and hasattr(type(value), "compute")
    if is_accumulator and not hasattr(type(value), "__dask_graph__"):
        raise InputError(
            "accumulator_as_input",
            "{argument} is of type {type_name}, which keeps statistics and not rows. Pass the "
            "array of predictions, or call its .compute() for the metrics of that model alone.",
            argument=name,
            type_name=type_name,
        )
    if hasattr(type(value), "predict") and hasattr(type(value), "fit"):
        raise InputError(
            "estimator_as_input",
            "{argument} is an estimator of type {type_name}. Pass its predictions, such as the "
            "result of .predict_proba(features).",
            argument=name,
            type_name=type_name,
        )


def validate_not_column_names(name: str, value: Any, row_count: int) -> None:
    """Raise if `value` is a short list of strings that has no entry for each row."""
    is_short = isinstance(value, list | tuple) and 0 < len(value) < min(
        row_count, _MAX_COLUMN_NAMES
    )
    if is_short and all(isinstance(element, str) for element in value):
        raise InputError(
            "column_names_as_input",
            "{@y_true} has {row_count:,} rows, but {argument} has {length}. If those are column "
            "names, pass the columns themselves, such as frame[{names!r}].",
            row_count=row_count,
            argument=name,
            length=len(value),
            names=list(value),
        )


def validate_equal_shapes(name: str, elements: Any) -> None:
    """Raise if `elements` is a sequence of images or sequences that cannot be stacked."""
    if not isinstance(elements, list | tuple | np.ndarray):
        return
    shapes = dict.fromkeys(
        tuple(element.shape) if hasattr(element, "shape") else (len(element),)
        for element in elements
        if hasattr(element, "shape") or isinstance(element, list | tuple)
    )
    if len(shapes) > 1:
        raise InputError(
            "ragged_input",
            "{argument} cannot be read as one array: its elements have the shapes {shapes}. "
            "{remedy}.",
            argument=name,
            shapes=format_list(list(shapes), 3),
            remedy=_PAD_MASKS_REMEDY,
        )


def is_dask(*values: Any) -> bool:
    return "dask" in sys.modules and any(hasattr(type(value), "__dask_graph__") for value in values)


def is_bfloat16(dtype: Any) -> bool:
    return str(dtype).endswith("bfloat16")


def to_array(value: Any, name: str, backend: Backend) -> Array:
    """Return `value` as an array. Device memory stays on its device if `backend` is CUDA."""
    array = value if type(value) is np.ndarray else _extract_array(value, name, backend)
    dtype = array.dtype
    if (dtype.kind == "V" and not is_bfloat16(dtype)) or (dtype.kind, dtype.itemsize) == ("f", 1):
        raise _create_dtype_error(name, dtype)  # ml_dtypes gives its types either kind.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _create_dtype_error(name: str, dtype: Any) -> InputError:
    return InputError(
        "unsupported_dtype",
        "{argument} has dtype {dtype}, which is not supported. Convert it to a standard type, "
        "such as float32: with .float(), or .dequantize() for a quantized tensor.",
        argument=name,
        dtype=str(dtype),
    )


def _extract_array(value: Any, name: str, backend: Backend) -> Array:
    library = get_library_name(value)
    if library == "cupy":
        return value
    validate_container(name, value)
    if is_dask(value):
        raise InputError(
            "unsupported_dask_input",
            "{argument} is a Dask collection, which only evaluate and compare take. To bring all "
            "of it into memory, call .compute().",
            argument=name,
        )
    if library == "torch":
        value = value.detach().to_dense().resolve_conj().resolve_neg()
    if (device := get_cuda_device_id(value)) is not None:
        if not library and has_cuda_interface(value) and value.__cuda_array_interface__.get("mask"):
            raise InputError(
                "missing_value",
                "{argument} has missing values: it comes with a mask of nulls.",
                argument=name,
            )
        if get_library_name(value := backend.from_foreign_array(value, device)) == "cupy":
            return value
    if library == "torch":
        if is_bfloat16(value.dtype):
            return value.cpu().view(sys.modules["torch"].int16).numpy().view(get_bfloat16_dtype())
        try:
            return value.cpu().numpy()
        except TypeError:  # NumPy has no such type, as for float8.
            raise _create_dtype_error(name, value.dtype) from None
    if library == "scipy":
        return value.toarray()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(
            "missing_value",
            "{argument} has a masked value {location}.",
            argument=name,
            location=locate_first(np.ma.getmaskarray(value))[0],
        )
    if isinstance(value, list) and value and isinstance(value[0], str):
        return np.array(value, object)  # A fixed-width dtype would pad to the longest string.
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # Ragged, or a list of tensors.
        validate_equal_shapes(name, value)
        raise InputError(
            "not_an_array",
            "{argument} cannot be read as one array: {cause}",
            argument=name,
            cause=str(error),
        ) from None
    return np.array(value, object) if _is_lossy_conversion(value, array) else array


def _is_lossy_conversion(value: Any, array: Array) -> bool:
    """Return whether `array` may have lost information from the sequence `value`.

    NumPy converts a NaN among strings to "nan", and integers with no common dtype to floats.
    """
    if not isinstance(value, list | tuple):
        return False
    if array.dtype != np.float64:
        return array.dtype.kind in "US"
    return any(abs(reduce(initial=0)) >= 2**53 for reduce in (array.min, array.max))


def locate_first(mask: Array) -> tuple[str, tuple[int, ...]]:
    """Return the location of the first True in `mask`, as text and as an index."""
    index = tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))
    return f"at row {index[0]}" + (f", column {index[1]}" if len(index) > 1 else ""), index
