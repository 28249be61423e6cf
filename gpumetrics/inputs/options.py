"""Validation of scalar options, which have no value per row."""

import numbers
from collections.abc import Collection
from typing import Any, Literal, NoReturn, get_args

from gpumetrics.exceptions import InputError

type WeightType = Literal["sampling", "value"]


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise InputError(
            "invalid_choice",
            "{argument} must be one of {choices}, not {value}.",
            argument=name,
            choices=", ".join(map(repr, choices)),
            value=repr(value),
        )


def validate_count(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Raise unless `value` is an integer from `minimum` to `maximum`, both inclusive."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= (
        maximum or int(value)
    ):
        bounds = f"from {minimum:,} " + ("up" if maximum is None else f"to {maximum:,}")
        raise InputError(
            "invalid_count",
            "{argument} must be a whole number {bounds}, not {value}.",
            argument=name,
            bounds=bounds,
            value=repr(value),
        )


def to_python_scalar(value: Any) -> Any:
    """Return a NumPy scalar or a 0-D array or tensor as a Python scalar, and others unchanged."""
    return value.item() if getattr(value, "shape", None) == () else value


def validate_weight_type(weight_type: WeightType | None) -> None:
    validate_choice("weight_type", weight_type, [*get_args(WeightType.__value__), None])


def raise_ambiguous_top(subject: str) -> NoReturn:
    """Raise an error that asks for `weight_type`.

    `subject` names the metric or function that selects the top-k rows.
    """
    raise InputError(
        "ambiguous_top",
        "{subject} selects the best-scored rows, which with weights has two readings. If a row "
        "stands for that many rows of the population, pass {@weight_type='sampling'}, and the top "
        "is by weight. If a weight is an amount such as a price, pass {@weight_type='value'}, and "
        "the top is by rows.",
        subject=subject,
    )
