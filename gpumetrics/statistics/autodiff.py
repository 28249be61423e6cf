"""Reverse-mode automatic differentiation of formulas that are written with NumPy.

A metric therefore needs no handwritten derivative, and one backward pass gives the gradient for
any number of classes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gpumetrics.backends.protocol import HostArray

type Pullback = Callable[[HostArray], Any]
"""Maps the gradient with respect to an operation's result to that with respect to one operand."""

type Axis = int | tuple[int, ...] | None


def _compute_step(difference: Any) -> Any:
    """Return the Heaviside step. Operands of `maximum` that tie get half the gradient each."""
    return np.heaviside(difference, 0.5)


_POWER_DERIVATIVES = (lambda _, a, b: b * a ** (b - 1), lambda result, a, b: result * np.log(a))
# For each operand, the partial derivative as a function of the result and the operands.
_DERIVATIVES: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda *_: 1.0, lambda *_: 1.0),
    np.subtract: (lambda *_: 1.0, lambda *_: -1.0),
    np.multiply: (lambda _, a, b: b, lambda _, a, b: a),
    np.divide: (lambda _, a, b: 1 / b, lambda result, a, b: -result / b),
    np.positive: (lambda *_: 1.0,),
    np.negative: (lambda *_: -1.0,),
    np.reciprocal: (lambda result, _: -(result**2),),
    np.absolute: (lambda _, a: np.sign(a),),
    np.fabs: (lambda _, a: np.sign(a),),
    np.sign: (lambda *_: 0.0,),
    np.power: _POWER_DERIVATIVES,
    np.float_power: _POWER_DERIVATIVES,
    np.square: (lambda _, a: 2 * a,),
    np.sqrt: (lambda result, _: 0.5 / result,),
    np.cbrt: (lambda result, _: 1 / (3 * result**2),),
    np.hypot: (lambda result, a, b: a / result, lambda result, a, b: b / result),
    np.exp: (lambda result, _: result,),
    np.exp2: (lambda result, _: result * math.log(2),),
    np.expm1: (lambda _, a: np.exp(a),),
    np.log: (lambda _, a: 1 / a,),
    np.log1p: (lambda _, a: 1 / (1 + a),),
    np.log2: (lambda _, a: 1 / (a * math.log(2)),),
    np.log10: (lambda _, a: 1 / (a * math.log(10)),),
    np.logaddexp: (
        lambda result, a, b: np.exp(a - result),
        lambda result, a, b: np.exp(b - result),
    ),
    np.maximum: (lambda _, a, b: _compute_step(a - b), lambda _, a, b: _compute_step(b - a)),
    np.minimum: (lambda _, a, b: _compute_step(b - a), lambda _, a, b: _compute_step(a - b)),
    np.sin: (lambda _, a: np.cos(a),),
    np.cos: (lambda _, a: -np.sin(a),),
    np.arcsin: (lambda _, a: 1 / np.sqrt(1 - a**2),),
    np.arctan: (lambda _, a: 1 / (1 + a**2),),
    np.tanh: (lambda result, _: 1 - result**2,),
    np.arctanh: (lambda _, a: 1 / (1 - a**2),),
}
# A node's ID exceeds those of its operands, so descending IDs are a reverse topological order.
_node_ids = itertools.count()


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A float array that is a node of the computation graph. Its methods are those of NumPy."""

    __slots__ = ("node_id", "operands", "value")

    def __init__(self, value: Any, *operands: tuple[Any, Pullback]) -> None:
        self.value, self.node_id = value, next(_node_ids)
        self.operands = [operand for operand in operands if isinstance(operand[0], TracedArray)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        return int(self.value.ndim)

    def __len__(self) -> int:
        return len(self.value)

    def __array__(self, *_: Any, **__: Any) -> HostArray:
        _raise_unsupported("a conversion to numpy.ndarray, as by numpy.array or numpy.asarray")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            _raise_unsupported(f"numpy.{ufunc.__name__}.{method}")
        if options:
            _raise_unsupported(f"numpy.{ufunc.__name__} with the arguments {sorted(options)}")
        values = [_get_value(operand) for operand in operands]
        result = ufunc(*values)
        if ufunc.nout == 1 and result.dtype.kind == "b":
            return result
        if ufunc not in _DERIVATIVES:
            _raise_unsupported(f"numpy.{ufunc.__name__}")
        pullbacks = (
            lambda gradient, derivative=derivative: gradient * derivative(result, *values)
            for derivative in _DERIVATIVES[ufunc]
        )
        return TracedArray(result, *zip(operands, pullbacks, strict=True))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function not in _ARRAY_FUNCTIONS:
            _raise_unsupported(f"{function.__module__}.{function.__name__}")
        return _ARRAY_FUNCTIONS[function](*operands, **options)

    def __getitem__(self, index: Any) -> "TracedArray":
        def scatter_gradient(gradient: HostArray) -> HostArray:
            scattered = np.zeros(self.value.shape)
            if np.may_share_memory(selected, self.value):
                scattered[index] = gradient
            else:  # An advanced index can select one element several times.
                np.add.at(scattered, index, gradient)
            return scattered

        selected = self.value[index]
        return TracedArray(selected, (self, scatter_gradient))

    def astype(self, dtype: Any) -> "TracedArray":
        if np.dtype(dtype).kind != "f":
            _raise_unsupported(f"astype({np.dtype(dtype).name})")
        return self

    def transpose(self) -> "TracedArray":
        return TracedArray(self.value.T, (self, np.transpose))

    def reshape(self, *shape: Any) -> "TracedArray":
        return TracedArray(
            self.value.reshape(*shape), (self, lambda gradient: gradient.reshape(self.shape))
        )

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _trace_clip(self, min, max)

    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> "TracedArray":
        sums = self.value.sum(axis, keepdims=True)
        return TracedArray(
            sums if keepdims else sums.squeeze(axis),
            (self, lambda gradient: np.full(self.shape, gradient.reshape(sums.shape))),
        )

    def mean(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        sums = self.sum(axis, keepdims=keepdims)
        return sums / (self.value.size / sums.value.size)

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> "TracedArray":
        maxima = self.value.max(axis, keepdims=True)
        is_maximum = self.value == maxima
        fractions = is_maximum / is_maximum.sum(axis, keepdims=True)  # Ties divide the gradient.
        return TracedArray(
            maxima if keepdims else maxima.squeeze(axis),
            (self, lambda gradient: gradient.reshape(maxima.shape) * fractions),
        )

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> "TracedArray":
        if axis is None:
            return self.reshape(-1).cumsum(0)
        return TracedArray(
            self.value.cumsum(axis),
            (self, lambda gradient: np.flip(np.flip(gradient, axis).cumsum(axis), axis)),
        )


def _get_value(operand: Any) -> Any:
    return operand.value if isinstance(operand, TracedArray) else operand


def _trace_where(condition: Any, if_true: Any, if_false: Any) -> TracedArray:
    mask = _get_value(condition)
    return TracedArray(
        np.where(mask, _get_value(if_true), _get_value(if_false)),
        (if_true, lambda gradient: np.where(mask, gradient, 0)),
        (if_false, lambda gradient: np.where(mask, 0, gradient)),
    )


def _trace_clip(array: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    """Implement `numpy.clip`, whose bounds may also be named `min` and `max`."""
    lower, upper = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        _raise_unsupported(f"numpy.clip with the arguments {sorted(bounds)}")
    array = array if lower is None else np.maximum(array, lower)
    return array if upper is None else np.minimum(array, upper)


def _trace_stack(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    pullbacks = (
        lambda gradient, index=index: gradient.take(index, axis) for index in range(len(arrays))
    )
    stacked = np.stack([_get_value(array) for array in arrays], axis)
    return TracedArray(stacked, *zip(arrays, pullbacks, strict=True))


def _trace_concatenate(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    values = [_get_value(array) for array in arrays]
    offsets = np.cumsum([np.shape(value)[axis] for value in values])[:-1]
    pullbacks = (
        lambda gradient, index=index: np.split(gradient, offsets, axis)[index]
        for index in range(len(arrays))
    )
    return TracedArray(np.concatenate(values, axis), *zip(arrays, pullbacks, strict=True))


_ARRAY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _trace_where,
    np.clip: _trace_clip,
    np.stack: _trace_stack,
    np.concatenate: _trace_concatenate,
    np.sum: TracedArray.sum,
    np.mean: TracedArray.mean,
    np.max: TracedArray.max,
    np.min: TracedArray.min,
    np.cumsum: TracedArray.cumsum,
    np.reshape: TracedArray.reshape,
    np.transpose: TracedArray.transpose,
}


def _raise_unsupported(operation: str) -> NoReturn:
    functions: list[Any] = [*_DERIVATIVES, *_ARRAY_FUNCTIONS]
    supported_names = sorted(function.__name__ for function in functions)
    raise TypeError(
        f"Cannot differentiate {operation}. Add its derivative to {__name__}, or write the formula "
        f"with these NumPy functions, and without in-place operators: {', '.join(supported_names)}."
    )


def compute_gradients(
    formula: Callable[..., Any], values: Sequence[Any], seed: Any = 1.0
) -> list[Any]:
    """Return the gradient of the sum of `formula(*values) * seed` with respect to each value.

    A value is an array or a named tuple of arrays, and its gradient has the same structure. An
    array that `formula` does not use gets the scalar 0.0. Elements get 0 where the formula is NaN
    or its derivative is not finite.
    """
    leaves = [
        _map_arrays(value, lambda array: TracedArray(array.astype(float))) for value in values
    ]
    with np.errstate(all="ignore"):
        result = formula(*leaves)
        gradients = {result.node_id: np.where(np.isnan(result.value), 0.0, seed)}
        pending_nodes = {result.node_id: result}
        while pending_nodes:
            node = pending_nodes.pop(max(pending_nodes))
            for operand, pullback in node.operands:
                gradient = _sum_to_shape(pullback(gradients[node.node_id]), operand.value.shape)
                previous = gradients.get(operand.node_id)
                gradients[operand.node_id] = gradient if previous is None else previous + gradient
                pending_nodes[operand.node_id] = operand
            if node.operands:
                del gradients[node.node_id]

    def get_leaf_gradient(leaf: TracedArray) -> Any:
        gradient = gradients.get(leaf.node_id)
        return 0.0 if gradient is None else np.where(np.isfinite(gradient), gradient, 0)

    return [_map_arrays(leaf, get_leaf_gradient) for leaf in leaves]


def _map_arrays(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to an array, or to each field of a named tuple that is an array."""
    if not isinstance(value, tuple):
        return function(value)
    array_types = np.ndarray, TracedArray
    return type(value)(*(function(f) if isinstance(f, array_types) else f for f in value))


def _sum_to_shape(gradient: HostArray, shape: tuple[int, ...]) -> HostArray:
    """Sum `gradient` over the axes along which an operand of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded_shape = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
    return np.asarray(gradient.sum(axes).reshape(shape))
