"""Reads the models of all sources as scores, class scores or labels, in truth order."""

import dataclasses
import re
from typing import Any

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.dataset.column_names import CANDIDATE, find_class_in_name, is_in_numbered_series
from gpumetrics.dataset.detection import model_selection
from gpumetrics.dataset.detection.candidates import (
    OTHER_LENGTH,
    ClassColumns,
    ModelCandidates,
    find_candidates,
    is_row_sum_one,
)
from gpumetrics.dataset.detection.predicted_labels import (
    SpellingChecker,
    exclude_correctness_columns,
)
from gpumetrics.dataset.join import AlignedTable
from gpumetrics.dataset.label_column import LabelColumn, find_ignored_texts
from gpumetrics.dataset.model_names import group_runs_by_configuration
from gpumetrics.dataset.options import DatasetOptions
from gpumetrics.dataset.validation import (
    DROP_MISSING_ADVICE,
    FieldValidator,
    MissingRows,
    select_column_rows,
)
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.encoding import CategoricalColumn
from gpumetrics.inputs.models import Runs
from gpumetrics.io.columns import NumericColumn
from gpumetrics.io.session import LazyArray
from gpumetrics.io.sharded_table import promote_to_common_dtype
from gpumetrics.io.table import FileTable
from gpumetrics.io.value_parsing import Label, is_missing_value
from gpumetrics.utils.formatting import format_count, format_list

_MAX_LISTED_COLUMNS = 30


