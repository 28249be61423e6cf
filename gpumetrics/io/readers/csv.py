"""Reads delimited text files with DuckDB, detecting the header, separator and quote escape.

DuckDB's dialect detection is disabled: it can take an apostrophe for a quote or a data row for the
header, and silently drop rows.
"""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import duckdb

from gpumetrics.exceptions import InputError
from gpumetrics.io.readers.base import (
    LINE_TOO_LONG,
    MAX_LINE_BYTES,
    RowOrientedShard,
    build_varchar_columns_sql,
    quote_sql_string,
)
from gpumetrics.io.value_parsing import build_fast_number_sql, is_fraction

SEPARATORS = "\t;|,"  # Ties go to the earlier one, which is less likely to occur in a column name.
_HEADER_SAMPLE_ROW_COUNT = 20

# The content of a quoted field, by escape character: RFC 4180's quote and Spark's backslash.
_QUOTED_PATTERNS_BY_ESCAPE = {'"': '(?:[^"]|"")*', "\\": r'(?:[^"\\]|\\.|\\$)*'}

_LENIENT_OPTIONS = (
    "auto_detect=false, header=false, comment='', strict_mode=false, null_padding=true"
)
_STRICT_OPTIONS = "auto_detect=false, header=true, strict_mode=true"
_DECIMAL_POINT_NUMBER = re.compile(r"[+-]?\d*\.?\d*([eE][+-]?\d+)?", re.ASCII)
# DuckDB needs about 100 KB for each field of a row.
_MAX_EXTRA_FIELDS = 1_000
# The delimiter is a Unicode noncharacter, so that each line is a single field.
_LINE_DIALECT = "delim='\U0010ffff', quote='', escape=''"
HEADER_SEARCH_LINE_COUNT = 100


class CsvHeader(NamedTuple):
    row_index: int
    separator: str
    rows: list[list[str]]  # the header and a sample of the data rows, with trimmed fields


def find_header(lines: list[str], expected_columns: Collection[str]) -> CsvHeader:
    """Return the row that has `expected_columns` or, without any, the first plausible header.

    `lines` must contain no blank lines.
    """
    rows = _join_multiline_rows(lines)
    names = {name.strip().casefold() for name in expected_columns}
    best_header, best_rank = None, (-1, False)
    for row_index in range(len(rows)):
        header = _parse_header_at(rows, row_index)
        header_fields, *data_rows = header.rows
        matched_indices = [
            index for index, field in enumerate(header_fields) if field.casefold() in names
        ]
        is_name_repeated = any(
            row[index : index + 1] == [header_fields[index]]
            for index in matched_indices
            for row in data_rows
        )
        if row_index and (is_name_repeated or any(map(is_fraction, header_fields))):
            continue  # A data row, in which a label may equal a column name.
        is_plausible = _is_plausible_header(header_fields, data_rows, header.separator)
        if (len(matched_indices), is_plausible) > best_rank:
            best_header, best_rank = header, (len(matched_indices), is_plausible)
        if is_plausible and (matched_indices or not names):
            break
    assert best_header is not None
    return best_header


