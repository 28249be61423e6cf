"""Counts the operations that would cost time on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Activity:
    launches: list[str] = field(default_factory=list)
    sorts: int = 0
    synchronizations: int = 0
    bytes_to_host: int = 0
    between_devices: list[str] = field(default_factory=list)


_active_recordings: list[Activity] = []


@contextmanager
def record() -> Iterator[Activity]:
    """Collect what any thread does inside the block."""
    activity = Activity()
    _active_recordings.append(activity)
    try:
        yield activity
    finally:
        _active_recordings.remove(activity)


def record_launch(name: str) -> None:
    for activity in _active_recordings:
        activity.launches.append(name)


def record_sort() -> None:
    for activity in _active_recordings:
        activity.sorts += 1


def record_synchronization(bytes_to_host: int = 0) -> None:
    for activity in _active_recordings:
        activity.synchronizations += 1
        activity.bytes_to_host += bytes_to_host


def record_peer_operation(step: str) -> None:
    for activity in _active_recordings:
        activity.between_devices.append(step)