class PredictionReader:
    """Converts the columns of one model into its predictions."""

    def __init__(
        self,
        options: DatasetOptions,
        validator: FieldValidator,
        true_labels: LabelColumn,
        y_true: CategoricalColumn,
    ) -> None:
        self._options, self._validator, self._true_labels, self._y_true = (
            options,
            validator,
            true_labels,
            y_true,
        )
        self.classes: list[Label] | None = None  # the classes of the models' score columns
        self.notes: list[str] = []
        self.spelling_checker = SpellingChecker(true_labels)

    def read_predictions(
        self, table: AlignedTable, candidates: ModelCandidates, name: str
    ) -> LazyArray | CategoricalColumn:
        """Return the predictions of the candidate `name`, in source order."""
        if name in candidates.labels:
            self.spelling_checker.add_predictions(candidates, name)
            return self._read_labels(table, name)
        if name in candidates.class_scores:
            return self._read_class_scores(table, candidates, candidates.class_scores[name])
        numbers = candidates.numeric_columns[name]
        if name in candidates.matrices:
            return self._read_matrix(table, name, numbers)
        scores = self._validator.validate_numbers(table, name, numbers)
        if self._options.are_logits and numbers.are_probabilities:
            # As floats, the zeros of an all-negative model would be read as logits.
            if numbers.is_integral:
                return _convert_to_decisions(scores)
            self._add_note(table, name, "lies in [0, 1], but is taken for logits")
        if name in candidates.confidences:
            return self._convert_confidences(table, name, scores, candidates.confidences[name])
        self._validate_direction(table, name)
        return scores

    def compute_mismatch_mask(self, table: AlignedTable, labels: CategoricalColumn) -> HostArray:
        """Return a mask of the source rows where `labels` and the true label exist and differ."""
        true_labels = self._y_true._replace(stored_codes=table.to_source_order(self._y_true.codes))
        codes = {
            value: code
            for code, value in enumerate([*labels.categories, *true_labels.categories], 1)
        } | {None: 0}
        predicted_codes, true_codes = (
            np.array([codes[value] for value in column.categories], np.int32)[column.codes]
            for column in (labels, true_labels)
        )
        return np.asarray(
            (predicted_codes != true_codes) & (predicted_codes > 0) & (true_codes > 0)
        )

    def _add_note(self, table: AlignedTable, column: str, remark: str) -> None:
        self.notes.append(f"{column!r} in {table.source.display_name} {remark}.")

    def _read_labels(self, table: AlignedTable, column: str) -> CategoricalColumn:
        labels = self._parse_labels(table, column)
        if not self.compute_mismatch_mask(table, labels).any():
            self._add_note(table, column, "equals the labels in every row")
        return labels._replace(stored_codes=table.source.read_text(column).stored_codes)

    def _parse_labels(self, table: AlignedTable, column: str) -> CategoricalColumn:
        texts = table.source.read_text(column)
        vocabulary, ignored_label = self._true_labels.vocabulary, self._options.ignored_label
        ignored = find_ignored_texts(texts.categories, ignored_label)

        def parse_label(text: str) -> Label | None:
            """A prediction of the ignored label is a miss, and no missing value."""
            if ignored_label is not None and text in ignored and not is_missing_value(text):
                return vocabulary.parse_ignored_label(ignored_label)
            return vocabulary.parse_predicted_label(text)

        return self._validator.parse_categories(table, column, texts, parse_label)

    def _convert_confidences(
        self, table: AlignedTable, column: str, confidences: LazyArray, label_column: str
    ) -> LazyArray:
        """Convert the confidence in each decision to the probability of the positive class."""
        self._add_note(
            table, column, f"is read as the confidence in the class that {label_column!r} gives"
        )
        classes, labels = (
            self._true_labels.get_binary_classes(),
            self._parse_labels(table, label_column),
        )
        if unknown_labels := [text for text in labels.categories if text not in (None, *classes)]:
            raise InputError(
                "confidence_in_unknown_class",
                "{column!r} in {source} is the confidence in {label_column!r}, which also predicts "
                "{labels}. To evaluate those labels, name them with --score.",
                column=column,
                source=table.source.name,
                label_column=label_column,
                labels=format_list(unknown_labels),
            )
        is_positive = np.array([label == classes[1] for label in labels.categories])[labels.codes]
        values = confidences.read()
        # A negative decision with confidence 0.5 must stay below the default threshold.
        complements = np.where(values == 0.5, np.nextafter(values.dtype.type(0.5), 0), 1 - values)
        probabilities = np.where(is_positive, values, complements).astype(values.dtype)
        return table.source.session.store_array(probabilities)

    def _validate_direction(self, table: AlignedTable, column: str) -> None:
        true_labels = self._true_labels
        named_class = find_class_in_name(column, true_labels.vocabulary)
        if (
            named_class is None
            or len(true_labels.classes) != 2
            or named_class == true_labels.get_binary_classes()[1]
        ):
            return
        if not self._options.scores:
            raise InputError(
                "negative_class_column",
                "{column!r} in {source} is named after the negative class, so it would rank "
                "backwards. Pass --positive {named_class}, or choose the columns with --score.",
                column=column,
                source=table.source.name,
                named_class=named_class,
            )
        self._add_note(table, column, "is named after the negative class, but is ranked as it is")

    def _read_matrix(self, table: AlignedTable, column: str, matrix: NumericColumn) -> LazyArray:
        """Return a score matrix, reordering its columns if the file lists their classes.

        Otherwise its columns are taken to be the sorted classes.
        """
        true_labels, source = self._true_labels, table.source
        if true_labels.is_matrix and self._options.ignored_label is not None:
            return matrix.stored  # NaN is valid where the label is ignored, so the library checks.
        stored = self._validator.validate_numbers(table, column, matrix)
        if true_labels.is_matrix:
            return stored
        for name, texts in source.iterate_class_lists(stored.shape[1]):
            column_classes: list[Any] = list(map(true_labels.vocabulary.parse_class_name, texts))
            if set(true_labels.classes) <= set(column_classes) and len(
                set(column_classes) - {None}
            ) == len(column_classes):
                self.notes.append(
                    f"In {source.display_name}, {name!r} names the columns of {column!r}."
                )
                order = list(
                    map(
                        column_classes.index,
                        self._register_classes(column_classes, [column], source),
                    )
                )
                return _reorder_columns(stored, order)
        class_list = format_list(true_labels.classes, 5)
        note = f"A matrix's columns are read as the sorted classes: {class_list}."
        if not true_labels.vocabulary.is_numeric and note not in self.notes:
            self.notes.append(note)
        return stored

    def _read_class_scores(
        self, table: AlignedTable, candidates: ModelCandidates, columns: ClassColumns
    ) -> LazyArray:
        if len(columns) == 2 and not is_row_sum_one(
            [candidates.numeric_columns[c] for c in columns.values()]
        ):
            negative, positive = self._true_labels.get_binary_classes()
            self.notes.append(
                f"The score is {columns[positive]!r} less {columns[negative]!r}, as for logits."
            )
        classes = self._register_classes(list(columns), list(columns.values()), table.source)
        names = [columns[label] for label in classes]
        stored = [
            self._validator.validate_numbers(table, column, candidates.numeric_columns[column])
            for column in names
        ]
        dtypes = {array.dtype for array in stored}
        return LazyArray(
            lambda: np.array(promote_to_common_dtype([array.read() for array in stored])).T,
            (len(stored[0]), len(stored)),
            dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float64),
        )

    def _register_classes(
        self, classes: list[Label], columns: list[str], source: FileTable
    ) -> list[Label]:
        """Return the class order that all models share. Raise if `classes` is a different set."""
        self.classes = self.classes or sorted(classes)
        if set(classes) != set(self.classes):
            raise InputError(
                "class_columns_mismatch",
                "The columns {columns} of {source} are not for the same classes as another "
                "model's: {classes}.",
                columns=format_list(columns),
                source=source.name,
                classes=format_list(self.classes),
            )
        return self.classes


