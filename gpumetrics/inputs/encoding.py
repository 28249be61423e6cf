"""Dictionary encoding of text and categorical columns, and detection of missing values.

Neither runs a Python loop over the rows.
"""

import contextlib
import numbers
import sys
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.cpu.threads import parallel_map, split_into_blocks
from gpumetrics.backends.interop import get_library_name
from gpumetrics.backends.protocol import Array, Backend, HostArray, to_host
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import locate_first, to_array, validate_equal_shapes

_SAMPLE_ROWS = 4096
_MAX_EXACT_FLOAT_INTEGER = 2**53
_MAX_FIXED_WIDTH_LENGTH = 100
_MISSING_STRINGS = {"nan", "NaN", "<NA>", "NaT"}


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded column. `codes` index `categories`, each of which occurs."""

    stored_codes: Any  # an array, or an object that NumPy converts to one each time it is read
    categories: list[Any]
    is_ordered: bool = False  # whether text categories keep this order instead of being sorted

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_codes.shape)

    @property
    def codes(self) -> HostArray:
        return np.asarray(self.stored_codes)

    def find_first_row(self, category: Any) -> int:
        return int((self.codes == self.categories.index(category)).argmax())


def load_values(
    value: Any, name: str, backend: Backend, *, as_ids: bool = False
) -> tuple[Array, HostArray | None]:
    """Return codes and their sorted dictionary for text, or the values and None for numbers.

    With `as_ids`, integers wider than 64 bits are dictionary-encoded too, and so are the other
    objects of a pandas column, such as dates, periods or intervals.
    """
    if isinstance(value, CategoricalColumn) and value.is_ordered:
        return value.codes, np.array(value.categories, object)
    factorized = None if type(value) is np.ndarray else _factorize_column(value)
    if factorized is None:
        array = to_array(value, name, backend)
        if array.dtype.kind not in "OUST" or array.ndim == 0:
            return array, None
        factorized = factorize_array(array, name)
    elif as_ids and get_library_name(value) == "pandas" and not _are_text(factorized[1]):
        factorized = factorized[0], list(map(to_group_key, factorized[1]))
    return _convert_factorized(factorized, name, as_ids)


def get_categories(column: Any) -> list[Any] | None:
    """Return the categories that the dtype of `column` declares, in order, or None."""
    if getattr(getattr(column, "type", None), "ordered", False):  # An Arrow dictionary.
        chunks = getattr(column, "chunks", [column])
        return list(chunks[0].dictionary.to_pylist())
    dtype = getattr(column, "dtype", None)
    has_categories = type(dtype).__name__ in ("CategoricalDtype", "Enum")
    return list(dtype.categories.to_list()) if dtype is not None and has_categories else None


def _factorize_column(column: Any) -> tuple[HostArray, list[Any]] | None:
    """Factorize a pandas, Polars or Arrow text column with its library, or return None."""
    if isinstance(column, CategoricalColumn):
        return np.asarray(column.codes), column.categories
    library = get_library_name(column)
    if library == "pandas" and column.ndim == 1 and column.dtype.kind == "O":
        with contextlib.suppress(TypeError):  # `factorize_array` reports rows of lists.
            codes, distinct = column.factorize(use_na_sentinel=False)
            return codes, distinct.tolist()
    if library == "polars" and hasattr(column, "dtype"):
        polars = sys.modules["polars"]
        if column.dtype in (polars.String, polars.Categorical, polars.Enum):
            distinct = column.unique().drop_nulls().cast(polars.String)
            codes = column.cast(polars.Enum(distinct)).to_physical().cast(polars.UInt32)
            return codes.fill_null(len(distinct)).to_numpy(), [
                *distinct,
                *[None] * column.has_nulls(),
            ]
    if library == "pyarrow" and hasattr(column, "type"):
        if hasattr(column.type, "index_type"):  # Its dictionary may hold values that do not occur.
            column = column.cast(column.type.value_type)
        if "string" in str(column.type):
            encoded = column.dictionary_encode(null_encoding="encode")
            encoded = encoded.combine_chunks() if hasattr(encoded, "chunks") else encoded
            return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
    return None


def factorize_array(values: HostArray, name: str) -> tuple[HostArray, list[Any]]:
    """Return a code for each element of `values`, and the distinct values that they index."""
    flat = values.ravel()
    sample = flat[:: len(flat) // _SAMPLE_ROWS + 1]
    # Searching among a few classes is cheaper than hashing every row. Among many ids, it is not.
    if values.dtype.kind in "US" and 0 < len(distinct := np.unique(sample)) <= _SAMPLE_ROWS // 4:
        codes = _search_dictionary(distinct, flat)
        if (is_unseen := codes < 0).any():
            distinct = np.union1d(distinct, flat[is_unseen])
            codes = _search_dictionary(distinct, flat)
        return codes.reshape(values.shape), distinct.tolist()
    first_index_by_value: dict[Any, int] = {}
    try:
        first_indices = np.fromiter(
            map(first_index_by_value.setdefault, flat.tolist(), count()), np.intp, len(flat)
        )
    except TypeError as error:
        validate_equal_shapes(name, flat)
        raise InputError(
            "nested_values",
            "{argument} must hold one value in each row ({cause}). Stack lists into a matrix.",
            argument=name,
            cause=str(error),
        ) from None
    code_by_row = (first_indices == np.arange(len(flat))).cumsum() - 1
    return code_by_row.take(first_indices).reshape(values.shape), list(first_index_by_value)


def _search_dictionary(dictionary: HostArray, values: HostArray) -> HostArray:
    """Return the index of each value in the sorted `dictionary`, or -1 if it is absent."""

    def search_block(rows: slice) -> HostArray:
        codes = dictionary.searchsorted(values[rows]).astype(np.int32)
        return np.where(dictionary.take(codes, mode="clip") == values[rows], codes, -1)

    return np.concatenate(
        parallel_map(search_block, split_into_blocks(len(values), _SAMPLE_ROWS * 4))
    )


def _convert_factorized(
    factorized: tuple[HostArray, list[Any]], name: str, as_ids: bool
) -> tuple[HostArray, HostArray | None]:
    """Convert a factorized column to the result of `load_values`."""
    codes, distinct = factorized
    if _are_text(distinct):
        # A fixed-width dtype pads every string to the longest.
        has_long_strings = as_ids and max(map(len, distinct)) > _MAX_FIXED_WIDTH_LENGTH
        return _sort_dictionary(codes, np.array(distinct, object if has_long_strings else None))
    has_decimals = any(isinstance(value, Decimal) for value in distinct)
    distinct = [
        _convert_decimal(value) if isinstance(value, Decimal) else value for value in distinct
    ]
    is_text = np.array([isinstance(value, str | bytes) for value in distinct], bool)
    is_number = np.array([_is_number(value) for value in distinct], bool)
    if not (is_text | is_number).all():
        location, index = locate_first(~(is_text | is_number)[codes])
        value = distinct[codes[index]]
        cause = (
            "a missing value"
            if is_missing_value(value)
            else "a value that is neither text nor a number"
        )
        raise InputError(
            "invalid_value",
            "{argument} has {cause} {location}: {value}.",
            argument=name,
            cause=cause,
            location=location,
            value=repr(value),
        )
    if is_number.all():
        values = to_exact_array(distinct)
        if values.dtype.kind == "O" and as_ids:
            return _sort_dictionary(codes, values)
        if values.dtype.kind == "O" and has_decimals:  # As scores or weights, they may be rounded.
            values = values.astype(np.float64)
        is_small = values.dtype.kind == "i" and -128 < values.min() <= values.max() < 128
        return (values.astype(np.int8) if is_small else values)[codes], None
    location, index = locate_first(is_text[codes] != is_text[codes.flat[0]])
    raise InputError(
        "mixed_text_and_numbers",
        "{argument} mixes text and numbers: {value} is {location}.",
        argument=name,
        value=repr(distinct[codes[index]]),
        location=location,
    )


def _are_text(values: list[Any]) -> bool:
    return bool(values) and all(
        issubclass(value_type, str | bytes) for value_type in set(map(type, values))
    )


def _sort_dictionary(codes: HostArray, distinct: HostArray) -> tuple[HostArray, HostArray]:
    dictionary, ranks = np.unique(distinct, return_inverse=True)
    return ranks.astype(np.min_scalar_type(len(dictionary))).take(codes), dictionary


def _convert_decimal(value: Decimal) -> float:
    """Return `value` as a float, or as an int if a float would lose digits."""
    is_wide = value.is_finite() and abs(value) >= _MAX_EXACT_FLOAT_INTEGER and value == int(value)
    return int(value) if is_wide else float(value)


def to_exact_array(values: list[Any]) -> HostArray:
    """Return an array in which distinct integers stay distinct.

    Its dtype is object if no 64-bit dtype holds all of them.
    """
    array = np.array(values)
    are_numbers = array.dtype.kind in "fO" and len(values) and all(map(_is_number, values))
    if are_numbers and max(map(abs, values)) >= _MAX_EXACT_FLOAT_INTEGER:
        has_integers = any(isinstance(value, numbers.Integral) for value in values)
        if has_integers and all(value % 1 == 0 for value in values):
            integers = list(map(int, values))
            for dtype in (np.int64, np.uint64):
                with contextlib.suppress(OverflowError):
                    return np.array(integers, dtype)
            return np.array(integers, object)
    return array


def to_group_key(value: Any) -> Any:
    return value if isinstance(value, str | numbers.Real) or is_missing_value(value) else str(value)


def is_missing_value(value: Any) -> bool:
    return value is None or (not isinstance(value, str) and str(value) in _MISSING_STRINGS)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and value == value


def find_missing_rows(backend: Backend, name: str, column: Any) -> HostArray:
    """Return a flat mask of the rows that are None, NaN, NaT, null or masked."""
    library = get_library_name(column)
    if library == "polars" and hasattr(column, "is_null"):
        mask = (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
    elif library == "pyarrow" and hasattr(column, "is_null"):
        mask = column.is_null(nan_is_null=True)
    elif hasattr(column, "isna"):  # pandas and cuDF
        mask = column.isna()
    elif isinstance(column, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(column).ravel() | find_missing_rows(backend, name, column.data)
    elif (array := to_array(column, name, backend)).dtype.kind in "OT":
        codes, distinct_values = factorize_array(array, name)
        mask = np.array(list(map(is_missing_value, distinct_values)), bool)[codes]
    else:
        mask = array != array
    return to_host(to_array(mask, name, backend)).ravel()


def fill_missing_rows(backend: Backend, name: str, column: Any, is_missing: HostArray) -> Any:
    """Return `column` with its first present value in each missing row, and its type unchanged."""
    indices = np.where(is_missing, is_missing.argmin(), np.arange(len(is_missing)))
    library = get_library_name(column)
    if library == "polars":
        return column[indices]
    if library == "pyarrow" or hasattr(column, "isna") or isinstance(column, np.ma.MaskedArray):
        return column.take(indices)
    array = to_array(column, name, backend)
    return array.take(
        indices if isinstance(array, np.ndarray) else backend.to_backend_array(indices)
    )