def is_data_row(header: CsvHeader) -> bool:
    """Return whether `header` is a data row. Distinct integers are pandas' default names."""
    names, *rows = header.rows
    are_numbers = all(re.fullmatch(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?", name) for name in names)
    are_column_indices = (
        len(names) > 1 and len(set(names)) == len(names) and all(map(str.isdecimal, names))
    )
    return (len(names) == 1 and names in rows) or (
        are_numbers and not are_column_indices and names != ["0"]
    )


def _join_multiline_rows(lines: list[str]) -> list[str]:
    """Return the rows in `lines`, joining the lines of multi-line quoted fields."""
    return re.findall(r'(?:(?<![^\n\t;|, ])"[^"]*"|[^\n])+', "\n".join(lines))


def _parse_header_at(rows: list[str], row_index: int) -> CsvHeader:
    sample_rows = rows[row_index : row_index + _HEADER_SAMPLE_ROW_COUNT]
    sample_rows[0] = sample_rows[0].removeprefix("# ")  # The header prefix of numpy.savetxt.
    separator = _detect_separator(*(re.sub(r'"[^"]*"', "_", row) for row in sample_rows))
    if separator == " ":
        parsed_rows = (
            [field.strip('"') for field in re.findall(r'(?:"[^"]*")+|\S+', row)]
            for row in sample_rows
        )
    else:
        csv.field_size_limit(1 << 21)
        cleaned_rows = (re.sub("[\r\0]", "", row) for row in sample_rows)
        parsed_rows = (
            next(csv.reader([row], delimiter=separator, skipinitialspace=True))
            for row in cleaned_rows
        )
    return CsvHeader(
        row_index, separator, [[field.strip() for field in row] for row in parsed_rows]
    )


def _detect_separator(header: str, *rows: str) -> str:
    """Return the most frequent separator in `header`, preferring one with that count in `rows`."""

    def rank_separator(separator: str) -> tuple[bool, int]:
        count = header.count(separator)
        return count > 0 and all(row.count(separator) == count for row in rows), count

    best = max(SEPARATORS, key=rank_separator)
    return best if best in header else " "


def _is_plausible_header(header: list[str], rows: list[list[str]], separator: str) -> bool:
    """Return whether `header` names at least half the fields of a typical row.

    An index column may be unnamed.
    """
    if not rows or (header[0].startswith("#") and header[0] != "#") or header[0].startswith("sep="):
        return False
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    if width == 1:
        # Single-field rows must contain no other separator, except a decimal comma.
        (last_field, *_) = rows[-1]
        if any(other in last_field for other in "\t;|") or last_field.count(",") > is_fraction(
            last_field
        ):
            return False
    # With commas, an extra field may be caused by a decimal comma.
    allows_unnamed_index = separator != ","
    named_count = sum(map(bool, header))
    return len(header) <= width <= len(header) + allows_unnamed_index and 2 * named_count >= width


class CsvQuoting(NamedTuple):
    escape: str
    multiline_field_count: int  # the number of fields that span lines


def build_standard_row_pattern(separator: str) -> str:
    """Return a regex for a line that is unambiguously one complete row under RFC 4180."""
    field_pattern = f'(?:(?:"[^"]*")+|[^"{separator}]*)'
    return f"{field_pattern}(?:[{separator}]{field_pattern})*\r?"


def infer_quoting(lines: list[str], separator: str) -> CsvQuoting | None:
    """Return the quoting that parses all the non-standard `lines`, or None if none does.

    A wrong escape character would merge rows into one field.
    """
    for escape, content in _QUOTED_PATTERNS_BY_ESCAPE.items():
        if (
            multiline_field_count := _count_multiline_fields(lines, separator, content)
        ) is not None:
            return CsvQuoting(escape, multiline_field_count)
    # Text after a closing quote, as in `"So" he said`, is harmless if no quote stays open.
    field_pattern = f'(?: *+(?:"[^"]*+"[^"{separator}]*+)++|{_build_unquoted_pattern(separator)})'
    row_pattern = re.compile(f"{field_pattern}(?:[{separator}]{field_pattern})*+")
    if all(row_pattern.fullmatch(line) and '\\"' not in line for line in lines):
        return CsvQuoting('"', 0)
    return None


def _build_unquoted_pattern(separator: str) -> str:
    return f'(?! *")[^{separator}]*+'


def _count_multiline_fields(
    lines: Iterable[str], separator: str, quoted_pattern: str
) -> int | None:
    """Return the number of multi-line fields, or None if a quote is misplaced or unclosed."""
    field_pattern = f'(?: *+"{quoted_pattern}+"[ \r]*+|{_build_unquoted_pattern(separator)})'
    row_pattern = re.compile(
        f'(?:{field_pattern}[{separator}])*+(?:{field_pattern}|(?P<open> *+"{quoted_pattern}+))'
    )
    count, is_open = 0, False
    for line in lines:
        if not (match := row_pattern.fullmatch('"' * is_open + line)):
            return None
        count += is_open and match.start("open") != 0
        is_open = match["open"] is not None
    return None if is_open else count


class CsvShard(RowOrientedShard):
    """A text file whose fields are separated by tabs, semicolons, pipes, commas or spaces."""

    def _read_schema(self) -> None:
        self._file_arguments = self._prepare_file_arguments()
        self._all_lines_sql = self._build_read_csv_sql(["line"], _LINE_DIALECT)
        self._validate_last_line()
        self._nonblank_lines_sql = (
            f"(FROM {self._all_lines_sql} WHERE trim(line, ' {SEPARATORS}\"') <> '')"
        )
        head = self._execute(
            f"FROM {self._nonblank_lines_sql} LIMIT {HEADER_SEARCH_LINE_COUNT}"
        ).fetchall()
        if not (lines := [line for (line,) in head]):
            raise InputError("empty_file", "{path} is empty.", path=str(self.path))
        self._validate_column_count(max(lines[0].count(separator) for separator in SEPARATORS) + 1)
        self._header = header = find_header(lines, self._hints.columns)
        if is_data_row(header) and not set(header.rows[0]) & set(self._hints.columns):
            raise InputError(
                "missing_header",
                "{path} starts with data. Add a first row that names its columns.",
                path=str(self.path),
            )
        self._separator = header.separator
        self._set_columns(self._infer_column_names(header))
        self.expects_decimal_commas = self._separator == ";" or any(
            re.search(r"^-?\d+,\d+%?$" if self._separator == "," else r"\d,\d", field)
            for row in header.rows[1:]
            for field in row
        )
        self._escape, self.multiline_field_count = self._detect_quoting()
        # Two extra fields detect a row that is longer than the header.
        self._column_count = len(
            self.column_names
        )  # `column_names` later gains the partition keys.
        self._set_table(self._column_count + 2)

    def _validate_last_line(self) -> None:
        """Raise if the last line is too long, since DuckDB's parallel reader silently drops it."""
        if self._codec == "uncompressed":
            with self._readable_path.open("rb") as file:
                file.seek(max(0, self._readable_path.stat().st_size - 2 * MAX_LINE_BYTES))
                tail = file.read().rstrip(b"\r\n")
            length = len(tail) - 1 - max(tail.rfind(b"\n"), tail.rfind(b"\r"))
        else:
            lines = self._build_read_csv_sql(["line"], f"{_LINE_DIALECT}, parallel=false")
            ((length,),) = self._execute(f"SELECT max(strlen(line)) FROM {lines}").fetchall()
        if (length or 0) > MAX_LINE_BYTES:
            raise InputError(
                "line_too_long",
                "{path} cannot be read. {cause}",
                path=str(self.path),
                cause=LINE_TOO_LONG,
            )

    def _set_table(self, field_count: int) -> None:
        """Split each row into `field_count` fields. DuckDB ignores any further ones."""
        self._field_refs = [f"c{index}" for index in range(field_count)]
        self._table_sql = self._build_data_rows_sql()

    def _widen_table(self) -> None:
        """Add extra fields if a row may have a value after two empty ones, like `0,0.1,,,7`."""
        separator = self._separator
        has_empty_fields = f"""regexp_matches(line, '([{separator}][ "\u00a0]*){{3}}')"""
        trimmed = f"rtrim(line, ' \r{separator}')"
        # The earlier lines of a row with a multi-line field may hold all of its other fields.
        offset = self._column_count * bool(self.multiline_field_count)
        ((field_count,),) = self._execute(
            f"SELECT {offset} + coalesce(max(len(string_split({trimmed}, '{separator}'))), 0) "
            f"FROM {self._all_lines_sql} WHERE {has_empty_fields}"
        ).fetchall()
        if field_count > len(self._field_refs):
            self._set_table(min(field_count, self._column_count + _MAX_EXTRA_FIELDS))

    def _infer_column_names(self, header: CsvHeader) -> list[str]:
        names, *rows = header.rows
        width, *widths = (
            max((index + 1 for index, field in enumerate(row) if field), default=0)
            for row in header.rows
        )
        # R and pandas may omit the index from the header. With commas as separators, an unquoted
        # decimal comma has the same effect.
        has_index = (
            set(widths) == {len(names) + 1}
            and self._separator != ","
            and len({row[0] for row in rows}) == len(rows)
        )
        if has_index:
            return ["", *names]
        # Keep an unnamed last column, unless it may be the digits after a decimal comma.
        is_split = (
            self._separator == "," and max(widths, default=0) > width and _has_split_numbers(rows)
        )
        return names[:width] if is_split else names

    def _load_table(self, column_refs: list[str], score_refs: Collection[str]) -> None:
        """Load with DuckDB's much faster strict parser if the file is regular, else leniently."""
        head = self._header.rows[1:]
        indices = {ref: index for index, ref in enumerate(self.column_refs)}
        numeric_refs = [
            ref for ref in column_refs if ref in score_refs and _is_float_column(head, indices[ref])
        ]
        is_regular = self._separator != " " and not (
            self._header.row_index or self.multiline_field_count
        )
        if is_regular and self._header.rows[0] == self.column_names[: len(self._header.rows[0])]:
            with contextlib.suppress(duckdb.InvalidInputException, duckdb.ConversionException):
                if self._load_strictly(column_refs, numeric_refs):
                    return
        if self._separator != " ":
            self._widen_table()
        self._copy_columns(
            column_refs, {ref: build_fast_number_sql(ref) for ref in numeric_refs}, self._table_sql
        )

    def _load_strictly(self, column_refs: list[str], numeric_refs: list[str]) -> bool:
        """Return whether the strict parser succeeded. On failure, nothing stays loaded."""
        # DuckDB's CSV parser reads 1_0 as 10.
        double_refs = set(() if self._may_contain(b"_") else numeric_refs)
        file_refs = self._field_refs[: self._column_count]
        columns = ", ".join(
            f"{ref}: '{'DOUBLE' if ref in double_refs else 'VARCHAR'}'" for ref in file_refs
        )
        dialect = f"""delim='{self._separator}', quote='"', escape='{self._escape}', comment=''"""
        table = (
            f"read_csv({self._file_arguments}, columns={{{columns}}}, {dialect}, {_STRICT_OPTIONS})"
        )
        numeric_sql = {
            ref: ref if ref in double_refs else build_fast_number_sql(ref) for ref in numeric_refs
        }
        self._copy_columns(column_refs, numeric_sql, table)
        # A row that is empty in these columns may be blank, and the header may follow blank rows.
        if numeric_refs:
            is_irregular = f"{numeric_refs[0]} IS NULL"
        else:
            name = quote_sql_string(self.column_names[self.column_refs.index(column_refs[0])])
            is_irregular = (
                f"NOT {_build_is_nonblank_sql(column_refs[:1])} OR {column_refs[0]} = {name}"
            )
        if self._execute(
            f"SELECT count(*) FROM {self._loaded_table} WHERE {is_irregular}"
        ).fetchall() == [(0,)]:
            return True
        self.release_columns()
        return False

    def _may_contain(self, byte: bytes, *, in_header: bool = False) -> bool:
        """Return False only if `byte` is absent. The header is searched if `in_header` is set.

        With CR line endings, the first line spans the file, so it is always searched.
        """
        if self._codec != "uncompressed":
            return True
        with self._readable_path.open("rb") as file:
            first_line = file.readline(1 << 21)
            if (in_header or b"\r" in first_line.rstrip()) and byte in first_line:
                return True
            return any(byte in chunk for chunk in iter(functools.partial(file.read, 1 << 20), b""))

    def _detect_quoting(self) -> CsvQuoting:
        # Space-separated files are split line by line.
        if self._separator == " " or not self._may_contain(b'"', in_header=True):
            return CsvQuoting('"', 0)
        standard_row = quote_sql_string(build_standard_row_pattern(self._separator))
        is_nonstandard = f"""contains(line, '\\"') OR NOT regexp_full_match(line, {standard_row})"""
        needs_inspection = f"""if(contains(line, '"'), {is_nonstandard}, false)"""
        records = self._execute(f"FROM {self._all_lines_sql} WHERE {needs_inspection}").fetchall()
        advice = 'Save it with such cells in quotes, and each quote in them doubled ("").'
        if (quoting := infer_quoting([line for (line,) in records], self._separator)) is None:
            raise InputError(
                "unbalanced_quote",
                '{path} has a quote (") that is never closed, or is out of place. {remedy}',
                path=str(self.path),
                remedy=advice,
            )
        if quoting.multiline_field_count:
            separators = f"strlen(line) - strlen(replace(line, '{self._separator}', ''))"
            query = f"SELECT count(DISTINCT {separators}) FROM {self._nonblank_lines_sql}"
            if self._execute(query).fetchall() == [(1,)]:
                raise InputError(
                    "ambiguous_multiline_quote",
                    '{path} has quotes (") that join several lines into one cell, yet each line is '
                    "a whole row. {remedy}",
                    path=str(self.path),
                    remedy=advice,
                )
        return quoting

    def _build_fields_sql(self) -> str:
        """Return SQL that splits every row into fields, including the header and preamble."""
        field_refs = self._field_refs
        if self._separator == " ":
            lines_sql = self._nonblank_lines_sql
            tokens = f"""SELECT regexp_extract_all(line, '(?:"[^"]*")+|\\S+') w FROM {lines_sql}"""
            expressions = (
                f"""trim(w[{index + 1}], '"') AS {ref}""" for index, ref in enumerate(field_refs)
            )
            return f"(SELECT {', '.join(expressions)} FROM ({tokens}))"
        # With multi-line fields, a parallel reader cannot find where a row starts.
        quoting = (
            f"""quote='"', escape='{self._escape}', parallel={not self.multiline_field_count}"""
        )
        return self._build_read_csv_sql(field_refs, f"delim='{self._separator}', {quoting}")

    def _build_data_rows_sql(self) -> str:
        """Return SQL for the non-blank rows after the header, failing on a wrong field count."""
        is_malformed = _build_is_nonblank_sql(self._field_refs[self._column_count :])
        if self._separator == " ":  # An empty field would shift the following ones.
            is_malformed += f" OR {self._field_refs[self._column_count - 1]} IS NULL"
        problem = quote_sql_string(
            f"A row does not have the {self._column_count} cells of the header. Is a decimal comma "
            "or a separator not in quotes? The row is: "
        )
        row = f"concat_ws(' | ', {', '.join(self._field_refs[:50])})[:200]"
        check = f"CASE WHEN {is_malformed} THEN error({problem} || {row}) ELSE true END"
        table = f"FROM {self._build_fields_sql()} WHERE {_build_is_nonblank_sql(self._field_refs)}"
        return f"(FROM ({table} OFFSET {self._header.row_index + 1}) WHERE {check})"

    def _build_read_csv_sql(self, field_refs: list[str], dialect: str) -> str:
        columns = build_varchar_columns_sql(field_refs)
        return f"read_csv({self._file_arguments}, columns={columns}, {dialect}, {_LENIENT_OPTIONS})"


def _is_float_column(rows: list[list[str]], index: int) -> bool:
    """Return whether the fields at `index` are decimal-point numbers, not all of them integers."""
    fields = [row[index] for row in rows if index < len(row)]
    return all(map(_DECIMAL_POINT_NUMBER.fullmatch, fields)) and any(map(is_fraction, fields))


def _has_split_numbers(rows: list[list[str]]) -> bool:
    """Return whether most rows have two adjacent fields that would form a number like 0,25."""
    pairs = [
        (index, decimals)
        for row in rows
        for index, (integer_digits, decimals) in enumerate(itertools.pairwise(row))
        if integer_digits.lstrip("-").isdecimal() and decimals.isdecimal()
    ]
    counts = Counter(index for index, _ in pairs)
    return any(2 * counts[index] > len(rows) and decimals not in "01" for index, decimals in pairs)


def _build_is_nonblank_sql(field_refs: list[str]) -> str:
    """Return SQL for whether any of `field_refs` is not blank."""
    # Trimming is slow, and most rows start with a digit or a letter.
    starts_alphanumeric = (
        f"{field_refs[0]} BETWEEN '0' AND ':' OR {field_refs[0]} BETWEEN 'A' AND '{{'"
    )
    trimmed = f"trim(concat({', '.join(field_refs)}), ' \r\u00a0{SEPARATORS}\"')"
    return f"if({starts_alphanumeric}, true, {trimmed} <> '')"