def _convert_to_decisions(scores: LazyArray) -> LazyArray:
    return LazyArray(lambda: (scores.read() == 1).view(np.uint8), scores.shape, np.dtype(np.uint8))


def _reorder_columns(matrix: LazyArray, order: list[int]) -> LazyArray:
    return dataclasses.replace(matrix, read=lambda: matrix.read()[:, order])


class ModelReader:
    """Selects, names and collects the models of each source."""

    def __init__(
        self,
        options: DatasetOptions,
        validator: FieldValidator,
        label_source: FileTable,
        true_labels: LabelColumn,
        y_true: CategoricalColumn,
    ) -> None:
        """Start with no models. `label_source` is the source of the true labels."""
        self._options, self._validator = options, validator
        self._label_source, self._true_labels = label_source, true_labels
        self.prediction_reader = PredictionReader(options, validator, true_labels, y_true)
        self._runs_by_model: dict[str, list[Any]] = {}  # by model
        self.missing_rows: dict[str, list[MissingRows]] = {}  # only models with missing rows
        self._skipped_columns: list[str] = []
        self.suspect_columns: list[str] = []  # the skipped columns that may be malformed models

    def read_models(self, table: AlignedTable, short_name: str) -> None:
        """Add the models in `table`. `short_name` identifies its source in model names."""
        options, source, candidates = self._options, table.source, self._select_candidates(table)
        exclude_correctness_columns(candidates, are_named=bool(options.scores))
        if not options.scores:
            _skip_hyperparameters(table, candidates)
            _record_mismatched_arrays(source, candidates)
        prefix = f"{short_name}:" if options.is_joined else ""
        skipped = {c: f"{prefix + c!r} ({reason})" for c, reason in candidates.skip_reasons.items()}
        if options.is_gated:
            self.suspect_columns += [
                skipped[column] for column in model_selection.find_broken_models(candidates)
            ]
        if not candidates.names:
            if source is self._label_source and options.is_joined:
                return  # This source provides only the labels.
            if options.scores:
                source.require_column(options.scores[0])
            reason = f": skipped {_format_column_list(list(skipped.values()))}" if skipped else ""
            raise InputError(
                "no_score_column",
                "{source} has no column of scores{reason}. Name one with --score.",
                source=source.name,
                reason=reason,
            )
        self._skipped_columns += skipped.values()
        runs: dict[str, list[Any]] = {}
        columns = candidates.names
        for column in columns:
            with self._validator.collect_missing_predictions() as missing_masks:
                predictions = self.prediction_reader.read_predictions(table, candidates, column)
            if not (options.scores or options.is_gated) and len(columns) > 1:
                _validate_not_sparse_feature(candidates, column, missing_masks)
            for model, rows in table.runs:
                name = self._build_model_name(
                    short_name, model, column, has_siblings=len(columns) > 1
                )
                if name in self._runs_by_model:
                    raise InputError(
                        "duplicate_model_name",
                        "Two models would be called {name!r}. Rename one.",
                        name=name,
                    )
                runs.setdefault(name, []).append(select_column_rows(predictions, rows))
                if missing_rows := MissingRows.from_masks(source, missing_masks, rows):
                    self.missing_rows.setdefault(name, []).append(missing_rows)
        self._runs_by_model |= runs

    def _build_model_name(
        self, short_name: str, model: str | None, column: str, *, has_siblings: bool
    ) -> str:
        """Return a model's name, built from its file, its --model-column value and its column."""
        if model is not None:
            base_name = f"{short_name}:{model}" if len(self._options.files) > 1 else model
        elif self._options.is_joined or not column:
            base_name = short_name
        else:
            return column
        return f"{base_name}:{column}" if has_siblings and column else base_name

    def finalize_models(self, sources: list[FileTable]) -> dict[str, Any]:
        options, runs = self._options, self._runs_by_model
        for name in options.scores:
            if not any(
                model_selection.find_model_columns(source, name, source.columns, self._true_labels)
                for source in sources
            ):
                sources[0].require_column(name)
        self.prediction_reader.spelling_checker.validate_classes()
        if options.run_pattern is not None:
            configuration_members = group_runs_by_configuration(
                list(runs), re.compile(options.run_pattern)
            )
            runs = {
                name: [run for member in members for run in runs[member]]
                for name, members in configuration_members.items()
            }
            self.missing_rows = {
                name: missing_runs
                for name, members in configuration_members.items()
                if (
                    missing_runs := [
                        run for member in members for run in self.missing_rows.get(member, [])
                    ]
                )
            }
        self._validate_baseline_rows()
        self._runs_by_model = runs
        return {
            name: Runs(members) if members[1:] else members[0] for name, members in runs.items()
        }

    def _validate_baseline_rows(self) -> None:
        """Raise if the baseline has missing predictions, unless --drop-missing is set.

        With a gate, this check is deferred until --runs has determined which model is the baseline.
        """
        options = self._options
        if options.baseline in self.missing_rows and not options.drop_missing:
            _, source, column, row = self.missing_rows[options.baseline][0]
            raise source.create_field_error(column, row, "is missing", DROP_MISSING_ADVICE)

    def format_selection_notes(self) -> list[str]:
        """Return notes that list the selected models and the skipped columns."""
        models = [
            f"{name!r}" + f" ({format_count(len(runs), 'run')})" * (len(runs) > 1)
            for name, runs in self._runs_by_model.items()
        ]
        skipped = (
            [f"Skipped: {_format_column_list(self._skipped_columns)}."]
            if self._skipped_columns
            else []
        )
        return [f"Models: {_format_column_list(models)}.", *skipped]

    def _select_candidates(self, table: AlignedTable) -> ModelCandidates:
        options, source = self._options, table.source
        true_labels = self._true_labels._replace(
            class_indices=table.to_source_order(self._true_labels.class_indices)
        )
        label = source.find_column(true_labels.column)
        if (
            label
            and options.truth is None
            and not true_labels.is_matrix
            and source is not self._label_source
        ):
            self._validate_same_labels(table, label)
        assigned_columns = {*map(source.find_column, options.role_columns), *source.partition_keys}
        columns = [column for column in source.columns if column not in assigned_columns]
        if source.is_array_file and len(source.columns) == 1 and source is not self._label_source:
            return find_candidates(source, source.columns, true_labels, named=source.columns)
        if options.scores:
            others = [label, *columns] if label and options.truth else columns
            return model_selection.select_named_models(source, options.scores, others, true_labels)
        if options.truth is None:
            return model_selection.detect_models(source, columns, true_labels)
        return model_selection.detect_models_with_truth_file(
            source, columns, true_labels, self._label_source
        )

    def _validate_same_labels(self, table: AlignedTable, column: str) -> None:
        texts = table.source.read_text(column)
        labels = self._validator.parse_categories(
            table, column, texts, self._true_labels.vocabulary.parse_true_label
        )
        problem = f"is not the label that {self._label_source.name} has"
        advice = "If it is a prediction, use --truth."
        self._validator.raise_if_invalid(
            table,
            column,
            self.prediction_reader.compute_mismatch_mask(table, labels),
            problem,
            advice,
        )


