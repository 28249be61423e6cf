"""The emulator is as strict as CuPy, and has no public name that CuPy lacks."""

import inspect
import json
import re
import subprocess
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from . import cupy, memory, record

# Run in a separate process, because `cupy` may be emulated in this one.
PRINT_REAL_SIGNATURES = """
import inspect, json, operator, sys
import cupy

def get_signature(name):
    member = operator.attrgetter(name)(cupy)
    try:
        return str(inspect.signature(member))
    except (TypeError, ValueError):  # Compiled functions give it as their docstring's first line.
        return (member.__doc__ or "").strip().partition("\\n")[0]

print(json.dumps({name: get_signature(name) for name in sys.argv[1:]}))
"""

# Prints the dtype of the first loop of each ufunc that takes bfloat16, which is CuPy's choice.
PRINT_REAL_BFLOAT16_RESULTS = """
import json, sys
import cupy, ml_dtypes, numpy
from cupy._sorting.search import _where_ufunc

ufuncs = {name: getattr(cupy, name) for name in sys.argv[1:]} | {"where": _where_ufunc}
results = {}
for name, ufunc in ufuncs.items():
    if isinstance(ufunc, cupy.ufunc):
        loop = next(x for x in ufunc._ops.ops if numpy.can_cast(ml_dtypes.bfloat16, x.in_types[-1]))
        results[name] = ufunc.nin, numpy.dtype(loop.out_types[0]).name
print(json.dumps(results))
"""


def list_public_names(namespace, prefix=""):
    """Yield each public name with the keywords it takes."""
    for name, member in vars(namespace).items():
        if name.startswith("_"):
            continue
        if isinstance(member, SimpleNamespace | type):
            yield from list_public_names(member, f"{prefix}{name}.")
        keywords = getattr(member, "keywords", [])
        if callable(member) and member is not cupy.ndarray and not hasattr(member, "keywords"):
            parameters = inspect.signature(member).parameters.values()
            keywords = [p.name for p in parameters if p.kind != p.POSITIONAL_ONLY]
        yield prefix + name, set(keywords) - {"self"}


@pytest.mark.skipif(PathFinder.find_spec("cupy") is None, reason="needs CuPy")
def test_every_name_and_keyword_exists_in_cupy():
    names = dict(list_public_names(cupy))
    command = [sys.executable, "-c", PRINT_REAL_SIGNATURES, *names]
    signatures = json.loads(subprocess.check_output(command))
    missing = {
        name: keywords - set(re.findall(r"\w+", signatures[name]))
        for name, keywords in names.items()
    }
    assert {name: keywords for name, keywords in missing.items() if keywords} == {}


@pytest.mark.skipif(PathFinder.find_spec("cupy") is None, reason="needs CuPy")
def test_ufuncs_promote_bfloat16_as_cupy_does():
    names = [name for name in vars(cupy) if not name.startswith("_")]
    command = [sys.executable, "-c", PRINT_REAL_BFLOAT16_RESULTS, *names]
    signatures = json.loads(subprocess.check_output(command))
    assert {"add", "maximum", "where"} <= signatures.keys()
    operand = cupy.ones(2, ml_dtypes.bfloat16)
    for name, (operand_count, expected_dtype) in signatures.items():
        result = getattr(cupy, name)(*[operand] * operand_count)
        assert result.dtype.name == expected_dtype, name


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        lambda a: a + np.arange(4),
        lambda a: np.arange(4) + a,
        lambda a: a == np.arange(4),
        lambda a: cupy.concatenate([a, np.arange(4)]),
        lambda a: a.sum(where=True),
        lambda a: a.astype(float).sort(),
        lambda a: a.reshape(1, 4).argsort(),
        lambda a: a.set(np.zeros(4)),
    ],
)
def test_unsupported_operation_raises(misuse):
    with pytest.raises(TypeError):
        misuse(cupy.arange(4))


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, a: np.float32(2) * a - 1,
        lambda xp, a: a[a > 2] << 1,
        lambda xp, a: a[a.argsort()],
        lambda xp, a: a[2],
        lambda xp, a: a.sum(dtype=np.int32),
        lambda xp, a: a.reshape(2, 2).T.astype(float, copy=False),
        lambda xp, a: xp.stack([a, ~a], axis=1),
        lambda xp, a: xp.unique(a, return_counts=True)[1],
        lambda xp, a: xp.broadcast_to(a, (2, 4)),
    ],
)
def test_results_stay_on_the_device_and_match_numpy(compute):
    values = np.array([5, 1, 3, 3])
    np.testing.assert_array_equal(
        compute(cupy, cupy.asarray(values)).get(), compute(np, values), strict=True
    )


def test_views_share_memory_and_transfers_do_not():
    host = np.zeros(4, np.int32)
    array = cupy.asarray(host)
    array[1:3] += 2
    cupy.from_dlpack(array)[3].fill(7)
    array.get()[0] = 9
    assert array.get().tolist() == [0, 2, 2, 7]
    assert not host.any()
    assert array.data.ptr % memory.ALIGNMENT == 0
    assert cupy.broadcast_to(array[1], (9,)).data.ptr == array.data.ptr + 4


def test_from_dlpack_refuses_host_memory():
    with pytest.raises(BufferError, match="device memory"):
        cupy.from_dlpack(np.zeros(1))


def test_empty_array_is_poisoned():
    assert set(cupy.empty((2, 3), np.int32).get().tobytes()) == {memory.POISON}


def test_record_counts_only_inside_its_block():
    array = cupy.arange(4, dtype=np.int32)
    with record() as activity:
        array.sort()
        array[array > 1].get()
        int(array.max())
        cupy.cuda.get_current_stream().synchronize()
    array.get()
    assert (activity.sorts, activity.synchronizations, activity.bytes_to_host) == (1, 4, 12)
