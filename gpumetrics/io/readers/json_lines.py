"""Reads JSON Lines files and JSON arrays of objects."""

from gpumetrics.exceptions import InputError
from gpumetrics.io.readers.base import RowOrientedShard, build_varchar_columns_sql, quote_sql_string


class JsonShard(RowOrientedShard):
    def _read_schema(self) -> None:
        file_arguments = f"{self._prepare_file_arguments()}, format='auto'"
        objects = f"read_json_objects({file_arguments})"
        numbered = f"SELECT json_keys(json) AS keys, row_number() OVER () AS row FROM {objects}"
        key_lists = self._execute(
            f"SELECT keys FROM ({numbered}) GROUP BY keys ORDER BY min(row)"
        ).fetchall()
        if not (
            keys := list(dict.fromkeys(key for (row_keys,) in key_lists for key in row_keys or []))
        ):
            raise InputError(
                "not_json_objects",
                "{path} cannot be read. Each line must be a JSON object.",
                path=str(self.path),
            )
        table = (
            f"read_json({file_arguments}, records=true, columns={build_varchar_columns_sql(keys)})"
        )
        # read_json rejects an empty key, and keys that differ only in case.
        if "" in keys or len({key.lower() for key in keys}) < len(keys):
            pointers = ("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
            values = ", ".join(f"json ->> {quote_sql_string(pointer)}" for pointer in pointers)
            table = f"(SELECT {values} FROM {objects})"
        self._set_columns(keys, table)
