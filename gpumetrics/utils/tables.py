"""Tables as mappings from a name to a 1-D array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Columns = dict[str, NDArray[Any]]
"""1-D arrays of one length, which `pandas.DataFrame` and `polars.DataFrame` take."""


def concatenate_tables(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def select_rows(table: Columns, rows: NDArray[Any] | slice) -> Columns:
    return {name: column[rows] for name, column in table.items()}


def is_overall(table: Columns) -> NDArray[Any]:
    """Return a mask of the table rows that cover all input rows, and not one group."""
    return np.asarray(np.equal(table["by"], np.array(None)))


def add_empty_group_columns(table: Columns) -> Columns:
    """Return `table` with `by` and `group` columns of None, like those of group results."""
    empty_column = np.full(len(table["model"]), None)
    return table | {"by": empty_column, "group": empty_column}


def to_records(table: Columns) -> list[dict[str, Any]]:
    """Return a dict for each row, with only values that strict JSON allows."""
    rows = zip(*(map(_to_json_value, column.tolist()) for column in table.values()), strict=True)
    return [dict(zip(table, row, strict=True)) for row in rows]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
