"""Imports the packages of an extra, with an error that names the extra."""

import importlib
from importlib.util import find_spec
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    """Import `module`, or raise an ImportError that says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}. Run: pip install 'gpumetrics[{extra}]'") from None


def require_plot_extra() -> None:
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise ImportError(
            f"Plots and reports need {' and '.join(missing)}. Install the extra: gpumetrics[plot]."
        )
