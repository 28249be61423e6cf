"""Tracks temporary files and directories, so that a signal handler can remove them."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_active_paths: set[Path] = set()


@contextlib.contextmanager
def reserve_temp_path(directory: Path, prefix: str) -> Iterator[Path]:
    """Yield an unused path in `directory`, and remove whatever was created there on exit."""
    _active_paths.add(path := directory / f"{prefix}{uuid.uuid4().hex}")
    try:
        yield path
    finally:
        _remove_path(path)
        _active_paths.remove(path)


def remove_temp_paths() -> None:
    for path in list(_active_paths):
        _remove_path(path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
