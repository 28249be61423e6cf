"""Assertions that the CPU backend, the CUDA backend and scikit-learn agree."""

import warnings

import numpy as np
import sklearn.metrics

import gpumetrics as gm
from tests import device

TOLERANCE = 1e-12


def assert_same(actual, expected, *, exactly=False):
    """Assert equal structure, shapes and dtypes, and values within `TOLERANCE` unless `exactly`."""
    if isinstance(expected, str) or expected is None:
        assert actual == expected
        return
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, exactly=exactly)
        return
    actual, expected = (np.asarray(device.cupy.asnumpy(value)) for value in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exactly or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)


def to_scaled_floats(result):
    """Convert to floats and scale down, as a small count may be the difference of large ones."""
    if isinstance(result, dict | tuple | list):
        return list(map(to_scaled_floats, result.values() if isinstance(result, dict) else result))
    return np.asarray(np.nan if result is None else result, float) / 1024


def capture_outcome(call):
    """Return the result or ValueError of `call`, and whether it issued a UserWarning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except ValueError as error:
            return error, False
    return result, any(issubclass(warning.category, UserWarning) for warning in caught)


def assert_agreement(name, sample, *, exact=False, counts=False, reference=None, **options):
    """Assert that both backends match the reference's result, ValueError and warning.

    Return the CPU's result, or None if the input is rejected. `exact` requires bitwise equality of
    the backends on unweighted input. `counts` compares weighted counts with scikit-learn's as
    floats, because its dtype for them depends on the values.
    """
    function, reference = getattr(gm, name), reference or getattr(sklearn.metrics, name)
    expected, expects_warning = capture_outcome(lambda: sample.call_reference(reference, **options))
    on_cpu, warned = capture_outcome(lambda: sample.call(function, backend="cpu", **options))
    is_rejected = isinstance(on_cpu, ValueError)
    assert is_rejected == isinstance(expected, ValueError), (on_cpu, expected)
    if not is_rejected:
        assert_same(*(map(to_scaled_floats, (on_cpu, expected)) if counts else (on_cpu, expected)))
    assert warned == expects_warning
    if device.IS_REAL or device.CAN_EMULATE:
        on_cuda, warned = capture_outcome(
            lambda: sample.call(function, device.cupy, backend="cuda", **options)
        )
        if is_rejected or isinstance(on_cuda, ValueError):
            assert repr(on_cuda) == repr(on_cpu)
        else:
            assert_same(on_cuda, on_cpu, exactly=exact and sample.weights is None)
        assert warned == expects_warning
    return None if is_rejected else on_cpu
