"""The exceptions and the warning that are particular to gpumetrics."""

import functools
import re
import sys
import warnings
from typing import Any

from gpumetrics.messages import Message


class InputError(ValueError):
    """The arguments or the files cannot be evaluated as they are.

    Attributes
    ----------
    code : str
        Identifies the kind of error, such as "ambiguous_top".
    fields : dict
        The values that the message names.
    """

    def __init__(self, code: str, template: str, /, **fields: Any) -> None:
        self.message = Message(code, template, **fields)
        self.code, self.fields = code, fields
        super().__init__(str(self.message))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self.fields), (self.code, self.message.template)


class BackendUnavailableError(RuntimeError):
    """The CUDA backend was asked for and cannot run here."""


class DeviceMemoryError(MemoryError):
    """The GPU ran out of memory."""

    may_fit_in_chunks = False


class UndefinedMetricWarning(UserWarning):
    """A metric has no value on this input, such as ROC AUC with one class."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports exhausted memory, which CUDA libraries do as RuntimeError."""
    message_match = re.search("out of memory|ALLOC_FAILED", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(message_match)
    )


def emit_warning(message: str, category: type[Warning] = UndefinedMetricWarning) -> None:
    """Issue a warning that points at the first caller outside gpumetrics."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
