"""Comparison of the functions of custom metrics, which unpickling may have copied."""

import dis
import functools
import pickle
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpumetrics.metrics.registry import MetricDefinition
from gpumetrics.statistics.loss_sums import CustomFunction, CustomSumStatistic


def has_same_definition(first: MetricDefinition, second: MetricDefinition) -> bool:
    """Return whether two metrics with the same name have the same custom function and threshold.

    Functions are compared by value: their bytecode, defaults, closures and referenced globals.
    """
    first_functions, second_functions = map(_list_custom_functions, (first, second))
    if not (first_functions or second_functions):
        return True
    first_keys, second_keys = ([s.sharing_key for s in m.statistics] for m in (first, second))
    return first_keys == second_keys and _are_equivalent(first_functions, second_functions, {})


def _list_custom_functions(metric: MetricDefinition) -> list[Any]:
    candidates = [s.function for s in metric.statistics if isinstance(s, CustomSumStatistic)]
    if isinstance(metric.formula, functools.partial):
        candidates += metric.formula.args
    return [value._function for value in candidates if isinstance(value, CustomFunction)]


def _are_equivalent(first: Any, second: Any, visited: dict[tuple[int, int], Any]) -> bool:
    """Compare by value. `visited` ends cycles, and keeps its objects alive so IDs stay unique."""
    if first is second or (id(first), id(second)) in visited:
        return True
    if type(first) is not type(second):
        return False
    visited[id(first), id(second)] = first, second
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_are_equivalent(*pair, visited) for pair in pairs)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            _are_equivalent(value, second[key], visited) for key, value in first.items()
        )
    if (components := _get_components(first)) is not None:
        return _are_equivalent(components, _get_components(second), visited)
    try:
        # Pickling covers NaN, and the types whose `==` is identity or elementwise.
        return (first == second) is True or pickle.dumps(first) == pickle.dumps(second)
    except Exception:  # An object that cannot be pickled is no copy of another.
        return False


def _get_components(value: Any) -> Any:
    """Return the values that determine the behavior of `value`, or None if it is opaque."""
    match value:
        case FunctionType():
            code, namespace = value.__code__, value.__globals__
            closure = [variable.cell_contents for variable in value.__closure__ or ()]
            # `co_names` also has attribute names, so it would match unrelated globals.
            loads = (op for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
            referenced = {op.argval: namespace.get(op.argval) for op in loads}
            return code, value.__defaults__, value.__kwdefaults__, closure, referenced
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
        case np.ndarray():  # Its pickle depends on the memory layout.
            return (
                value.shape,
                value.tolist() if value.dtype == object else value.tobytes(),
                value.dtype,
            )
        case type() | ModuleType():
            return None
    return getattr(value, "__dict__", None) or None
