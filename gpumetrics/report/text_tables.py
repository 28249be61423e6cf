"""Formatting of tables of strings as text, Markdown or HTML. A table's first row is its header."""

import html
import math
import os
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

TextTable = Sequence[Sequence[str]]

LINE_WIDTH = 80
MAX_PRINTED_ROWS = 30
_COLUMN_SEPARATOR = "  "
_MAX_NAME_LENGTH = 40
# C0 and C1 controls, line separators, bidirectional overrides and isolates, and lone surrogates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def format_signed(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:+.4f}"


def format_interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"{format_number(low)} to {format_number(high)}"


def format_p_value(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "<0.0001" if value < 0.0001 else f"{value:.4f}"


def truncate_table(table: TextTable, max_rows: int | None) -> TextTable:
    return (
        table if max_rows is None else append_omitted_count(table[: max_rows + 1], len(table) - 1)
    )


def append_omitted_count(table: TextTable, row_count: int) -> TextTable:
    """Append a count of the omitted rows to `table`, which had `row_count` before truncation."""
    if (omitted_count := row_count - len(table[1:])) == 0:
        return table
    return [*table, [f"({omitted_count:,} more)", *[""] * (len(table[0]) - 1)]]


def build_table(columns: Mapping[str, Iterable[str]], row_count: int) -> TextTable:
    """Build a table from `columns` by header, which hold the first of `row_count` rows."""
    return append_omitted_count([list(columns), *zip(*columns.values(), strict=True)], row_count)


def format_text_table(table: TextTable) -> str:
    """Format `table` as aligned text.

    Columns that exceed `LINE_WIDTH` continue in another panel, which repeats the first column.
    """
    names, *columns = (
        _pad_column(
            _abbreviate_column([escape_control_characters(cell) for cell in column]),
            align_right=index > 0,
        )
        for index, column in enumerate(zip(*table, strict=True))
    )
    panels = [[names]]
    for column in columns:
        headers = [cells[0] for cells in (*panels[-1], column)]
        if len(panels[-1]) > 1 and _get_display_width(_COLUMN_SEPARATOR.join(headers)) > LINE_WIDTH:
            panels.append([names])
        panels[-1].append(column)
    return "\n\n".join(
        "\n".join(_COLUMN_SEPARATOR.join(row).rstrip() for row in zip(*panel, strict=True))
        for panel in panels
    )


def wrap_text(text: str, bullet: str = "") -> str:
    return textwrap.TextWrapper(LINE_WIDTH, bullet, " " * len(bullet)).fill(
        escape_control_characters(text)
    )


def format_markdown_table(table: TextTable) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in table)
    delimiter_row = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax in `text`, including autolinks."""
    text = re.sub(
        r"[\\`*_\[\]|~$!#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", escape_control_characters(text)
    )
    return html.escape(text, quote=False)


def format_html(summary: str, tables: Sequence[TextTable], notes: Sequence[str]) -> str:
    def format_row(cells: Sequence[str], tag: str) -> str:
        first, *others = map(html.escape, cells)
        value_cells = "".join(f"<{tag}>{cell}</{tag}>" for cell in others)
        return f'<tr><{tag} style="text-align: left">{first}</{tag}>{value_cells}</tr>'

    blocks = [f"<p>{html.escape(summary)}</p>"]
    for header, *body in tables:
        rows = "".join(format_row(cells, "td") for cells in body)
        blocks.append(
            f"<table><thead>{format_row(header, 'th')}</thead><tbody>{rows}</tbody></table>"
        )
    items = "".join(f"<li>{html.escape(note)}</li>" for note in notes)
    # The classes keep a notebook from typesetting names that hold dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}<ul>{items}</ul></div>'


def escape_control_characters(text: str) -> str:
    """Return `text` with escapes for control characters, line breaks and bidirectional marks."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def abbreviate_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Replace the middle of `name` with an ellipsis if it exceeds `max_length`."""
    return (
        name
        if len(name) <= max_length
        else f"{name[: max_length // 2 - 2]}...{name[1 - max_length // 2 :]}"
    )


def _abbreviate_column(cells: list[str]) -> list[str]:
    """Abbreviate long `cells`. If two would become equal, remove their common prefix first."""
    abbreviated = list(map(abbreviate_name, cells))
    if len(set(abbreviated)) == len(set(cells)):
        return abbreviated
    long_cells = [cell for cell in cells if len(cell) > _MAX_NAME_LENGTH]
    prefix_length = len(os.path.commonprefix(long_cells))  # noqa: RUF071
    abbreviated = [
        c if c == s else abbreviate_name(f"...{c[prefix_length:]}")
        for c, s in zip(cells, abbreviated, strict=True)
    ]
    return abbreviated if len(set(abbreviated)) == len(set(cells)) else cells


def _pad_column(cells: list[str], *, align_right: bool) -> list[str]:
    max_width = max(map(_get_display_width, cells))
    spaces = [" " * (max_width - _get_display_width(cell)) for cell in cells]
    return [s + cell if align_right else cell + s for s, cell in zip(spaces, cells, strict=True)]


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(
        0
        if unicodedata.category(char) in ("Mn", "Me", "Cf")
        else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )
