"""Reads NumPy, safetensors and PyTorch files, without executing pickled code."""

import contextlib
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpumetrics.backends.cpu.backend import CpuBackend
from gpumetrics.backends.protocol import HostArray
from gpumetrics.backends.value_range import get_bfloat16_dtype
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import is_bfloat16, to_array
from gpumetrics.io.readers.base import Shard, SqlBuilder
from gpumetrics.io.value_parsing import build_fast_number_sql
from gpumetrics.utils.optional_imports import import_optional

_OBJECT_ARRAY = re.compile("Object arrays|Python objects")  # in NumPy's errors

ArrayFileContents = tuple[list[str], Callable[[str], Any]]
"""The array names in a file, and a function that reads an array by name."""


def _open_npy(path: Path, *, is_header_only: bool) -> ArrayFileContents:
    """Open an .npy file.

    With `is_header_only`, the arrays are memory-mapped, and their data must not be accessed.
    """
    array = np.lib.format.open_memmap(path, "r") if is_header_only else np.load(path)
    if array.dtype.names:
        return list(array.dtype.names), array.__getitem__
    return [path.stem], lambda _: array


def _open_npz(path: Path) -> ArrayFileContents:
    def read_array(name: str) -> Any:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            return file[name]

    with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
        return list(file), read_array


def _open_safetensors(path: Path) -> ArrayFileContents:
    get_bfloat16_dtype()  # Registers the dtype's name with NumPy.
    file = import_optional("safetensors", "safetensors").safe_open(path, "numpy")
    return file.keys(), file.get_tensor


def _open_torch_file(path: Path) -> ArrayFileContents:
    torch = import_optional("torch", "torch")
    is_zip = zipfile.is_zipfile(path)
    try:
        contents = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        if not is_zip:
            raise InputError(
                "legacy_torch_format",
                "It is pickled data, such as PyTorch's format before 1.6, which could run code. If "
                "you trust it, load it and save it again with the defaults of torch.save.",
            ) from None
        if "Unsupported operand" in str(error):
            raise InputError(
                "unsupported_pickle_protocol",
                "PyTorch cannot load its pickle instructions safely. Save plain tensors, with the "
                "default pickle_protocol of torch.save.",
            ) from None
        raise
    if not isinstance(contents, dict):
        return [path.stem], lambda _: contents
    values_by_name = {str(name): value for name, value in contents.items()}
    return list(values_by_name), values_by_name.__getitem__


_MEMORY_MAPPING_READERS = {
    ".safetensors": _open_safetensors,
    ".pt": _open_torch_file,
    ".pth": _open_torch_file,
}


def _convert_to_column(value: Any, name: str) -> HostArray:
    """Convert `value` to a NumPy array, flattening a matrix that has a single column."""
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if is_list and all(len(getattr(item, "shape", ())) for item in value):
        raise InputError(
            "tensor_list", "{name!r} is a list of tensors. Concatenate or stack them.", name=name
        )
    array = to_array(value, repr(name), CpuBackend())
    return np.asarray(array[:, 0] if array.shape[1:] == (1,) else array)


class ArrayShard(Shard):
    """A file of named arrays, in which a vector is a column and a matrix is a column of lists."""

    def _read_schema(self) -> None:
        shapes, dtypes = {}, {}
        with self._translate_library_errors():
            names, read_array = self._open_contents(is_header_only=True)
            for name in names:
                array = _convert_to_column(read_array(name), name)
                shapes[name], dtypes[name] = array.shape, array.dtype
                del array  # Only one is in memory at a time.
        if not (lengths := {name: shape[0] for name, shape in shapes.items() if shape}):
            raise InputError("no_array", "{path} holds no array.", path=str(self.path))
        # Arrays of the most common length are columns. Others may hold, for example, class names.
        requested_lengths = [lengths[name] for name in self._hints.columns if name in lengths]
        counts = Counter(requested_lengths or lengths.values())
        self.row_count = max(counts, key=lambda length: (counts[length], length))
        columns = [name for name in lengths if lengths[name] == self.row_count]
        self.non_column_shapes = {
            name: shapes[name] for name in lengths if lengths[name] != self.row_count
        }
        self._set_columns(columns)
        self._array_names = dict(zip(self.column_refs, columns, strict=True))
        for column_ref, name in self._array_names.items():
            shape, dtype = shapes[name], dtypes[name]
            if dtype.kind in "biuf" or is_bfloat16(dtype):
                (self.list_dtypes if shape[1:] else self.numeric_dtypes)[column_ref] = dtype.name
            elif shape[1:] or dtype.kind in "Vc":
                raise InputError(
                    "unsupported_array",
                    "{path} holds an array of {dtype}, with shape {shape}.",
                    path=str(self.path),
                    dtype=str(dtype),
                    shape=shape,
                )

    def _open_contents(self, *, is_header_only: bool = False) -> ArrayFileContents:
        suffix = self.path.suffix.lower()
        if suffix in _MEMORY_MAPPING_READERS:
            return _MEMORY_MAPPING_READERS[suffix](self._session.get_snapshot(self.path))
        if suffix == ".npy":
            return _open_npy(self.path, is_header_only=is_header_only)
        return _open_npz(self.path)

    @contextlib.contextmanager
    def _translate_library_errors(self) -> Iterator[None]:
        """Convert each library's exceptions for a corrupt file into a one-line `InputError`."""
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, pickle.UnpicklingError) or _OBJECT_ARRAY.search(cause):
                cause = "It holds pickled objects, which could run code. Save plain arrays."
            raise InputError(
                "unreadable_file",
                "{path} cannot be read. {cause}",
                path=str(self.path),
                cause=cause,
            ) from None

    def fetch_matrix(self, column_ref: str) -> HostArray:
        return self.read_array(self._array_names[column_ref])

    def read_array(self, name: str) -> HostArray:
        with self._translate_library_errors():
            _, read_array = self._open_contents()
            return _convert_to_column(read_array(name), name)

    def fetch_numbers(
        self, column_refs: list[str], build_sql: SqlBuilder = build_fast_number_sql
    ) -> list[HostArray]:
        parse_numbers = super().fetch_numbers
        return [
            self.fetch_matrix(ref)
            if ref in self.numeric_dtypes
            else parse_numbers([ref], build_sql)[0]
            for ref in column_refs
        ]

    def _get_relation(self, column_refs: list[str]) -> str:
        columns = {
            "row": np.zeros(self.row_count, bool)
        }  # Sets the row count if no array is requested.
        for column_ref in set(column_refs) - set(self.partition_values.values()):
            if column_ref in self.list_dtypes:
                columns[column_ref] = np.ones(self.row_count, bool)  # A matrix has no text.
            elif (array := self.fetch_matrix(column_ref)).dtype.kind in "biuf":
                columns[column_ref] = np.ascontiguousarray(array)
            elif is_bfloat16(array.dtype):
                columns[column_ref] = array.astype(np.float32)
            else:
                columns[column_ref] = array.astype(str).astype(object)
        self._session.connection.register("arrays", columns)
        return "arrays"
