"""Reads a spreadsheet workbook by converting one of its sheets to tab-separated text."""

import csv
from pathlib import Path
from typing import Any

from gpumetrics.exceptions import InputError
from gpumetrics.io.discovery import get_display_name
from gpumetrics.io.readers.csv import HEADER_SEARCH_LINE_COUNT, CsvShard
from gpumetrics.utils.formatting import format_list
from gpumetrics.utils.optional_imports import import_optional

# A sheet with at most this many rows may be a legend that describes the columns.
_MAX_LEGEND_ROWS = 20

Sheet = list[list[Any]]


class WorkbookShard(CsvShard):
    def _materialize_file(self) -> Path:
        calamine = import_optional("python_calamine", "xlsx")
        try:
            with calamine.CalamineWorkbook.from_path(self.path) as book:
                sheets = {
                    name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
                    for name in book.sheet_names
                }
        except calamine.CalamineError as error:
            raise InputError(
                "unreadable_workbook",
                "{path} cannot be read as a workbook. {cause}",
                path=str(self.path),
                cause=str(error),
            ) from None
        self._hints = self._hints._replace(encoding=None)
        with (copy := self._session.generate_path()).open(
            "w", encoding="utf-8", newline=""
        ) as file:
            rows = (map(_format_field, row) for row in self._select_sheet(sheets))
            csv.writer(file, delimiter="\t").writerows(rows)
        return copy

    def _select_sheet(self, sheets: dict[str, Sheet]) -> Sheet:
        """Return the only sheet that has the expected columns. Raise if several do."""
        expected_names = {name.strip().casefold() for name in self._hints.columns}
        headers = {
            name: _find_header_names(rows, expected_names)
            for name, rows in sheets.items()
            if any(rows)
        }
        matches = [name for name in headers if headers[name]] or list(headers)
        if long_sheets := [name for name in matches if len(sheets[name]) > _MAX_LEGEND_ROWS]:
            # A legend lists the names vertically. Several in one row are a short table's header.
            names = set().union(*(headers[name] for name in long_sheets))
            matches = [
                name for name in matches if name in long_sheets or len(headers[name] & names) > 1
            ]
        if len(matches) > 1:
            raise InputError(
                "ambiguous_sheet",
                "Any of the sheets {sheets} in {path} may hold the predictions. Save the right one "
                "as a file of its own.",
                sheets=format_list(matches),
                path=str(self.path),
            )
        if len(headers) > 1:
            name = get_display_name(self.path)
            self.notes.append(f"Only the sheet {matches[0]!r} of {name} is read.")
        return sheets[matches[0]] if matches else []


def _find_header_names(sheet: Sheet, expected_names: set[str]) -> set[str]:
    """Return the case-folded names in the first row that has any of `expected_names`."""
    rows = (
        {_format_field(field).strip().casefold() for field in row}
        for row in sheet[:HEADER_SEARCH_LINE_COUNT]
    )
    return next((names - {""} for names in rows if names & expected_names), set())


def _format_field(field: Any) -> str:
    """Return `field` as text, without the ".0" of an integer that the workbook stores as float."""
    return str(field).removesuffix(".0") if isinstance(field, float) else str(field)
