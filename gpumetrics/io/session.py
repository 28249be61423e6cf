"""The resources that the input files share: a DuckDB connection and a temporary directory."""

import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.utils.temp_paths import reserve_temp_path

# Columns beyond this budget are reread on demand, so memory does not grow with the model count.
BYTES_IN_MEMORY = 1 << 26
# Reads alternate between the label file and one model's file.
_MAX_SNAPSHOTS = 2

Connection = duckdb.DuckDBPyConnection
ArrayReader = Callable[[], HostArray]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that calls `read` on every conversion to NumPy."""

    read: ArrayReader
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def select_rows(self, rows: "LazyArray | HostArray | None") -> "LazyArray":
        """Return a lazy selection of `rows`. None selects all rows."""
        if rows is None:
            return self
        shape = len(rows), *self.shape[1:]
        return LazyArray(lambda: self.read().take(np.asarray(rows), axis=0), shape, self.dtype)


class ReadSession:
    """Owns the temporary tables, files and arrays of one run."""

    def __init__(self, connection: Connection, directory: Path, *, has_one_file: bool) -> None:
        self.connection, self._directory, self._has_one_file = connection, directory, has_one_file
        self._name_counter, self._bytes_in_memory = itertools.count(), 0
        self.change_detector = ChangeDetector()
        self._snapshots: dict[Path, Path] = {}  # by input file, least recently used first

    def generate_name(self) -> str:
        return f"temporary_{next(self._name_counter)}"

    def generate_path(self, suffix: str = "") -> Path:
        return self._directory / (self.generate_name() + suffix)

    def get_snapshot(self, path: Path) -> Path:
        """Return a private copy of `path` to memory-map.

        Truncating a mapped file, as overwriting it does, kills its reader with SIGBUS.
        """
        if (snapshot := self._snapshots.pop(path, None)) is None:
            (directory := self.generate_path()).mkdir()
            snapshot = shutil.copyfile(path, directory / path.name)
        self._snapshots[path] = snapshot
        if len(self._snapshots) > _MAX_SNAPSHOTS:
            with contextlib.suppress(PermissionError):  # Windows cannot delete a mapped file.
                self._snapshots.pop(next(iter(self._snapshots))).unlink()
        return snapshot

    def store_array(self, array: HostArray, read_again: ArrayReader | None = None) -> LazyArray:
        """Return `array` as a `LazyArray`, held in memory while `BYTES_IN_MEMORY` allows.

        Beyond that budget, it is reread with `read_again` or spilled to disk. A single input file
        without `read_again` was already parsed in full, so spilling would not lower peak memory.
        """
        fits = self._bytes_in_memory + array.nbytes <= BYTES_IN_MEMORY
        if fits or (read_again is None and self._has_one_file):
            self._bytes_in_memory += array.nbytes
            return LazyArray(lambda: array, array.shape, array.dtype)
        if read_again is None:
            array.tofile(path := self.generate_path())
            read_again = functools.partial(_read_raw_array, path, array.dtype, array.shape)
        return LazyArray(read_again, array.shape, array.dtype)


def _read_raw_array(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> HostArray:
    return np.fromfile(path, dtype).reshape(shape)


@contextlib.contextmanager
def open_read_session(*, has_one_file: bool) -> Iterator[ReadSession]:
    """Yield a session whose temporary directory has mode 0700 and is removed on exit."""
    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with (
        reserve_temp_path(Path(tempfile.gettempdir()), "gpumetrics-") as directory,
        duckdb.connect(config={**config, "temp_directory": f"{directory}/spill"}) as connection,
    ):
        directory.mkdir(0o700)
        connection.execute(
            "SET enable_progress_bar = false; SET enable_external_file_cache = false"
        )
        session = ReadSession(connection, directory, has_one_file=has_one_file)
        try:
            with session.change_detector.validate_on_exit():
                yield session
        except duckdb.OutOfMemoryException:
            raise MemoryError(
                "The files do not fit in memory and the temporary directory."
            ) from None


class ChangeDetector:
    """Detects an input file that changes during a run, which would mix two versions of it."""

    def __init__(self) -> None:
        self._signatures: dict[Path, tuple[int, ...] | None] = {}

    def watch_file(self, path: Path) -> None:
        """Record the signature of `path`. Call this before its first read."""
        self._signatures.setdefault(path, _read_signature(path))

    @contextlib.contextmanager
    def validate_on_exit(self) -> Iterator[None]:
        """Raise if a watched file changed, in place of any error that the change may cause."""
        try:
            yield
        except Exception:
            self._validate_files()
            raise
        self._validate_files()

    def _validate_files(self) -> None:
        for path, signature in self._signatures.items():
            if _read_signature(path) != signature:
                raise InputError(
                    "file_changed",
                    "{path} changed while it was being read. Run the command again once the file "
                    "is complete, or on a copy of it.",
                    path=str(path),
                ) from None


def _read_signature(path: Path) -> tuple[int, ...] | None:
    """Return the inode, size and timestamps of `path`, or None if it was deleted.

    `st_ctime_ns` changes even if a writer restores the modification time.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
