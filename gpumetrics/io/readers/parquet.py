"""Read Parquet and Arrow files, whose columns have types."""

from typing import Any

from gpumetrics.exceptions import InputError
from gpumetrics.io.readers.base import Shard
from gpumetrics.utils.optional_imports import import_optional

# The DuckDB types with a NumPy equivalent. Columns of other types are parsed from their text.
_NUMPY_DTYPES = {"BOOLEAN": "?", "FLOAT": "f4", "DOUBLE": "f8"} | {
    prefix + name: f"{kind}{size}"
    for prefix, kind in (("", "i"), ("U", "u"))
    for name, size in (("TINYINT", 1), ("SMALLINT", 2), ("INTEGER", 4), ("BIGINT", 8))
}


class _TypedShard(Shard):
    def _set_dtypes(self, are_half_floats: list[bool]) -> None:
        """Record the dtypes of the numeric columns. DuckDB reports float16 as float32."""
        schema = self._execute(f"DESCRIBE FROM {self._table_sql}").fetchall()
        for column_ref, (_, duckdb_type, *_), is_half in zip(
            self.column_refs, schema, are_half_floats, strict=True
        ):
            element, *dimensions = duckdb_type.split("[")
            if element in _NUMPY_DTYPES and len(dimensions) <= 1:
                dtype = "f2" if is_half and element == "FLOAT" else _NUMPY_DTYPES[element]
                (self.list_dtypes if dimensions else self.numeric_dtypes)[column_ref] = dtype


class ParquetShard(_TypedShard):
    def _read_schema(self) -> None:
        file_sql = self._build_file_sql(self.path)
        # DuckDB renames a column whose name differs from another's only in letter case.
        query = f"SELECT name, num_children, type FROM parquet_schema({file_sql})"
        fields = _get_top_level_fields(self._execute(query).fetchall())
        table = f"read_parquet({file_sql}, hive_partitioning=false)"
        self._set_columns([name for name, _ in fields], table)
        self._set_dtypes([physical_type == "FIXED_LEN_BYTE_ARRAY" for _, physical_type in fields])


def _get_top_level_fields(schema: list[tuple[str, int | None, str]]) -> list[tuple[str, str]]:
    """Return each column's name and its last leaf's type, from a depth-first `schema`."""
    fields: list[tuple[str, str]] = []
    descendant_count = 0
    for name, child_count, physical_type in schema[1:]:
        if descendant_count:
            descendant_count -= 1
            name = fields.pop()[0]
        fields.append((name, physical_type))
        descendant_count += child_count or 0
    return fields


class ArrowShard(_TypedShard):
    """An Arrow IPC file (Feather) or stream."""

    def _read_schema(self) -> None:
        pa, dataset = (
            import_optional("pyarrow", "arrow"),
            import_optional("pyarrow.dataset", "arrow"),
        )
        try:
            with self.path.open("rb") as file:
                is_stream = file.read(6) != b"ARROW1"
            if not is_stream:
                table = dataset.dataset(self.path, format="ipc")
            else:
                snapshot = pa.memory_map(str(self._session.get_snapshot(self.path)))
                table = pa.ipc.open_stream(snapshot).read_all()
        except pa.ArrowException as error:
            raise InputError(
                "unreadable_file",
                "{path} cannot be read. {cause}",
                path=str(self.path),
                cause=str(error),
            ) from None
        schema = table.schema
        are_half_floats = ["halffloat" in str(field.type) for field in schema]
        if any(are_half_floats):  # DuckDB cannot read them from Arrow.
            float32_schema = pa.schema(
                [field.with_type(_promote_half_floats(pa, field.type)) for field in schema]
            )
            table = (
                dataset.dataset(self.path, float32_schema, "ipc")
                if hasattr(table, "files")
                else table.cast(float32_schema)
            )
        self._session.connection.register(name := self._session.generate_name(), table)
        self._set_columns(schema.names, name)
        self._set_dtypes(are_half_floats)


def _promote_half_floats(pa: Any, dtype: Any) -> Any:
    if "halffloat" not in str(dtype):
        return dtype
    return pa.float32() if dtype == pa.float16() else pa.list_(pa.float32())
