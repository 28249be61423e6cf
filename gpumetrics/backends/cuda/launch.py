"""Compiles each kernel specialization on first use, sizes its grid, and launches it."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import cupy

from gpumetrics.backends.cuda import tuning

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# A wheel holds the sources inside the package, and a checkout beside it.
KERNEL_DIRECTORY = next(
    path
    for path in (_PACKAGE_DIRECTORY / "kernels", _PACKAGE_DIRECTORY.parent / "kernels")
    if path.is_dir()
)

_INCLUDE_PATTERN = re.compile(r'#include "(.+)"')
_UNSIGNED_TYPE_NAMES = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}


class KernelSpecialization(NamedTuple):
    """A source file and the types that it is compiled for. None leaves a type undeclared."""

    file: str
    bits_size: int | None = None  # sizeof(BitsT)
    key_size: int | None = None  # sizeof(KeyT)
    weighted: bool | None = None  # whether CountT is double, and not u64
    value_size: int | None = None  # sizeof(ValueT), or 1 for a keys-only sort

    def build_source(self) -> str:
        """Return the source with its headers inlined, since CuPy's disk cache ignores headers."""
        lines = [
            f"[[maybe_unused]] constexpr int {name} = {value};"
            for name, value in tuning.get_kernel_constants().items()
        ]
        included_files: set[str] = set()
        lines += _expand_includes("common.cuh", included_files)
        sizes = {"BitsT": self.bits_size, "KeyT": self.key_size, "ValueT": self.value_size}
        lines += [
            f"using {name} = {_UNSIGNED_TYPE_NAMES[size]};" for name, size in sizes.items() if size
        ]
        if self.weighted is not None:
            lines.append(f"using CountT = {'double' if self.weighted else 'u64'};")
        return "\n".join(lines + _expand_includes(self.file, included_files)) + "\n"

    def launch(self, kernel_name: str, block_count: int, *arguments: Any) -> None:
        """Queue a kernel. CuPy checks no types: pass NumPy scalars, or a Python int for an i64."""
        _load_kernel(self, kernel_name)((block_count,), (tuning.BLOCK_SIZE,), arguments)


def _expand_includes(file: str, included_files: set[str]) -> list[str]:
    """Return the lines of `file`, with each header that is not in `included_files` inlined."""
    if file in included_files:
        return []
    included_files.add(file)
    lines = [f'#line 1 "{file}"']
    source = (KERNEL_DIRECTORY / file).read_text("utf-8")
    for line_number, line in enumerate(source.splitlines(), start=1):
        if include := _INCLUDE_PATTERN.fullmatch(line):
            lines += _expand_includes(include[1], included_files)
            lines.append(f'#line {line_number + 1} "{file}"')
        else:
            lines.append(line)
    return lines


@functools.cache
def _compile_module(specialization: KernelSpecialization) -> Any:
    return cupy.RawModule(code=specialization.build_source(), options=("--std=c++17",))


@functools.cache
def _load_kernel(specialization: KernelSpecialization, kernel_name: str) -> Any:
    return _compile_module(specialization).get_function(kernel_name)


def compute_grid_size(row_count: int, column_count: int = 1) -> int:
    """Return the block count for a `GridStrideLoop` in common.cuh."""
    saturating_block_count = get_multiprocessor_count() * tuning.BLOCKS_PER_MULTIPROCESSOR
    rows_per_block = tuning.BLOCK_SIZE * tuning.ITEMS_PER_THREAD
    return column_count * min(
        -(-row_count // rows_per_block), -(-saturating_block_count // column_count)
    )


def compute_warp_grid_size(warp_count: int) -> int:
    """Return the block count of a grid with at least `warp_count` warps."""
    return -(-warp_count * tuning.WARP_SIZE // tuning.BLOCK_SIZE)


def get_multiprocessor_count() -> int:
    return _query_multiprocessor_count(cupy.cuda.runtime.getDevice())


@functools.cache
def _query_multiprocessor_count(device_id: int) -> int:
    return int(cupy.cuda.Device(device_id).attributes["MultiProcessorCount"])