def _validate_not_sparse_feature(
    candidates: ModelCandidates, column: str, missing_masks: dict[str, HostArray]
) -> None:
    """Raise if --drop-missing would drop most rows for a column that may not be a model."""
    if (
        column not in missing_masks
        or column not in candidates.scores
        or candidates.is_likely_score(column)
    ):
        return
    missing_count, source = int(missing_masks[column].sum()), candidates.source
    if 2 * missing_count > source.row_count:
        raise InputError(
            "sparse_feature_column",
            "{column!r} in {source} may be a feature, and --drop-missing would drop the "
            "{missing_count:,} of {row_count:,} rows that it lacks for all models. Name the models "
            "with --score.",
            column=column,
            source=source.name,
            missing_count=missing_count,
            row_count=source.row_count,
        )


def _skip_hyperparameters(table: AlignedTable, candidates: ModelCandidates) -> None:
    """Skip columns that are constant within each run of a long table, like a learning rate."""
    if len(table.runs) == 1:
        return
    for column in list(candidates.scores):
        values = candidates.numeric_columns[column].values
        values_by_run = (values[np.asarray(run.source_rows)] for run in table.runs)
        if len(candidates.names) > 1 and all(
            (run_values == run_values[0]).all() for run_values in values_by_run
        ):
            candidates.skip_candidate(column, "the same in all the rows of a model")


def _record_mismatched_arrays(source: FileTable, candidates: ModelCandidates) -> None:
    """Record as skipped the arrays of another length that may be models with missing rows.

    These have more than half the row count of `source`, or are named like a model.
    """
    for name, shape in source.shards[0].non_column_shapes.items():
        if (
            2 * shape[0] > source.row_count
            or CANDIDATE.fullmatch(name)
            or is_in_numbered_series(name, candidates.names)
        ):
            candidates.skip_reasons[name] = OTHER_LENGTH


def _format_column_list(items: list[str]) -> str:
    return format_list(items, _MAX_LISTED_COLUMNS, str)
