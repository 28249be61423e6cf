"""The command-line options that determine which files and columns are loaded."""

import io
import re
from dataclasses import dataclass

from gpumetrics.exceptions import InputError


@dataclass(kw_only=True)
class DatasetOptions:
    files: list[str]
    truth: str | None
    encoding: str | None
    label: str | None
    positive: str | None
    ignored_label: str | None
    scores: list[str]
    are_logits: bool
    weight: str | None
    by: list[str]
    cluster: str | None
    query: str | None
    fold: str | None
    ids: list[str]
    same_order: bool
    model_column: str | None
    run_column: str | None
    run_pattern: str | None
    drop_missing: bool
    is_gated: bool = False  # if True, the gate reports a candidate's missing predictions
    baseline: str | None = None

    def __post_init__(self) -> None:
        if self.label is None and self.truth is None:
            raise InputError(
                "label_column_required", "Name the column of true labels with --label."
            )
        is_long = self.model_column is not None or self.run_column is not None
        if is_long and not self.ids:
            raise InputError(
                "id_column_required",
                "A long table needs --id, the column that matches the models' rows.",
            )
        if {self.model_column, self.run_column} & {n for by in self.by for n in by.split(",")}:
            raise InputError(
                "group_by_model_column",
                "--by cannot name the column of the models or of their runs.",
            )
        if self.same_order and self.ids:
            raise InputError(
                "conflicting_join_options",
                "Rows are paired by --id or by --same-order, but not by both.",
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
            re.compile(self.run_pattern or "")
        except LookupError:
            raise InputError(
                "unknown_encoding",
                "--encoding {encoding} is unknown. Try cp1252 or utf-16.",
                encoding=self.encoding,
            ) from None
        except re.error as error:
            raise InputError(
                "invalid_run_pattern", "--runs is not a regular expression: {cause}.", cause=error
            ) from None

    @property
    def is_joined(self) -> bool:
        """Whether the rows of several sources must be joined."""
        return self.truth is not None or len(self.files) > 1

    @property
    def role_columns(self) -> list[str]:
        """The columns that the options assign a role other than that of a model."""
        roles = [self.label, self.weight, self.cluster, self.query, self.fold, *self.ids]
        roles += [self.model_column, self.run_column, *self.by]
        roles += [name for by in self.by for name in by.split(",")]
        return [name for name in dict.fromkeys(roles) if name is not None]
