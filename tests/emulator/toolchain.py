"""Compiles the runtime and the kernels with g++, caching the results on disk."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

EMULATOR_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = EMULATOR_DIRECTORY.parents[1] / "build" / "emulator"

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing")
# Shadow stacks and fortified jumps both object to a jump from one stack to another.
RUNTIME_FLAGS = ("-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition")
KERNEL_FLAGS = (
    "-Og",  # Higher levels invent loads and duplicate barriers, which would look like faults.
    "-g1",
    "-fwhole-program",  # Drops the other kernels of the file, and their shared memory.
    "-fno-exceptions",
    "-nostdlib",  # runtime.cpp replaces the sanitizers' libraries.
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero,shift-exponent,float-cast-overflow",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
    "-Werror=return-type",
    "-lgcc",
)


class CompileError(Exception):
    """g++ failed to compile the source."""


@functools.cache
def load_runtime() -> ctypes.CDLL:
    source = _read_source("runtime.cpp").replace('#include "races.h"', _read_source("races.h"))
    return ctypes.CDLL(str(_build_library(source, RUNTIME_FLAGS)), ctypes.RTLD_GLOBAL)


def build_kernel(code: str, name: str, options: tuple[str, ...]) -> Path:
    """Build a library whose one export, `emulator_kernel`, describes the kernel `name`."""
    # No g++ attribute can carry a number back to a template, so the bounds come from the text.
    bounds = re.search(rf"__launch_bounds__\s*\(([^;{{}}]*)\)\s*(?:void\s+)?{name}\s*\(", code)
    source = f"""{_read_source("dialect.h")}
#line 1 "source.cu"
{code}
__attribute__((externally_visible)) extern const emulator::Kernel emulator_kernel =
    emulator::Entry<{name}>::with_bounds({bounds[1] if bounds else ""});
"""
    macros = tuple(option for option in options if option.startswith("-D"))
    return _build_library(source, KERNEL_FLAGS + macros)


def resolve_source_lines(library: Path, offset: int) -> str:
    """Return the source line of an instruction, then the lines that inlined it."""
    command = ["addr2line", "--inlines", "--basenames", "-e", str(library), hex(offset)]
    return ", from ".join(re.findall(r"\S+:\d+", subprocess.check_output(command, text=True)))


def _read_source(name: str) -> str:
    return f'#line 1 "{name}"\n{(EMULATOR_DIRECTORY / name).read_text()}'


@functools.cache
def _get_compiler_version() -> str:
    return subprocess.check_output(["g++", "-dumpfullversion", "-dumpmachine"], text=True)


def _build_library(source: str, flags: tuple[str, ...]) -> Path:
    command = ["g++", "-x", "c++", "-", *COMMON_FLAGS, *flags]
    digest = hashlib.sha256(repr((_get_compiler_version(), command, source)).encode()).hexdigest()
    library = CACHE_DIRECTORY / f"{digest[:32]}.so"
    if not library.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        (CACHE_DIRECTORY / ".gitignore").write_text("*\n")
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            temporary_library = Path(directory) / library.name
            result = subprocess.run(
                [*command, "-o", str(temporary_library)],
                input=source,
                text=True,
                capture_output=True,
            )
            if result.returncode:
                raise CompileError(result.stderr)
            temporary_library.replace(
                library
            )  # Atomic, so parallel test processes never load half a file.
    return library
