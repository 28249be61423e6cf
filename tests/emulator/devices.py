"""The emulated devices, streams and events."""

import threading

from . import activity, stream

COUNT = 2
started = {0}
"""The devices on which CUDA has been initialized, each at a cost in memory."""
_thread = threading.local()


def getDevice() -> int:
    return getattr(_thread, "device", 0)


def setDevice(device: int) -> None:
    started.add(Device(device).id)
    _thread.device = device


class Device:
    attributes = {"MultiProcessorCount": 2}  # noqa: RUF012

    def __init__(self, device: int | None = None) -> None:
        self.id = getDevice() if device is None else device
        if not 0 <= self.id < COUNT:
            raise RuntimeError(f"invalid device ordinal {self.id}")


class Event:
    def __init__(self) -> None:
        self._device = getDevice()
        self._operation_count = stream.get_submitted_count()

    @property
    def done(self) -> bool:
        return stream.is_complete(self._operation_count)

    def synchronize(self) -> None:
        stream.synchronize(self._operation_count)


class Stream:
    """The current stream of the current device."""

    ptr = 0

    def record(self) -> Event:
        return Event()

    def wait_event(self, event: Event) -> None:
        activity.record_peer_operation(f"GPU {getDevice()} waits for GPU {event._device}")

    def synchronize(self) -> None:
        stream.synchronize()
