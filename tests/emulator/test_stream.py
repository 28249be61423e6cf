"""Copies from pinned memory complete as late as stream order allows."""

import numpy as np
import pytest

from tests.device import allocate_pinned_array, needs_emulator

from . import HostMemoryRaceError, cupy, pinned_memory, record, stream
from .test_kernels import compile_kernel

pytestmark = needs_emulator


def upload_with_set(source):
    destination = cupy.empty(source.shape, source.dtype)
    destination.set(source)
    return destination


def upload_with_memcpy(source):
    destination = cupy.empty(source.shape, source.dtype)
    current_stream = cupy.cuda.get_current_stream()
    destination.data.copy_from_host_async(source.ctypes.data, source.nbytes, current_stream)
    return destination


UPLOAD_FUNCTIONS = [upload_with_set, upload_with_memcpy, cupy.asarray]


@pytest.mark.parametrize("upload", UPLOAD_FUNCTIONS)
@pytest.mark.parametrize(("is_pinned", "expected"), [(True, 21), (False, 11)])
def test_only_pinned_source_is_read_at_synchronization(upload, is_pinned, expected):
    source = np.full(64, 10, np.uint32)
    source = allocate_pinned_array(source) if is_pinned else source
    uploaded = upload(source)
    compile_kernel("data[t] += 1;")((1,), (64,), (uploaded.reshape(8, 8)[:],))
    source[:] = 20
    assert uploaded.get().tolist() == [expected] * 64


def test_event_completes_only_earlier_copies():
    source = allocate_pinned_array(np.zeros(1))
    first = upload_with_set(source)
    event = cupy.cuda.get_current_stream().record()
    second = upload_with_set(source)
    assert not event.done
    event.synchronize()
    assert event.done
    source[:] = 1
    assert (first.item(), second.item()) == (0, 1)


@pytest.mark.parametrize("upload", UPLOAD_FUNCTIONS)
def test_freed_source_is_poisoned_unless_cupy_retains_it(upload):
    uploaded = upload(allocate_pinned_array(np.ones(1, np.uint8)))
    assert uploaded.item() == (1 if upload is cupy.asarray else pinned_memory.POISON)


def test_source_modified_after_array_operation_raises():
    source = allocate_pinned_array(np.ones(4))
    doubled = upload_with_set(source) * 2
    source[0] = 0
    with pytest.raises(HostMemoryRaceError, match="32 bytes"):
        doubled.get()


def test_queued_launch_may_access_memory_freed_after_submission():
    source, output = allocate_pinned_array(np.arange(64, dtype=np.uint32)), cupy.zeros(64, "u4")
    kernel = compile_kernel("output[t] = input[t];", "unsigned* input, unsigned* output")
    kernel((1,), (64,), (upload_with_set(source), output))
    assert output.get().tolist() == list(range(64))


@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_large_pageable_copy_synchronizes(excess_bytes):
    with record() as activity:
        upload_with_set(np.zeros(stream.MAX_ASYNC_PAGEABLE_BYTES + excess_bytes, np.uint8))
    assert activity.synchronizations == excess_bytes
