"""Loads the labels, models and role columns from files, as arguments for `compare`."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.dataset.detection.model_selection import find_matching_columns
from gpumetrics.dataset.join import AlignedTable, TableAligner
from gpumetrics.dataset.label_column import LabelColumn, find_ignored_texts, read_label_column
from gpumetrics.dataset.model_columns import ModelReader
from gpumetrics.dataset.model_names import compute_short_names
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.dataset.repeated_rows import validate_single_run
from gpumetrics.dataset.role_columns import RoleColumnReader, align_to_truth
from gpumetrics.dataset.validation import (
    FieldValidator,
    MissingPredictions,
    MissingRowIndex,
    select_column_rows,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.summary import DroppedLabel
from gpumetrics.io.discovery import expand_array_files, get_display_name, list_table_files
from gpumetrics.io.readers.base import ReadHints
from gpumetrics.io.session import ReadSession
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import is_missing_value, parse_integer
from gpumetrics.utils.formatting import format_count, format_list
from gpumetrics.utils.progress import show_progress


class LoadedDataset(NamedTuple):
    arguments: dict[str, Any]  # for `compare`
    label_column: str  # the column of true labels
    selection_notes: list[str]  # which columns are models, and which are not
    notes: list[str]  # parsing decisions that affect the results
    excluded_rows_text: str  # describes the dropped and ignored rows
    suspect_columns: list[str]  # the skipped columns that may be models
    missing_rows: MissingRowIndex

    def find_missing_predictions(self, baseline: str | None) -> list[MissingPredictions]:
        """Return the dropped rows that each model lacks and `baseline` and the role columns have.

        The read session must still be open.
        """
        return self.missing_rows.find_missing_predictions(baseline)


def resolve_files(options: DatasetOptions) -> None:
    """Expand directories of arrays in `options.files`, and remove the truth file from them."""
    options.files = [file for name in options.files for file in expand_array_files(name)]
    if options.truth is not None:
        labels = [path.resolve() for path in list_table_files(options.truth)]
        options.files = [
            f for f in options.files if [p.resolve() for p in list_table_files(f)] != labels
        ]
    if not options.files:
        raise InputError(
            "only_truth_file",
            "The only file is the truth. If it has the scores too, leave out --truth.",
        )


def load_dataset(options: DatasetOptions, session: ReadSession, *, progress: bool) -> LoadedDataset:
    """Load the dataset. Its models may be read lazily, so `session` must stay open."""
    names = compute_short_names(options.files, are_runs=options.run_pattern is not None)
    with show_progress("Reading", len(names), shown=progress) as advance:
        sources, label_source = _open_sources(options, session)
        with _preload_columns(options, label_source, has_models=label_source in sources):
            builder = _DatasetBuilder(options, label_source, sources)
            for source, short_name in zip(sources, names, strict=True):
                builder.add_source(source, short_name)
                advance()
    return builder.build_dataset()


def _open_sources(
    options: DatasetOptions, session: ReadSession
) -> tuple[list[FileTable], FileTable]:
    """Return the sources of the models, and the source of the labels."""
    hints = ReadHints([*options.role_columns, *options.scores], options.encoding)
    sources = [FileTable(session, name, hints) for name in options.files]
    if options.truth is not None:
        label_source = FileTable(session, options.truth, hints)
    else:
        label_source = next(
            (source for source in sources if source.find_column(options.label or "")), sources[0]
        )
    if options.label is None:
        if len(label_source.columns) > 1:
            raise InputError(
                "truth_label_column_required",
                "{source} has several columns. Name the labels' with --label.",
                source=label_source.name,
            )
        options.label = label_source.columns[0]
    label_source.require_column(options.label)
    tables = {source for source in (label_source, *sources) if not source.is_array_file}
    if len(tables) > 1 and not (options.ids or options.same_order):
        raise InputError(
            "join_option_required",
            "Several files need --id, the column that matches their rows, or --same-order. To read "
            "shards as one table, give their directory, or a glob in quotes.",
        )
    for name in filter(None, (options.model_column, options.run_column)):
        if not any(source.find_column(name) for source in sources):
            sources[0].require_column(name)
    return sources, label_source


def _preload_columns(
    options: DatasetOptions, source: FileTable, *, has_models: bool
) -> contextlib.AbstractContextManager[None]:
    """Parse in one pass the columns that have a role, and those that may be models."""
    roles = set(filter(None, map(source.find_column, options.role_columns)))
    others = [column for column in source.columns if column not in roles] if has_models else []
    if options.scores:
        others = [c for name in options.scores for c in find_matching_columns(source, name, others)]
    weights = filter(None, [source.find_column(options.weight or "")])
    return source.preload_columns([*sorted(roles), *others], [*others, *weights])


def _create_no_rows_error(missing_rows: MissingRowIndex) -> InputError:
    details = ""
    if models := missing_rows.find_missing_predictions(baseline=None):
        models.sort(key=lambda missing: -missing.row_count)
        counts = [
            f"{missing.model!r} ({format_count(missing.row_count, 'row')})" for missing in models
        ]
        details = (
            f" Predictions are missing for {format_list(counts, 5, str)}. Fill them in, or "
            "name the "
            "other models with --score."
        )
    return InputError(
        "no_valid_rows",
        "Every row has a missing cell or the ignored label.{details}",
        details=details,
    )


class _DatasetBuilder:
    """Reads the labels on construction, and then the models of one source at a time."""

    def __init__(
        self, options: DatasetOptions, label_source: FileTable, sources: list[FileTable]
    ) -> None:
        self._options, self._aligner, self._sources = options, TableAligner(options), sources
        self._label_table = table = self._aligner.align_table(label_source)
        self._validator = FieldValidator(table.row_count, options)
        self._label_column, self._notes = (
            label_source.require_column(options.label or ""),
            list[str](),
        )
        self._true_labels, self._y_true = self._read_labels(table, self._label_column)
        self._role_reader = RoleColumnReader(options, self._validator, [label_source, *sources])
        self._role_reader.read_columns(table)
        if not options.ids and not label_source.is_array_file and not self._true_labels.is_matrix:
            self._notes += self._validate_single_run(label_source)
        self._model_reader = ModelReader(
            options, self._validator, label_source, self._true_labels, self._y_true
        )

    def add_source(self, source: FileTable, short_name: str) -> None:
        if source is self._label_table.source:
            self._model_reader.read_models(self._label_table, short_name)
            return
        with _preload_columns(self._options, source, has_models=True):
            self._role_reader.read_columns(table := self._aligner.align_table(source))
            self._model_reader.read_models(table, short_name)

    def build_dataset(self) -> LoadedDataset:
        self._aligner.validate_positional_join()
        validator, options = self._validator, self._options
        models = self._model_reader.finalize_models(self._sources)
        missing_rows = MissingRowIndex(
            self._model_reader.missing_rows,
            validator.compute_unusable_mask(),
            validator.incomplete_mask & ~validator.ignored_mask,
            self._role_reader.get_slicings(),
        )
        valid_mask = ~(validator.ignored_mask | validator.incomplete_mask)
        if not valid_mask.any():
            raise _create_no_rows_error(missing_rows)
        select_valid = functools.partial(
            select_column_rows, rows=None if valid_mask.all() else valid_mask.nonzero()[0]
        )
        notes, exclusions = [], []
        if dropped_count := int(validator.incomplete_mask.sum()):
            exclusions.append(f"{format_count(dropped_count, 'row')} with missing cells")
            notes.append(f"Dropped {exclusions[0]}, of {len(valid_mask):,}.")
        ignore_arguments: dict[str, Any] = {}
        if (label := options.ignored_label) is not None:
            ignored = validator.ignored_mask
            if self._true_labels.is_matrix:  # `compare` excludes the ignored elements.
                number = parse_integer(label)
                ignored = self._y_true == number
                ignore_arguments["ignore_index"] = label if number is None else number
            else:
                ignore_arguments["ignore_index"] = DroppedLabel(
                    self._true_labels.vocabulary.parse_ignored_label(label)
                )
            exclusions.insert(
                0, f"{format_count(int(ignored.sum()), 'row')} whose label is {label}"
            )
            notes.append(f"Left out {exclusions[0]}.")
        arguments = {
            "y_true": select_valid(self._y_true),
            "models": {name: select_valid(predictions) for name, predictions in models.items()},
            "pos_label": self._true_labels.positive_class,
            "labels": self._model_reader.prediction_reader.classes,
            **self._role_reader.build_arguments(select_valid),
            **ignore_arguments,
        }
        sources = dict.fromkeys([self._label_table.source, *self._sources])
        shards = [shard for source in sources for shard in source.shards]
        selection_notes = self._model_reader.format_selection_notes() + [
            f"{get_display_name(shard.path)} has "
            f"{format_count(shard.multiline_field_count, 'quoted cell')} of "
            "several lines."
            for shard in shards
            if shard.multiline_field_count
        ]
        notes += self._notes + self._aligner.notes
        notes += [
            note for shard in shards for note in shard.notes
        ] + self._model_reader.prediction_reader.notes
        return LoadedDataset(
            arguments,
            self._label_column,
            selection_notes,
            notes,
            " and ".join(exclusions),
            self._model_reader.suspect_columns,
            missing_rows,
        )

    def _read_labels(self, table: AlignedTable, column: str) -> tuple[LabelColumn, Any]:
        source, options, validator = table.source, self._options, self._validator
        if source.is_list_column(column):
            labels = align_to_truth(validator, table, column, source.require_matrix(column).values)
            return LabelColumn.from_matrix(column, len(labels)), labels
        texts = source.read_text(column)
        ignored = find_ignored_texts(texts.categories, options.ignored_label)
        if ignored:
            is_ignored = np.array([text in ignored for text in texts.categories])
            validator.ignored_mask = is_ignored[table.to_truth_order(texts.codes)]
        true_labels = read_label_column(table, column, self._sources, options.positive, ignored)
        self._notes += [
            f"The label {text!r} is read as a class, not as a missing value."
            for text in true_labels.classes
            if isinstance(text, str) and is_missing_value(text)
        ]
        labels = validator.parse_categories(
            table, column, texts, true_labels.vocabulary.parse_true_label
        )
        return true_labels, align_to_truth(validator, table, column, labels)

    def _validate_single_run(self, source: FileTable) -> list[str]:
        options = self._options
        assigned_columns = {self._label_column, *map(source.find_column, options.scores)}
        columns = [column for column in source.columns if column not in assigned_columns]
        by = list(filter(None, map(source.find_column, options.by)))
        may_recur = bool(options.cluster or options.query)
        return list(
            validate_single_run(source, self._label_column, columns, by=by, may_recur=may_recur)
        )
