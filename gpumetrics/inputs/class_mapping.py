"""Inference of the class that each column of a score matrix belongs to.

The default mapping can be ambiguous: labels 1 to 3 with four columns may lack class 0 or class 4.
The default is used unless the predictions agree significantly better with an alternative mapping,
which those of an untrained model do not.
"""

import math
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from gpumetrics.backends.protocol import Array, HostArray, LabelPairs
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.columns import ScoreColumn
from gpumetrics.inputs.data_frames import (
    are_default_names,
    find_conflicting_name,
    match_tokens,
    parse_name_integers,
    strip_common_affixes,
)
from gpumetrics.inputs.labels import (
    EncodedLabels,
    HasClasses,
    canonicalize_label,
    has_text_classes,
    to_label_list,
    validate_no_padding_for_scores,
)
from gpumetrics.messages import Message
from gpumetrics.utils.formatting import format_list

# The alternative mapping must exceed this Cohen's kappa, at a p-value below this.
_MIN_KAPPA = 0.1
_MAX_P_VALUE = 1e-3


class MappingAgreement(NamedTuple):
    """Additive counts over the rows whose class has different columns in the two mappings."""

    default_correct_count: int  # under the default mapping
    alternative_counts: HostArray  # the tp, fn and fp of each column

    @property
    def favors_alternative(self) -> bool:
        """Whether the alternative mapping agrees better than the default, and than chance."""
        tp, fn, fp = self.alternative_counts.astype(np.float64)
        row_count, correct_count = (tp + fn).sum(), tp.sum()
        if correct_count <= self.default_correct_count:
            return False
        accuracy, chance_accuracy = correct_count / row_count, (tp + fn) @ (tp + fp) / row_count**2
        if accuracy - chance_accuracy <= _MIN_KAPPA * (1 - chance_accuracy):
            return False
        if correct_count == row_count:
            return True
        # Chernoff's bound on the tail of the binomial distribution.
        outcome_probabilities = [(accuracy, chance_accuracy), (1 - accuracy, 1 - chance_accuracy)]
        return bool(
            row_count * sum(p * math.log(p / q) for p, q in outcome_probabilities)
            > -math.log(_MAX_P_VALUE)
        )


class ClassMapping(NamedTuple):
    """The class of each column, and an alternative mapping if the default is ambiguous."""

    classes: list[Any]
    alternative_mapping: list[Any] | None = None

    @classmethod
    def from_default_order(cls, true_labels: HasClasses, classes: list[Any]) -> "ClassMapping":
        """Return `classes` as the default mapping, with the first plausible alternative."""
        column_count, categories = len(classes), true_labels.categories or []
        alternatives = [categories] if len(categories) == column_count else []
        if not has_text_classes(true_labels) and true_labels.classes[-1] < column_count:
            if true_labels.classes[0] > 0:  # The classes may be 1-based.
                alternatives.append(list(range(1, column_count + 1)))
            if (
                true_labels.classes[0] < 0 <= true_labels.classes[1] and column_count > 2
            ):  # Possibly padding.
                alternatives.append(list(range(column_count)))
        if has_text_classes(true_labels) and (
            numbers := parse_name_integers(classes)
        ):  # As text, "10" precedes "2".
            alternatives.append([label for _, label in sorted(zip(numbers, classes, strict=True))])
        return cls(
            classes,
            next((alternative for alternative in alternatives if alternative != classes), None),
        )

    def count_agreement(
        self, true_labels: EncodedLabels, true_columns: Array, top_columns: Array
    ) -> MappingAgreement:
        """Count the agreement of `top_columns` with each mapping.

        `true_columns` holds each row's true column under the default mapping.
        """
        backend, excluded_index = true_labels.backend, len(self.classes)
        changed_columns = {
            label: column
            for column, label in enumerate(self.alternative_mapping or [])
            if label != self.classes[column]
        }
        alternative_columns = true_labels.remap_codes(
            [changed_columns.get(label, excluded_index) for label in true_labels.classes]
        )
        alternative_columns = alternative_columns.astype(np.int64)
        predicted_columns = backend.xp.where(
            alternative_columns == excluded_index, alternative_columns, top_columns.astype(np.int64)
        )
        outcomes = backend.count_class_outcomes(
            LabelPairs(alternative_columns, predicted_columns, range(excluded_index + 1))
        )
        return MappingAgreement(
            int((predicted_columns == true_columns.astype(np.int64)).sum()),
            outcomes[:, :excluded_index],
        )

    def validate_agreement(self, agreement: MappingAgreement, name: str) -> None:
        """Raise if `agreement` favors the alternative mapping."""
        if self.alternative_mapping is not None and agreement.favors_alternative:
            lowest_label = self.classes[0]
            is_padding = (
                lowest_label not in self.alternative_mapping
                and not isinstance(lowest_label, str)
                and lowest_label < 0
            )
            raise InputError(
                "ambiguous_column_classes",
                "The columns of {argument} would be read as the classes {classes}, but fit "
                "{@y_true} better as {alternative}. Pass labels, with the class of each "
                "column.{padding_hint}",
                argument=name,
                classes=format_list(self.classes),
                alternative=format_list(self.alternative_mapping),
                padding_hint=f" If {lowest_label} is padding, drop those rows first." * is_padding,
            )


def infer_class_mapping(
    true_labels: HasClasses, name: str, column_count: int, labels: Any, names: list[Any] | None
) -> ClassMapping:
    """Return the class of each column of the argument `name`.

    The precedence is `labels`, then column names, then column indices, then sorted order.
    """
    if labels is not None:
        label_list = parse_listed_classes(
            true_labels, get_column_labels(name, column_count, labels, None)
        )
        _validate_label_order(label_list, names, name)
        return ClassMapping(label_list)
    if column_classes := infer_classes_from_names(classes := true_labels.classes, names, name):
        return ClassMapping(column_classes)
    validate_no_padding_for_scores(true_labels, column_count)
    if not has_text_classes(true_labels) and classes[0] >= 0 and classes[-1] < column_count:
        classes = classes if len(classes) == column_count else list(range(column_count))
    else:
        _validate_class_count(true_labels, name, column_count)
    if (
        names is not None
        and (conflicting_name := find_conflicting_name(classes, names)) is not None
    ):
        raise InputError(
            "column_name_conflict",
            "The columns of {argument} would be read as the classes {classes}, which does not fit "
            "the name {column_name}. Pass labels, with the class of each column.",
            argument=name,
            classes=format_list(classes),
            column_name=repr(conflicting_name),
        )
    return ClassMapping.from_default_order(true_labels, classes)


def _validate_label_order(label_list: list[Any], names: list[Any] | None, name: str) -> None:
    if names is None or list(map(str, names)) == list(map(str, range(len(names)))):
        return
    canonical_labels, canonical_names = (
        list(map(canonicalize_label, label_list)),
        list(map(canonicalize_label, names)),
    )
    if canonical_labels != canonical_names and set(canonical_labels) == set(canonical_names):
        raise InputError(
            "label_order_conflict",
            "labels puts the classes in the order {labels}, but the columns of {argument} are "
            "named {names}. Leave labels out, or pass a plain array.",
            labels=format_list(label_list),
            argument=name,
            names=format_list(names),
        )


def infer_sorted_classes(
    true_labels: EncodedLabels, scores: ScoreColumn, labels: Any, names: list[Any] | None
) -> list[Any]:
    """Return the classes in sorted order, as scikit-learn does, unless the columns name them."""
    classes, column_count = true_labels.classes, scores.values.shape[1]
    if labels is not None:
        classes = parse_listed_classes(
            true_labels, get_column_labels(scores.name, column_count, labels, None)
        )
    if column_classes := match_exact_names(classes, names, scores.name):
        return column_classes
    if labels is None:
        _validate_class_count(true_labels, scores.name, column_count)
    return sorted(classes)


def _validate_class_count(true_labels: HasClasses, name: str, column_count: int) -> None:
    if len(classes := true_labels.classes) != column_count:
        raise InputError(
            "class_count_mismatch",
            "{argument} has {column_count:,} columns, but {label_argument} has {class_count:,} "
            "classes: {classes}. Pass labels, with the class of each column.",
            argument=name,
            column_count=column_count,
            label_argument=true_labels.name,
            class_count=len(classes),
            classes=format_list(classes),
        )


def parse_listed_classes(true_labels: HasClasses, labels: Any) -> list[Any]:
    """Return `labels` as a list. It must contain each observed class exactly once."""
    validate_classes_listed(true_labels, label_list := to_label_list(labels), set(label_list))
    return label_list


def validate_classes_listed(
    true_labels: HasClasses, labels: list[Any], label_set: Set[Any]
) -> None:
    if len(label_set) < len(labels):
        raise InputError("duplicate_label", "labels must not list a class twice.")
    if unlisted := [label for label in true_labels.classes if label not in label_set]:
        raise InputError(
            "unlisted_label",
            "{argument} has classes {reason}: {classes}.",
            argument=true_labels.name,
            reason=Message("reason.unlisted_in_labels", "that labels does not list"),
            classes=format_list(unlisted),
        )


def infer_classes_from_names(
    classes: list[Any], names: list[Any] | None, name: str
) -> list[Any] | None:
    """Return the class of each column if every class occurs in one column name, or else None."""
    are_numbers = not isinstance(classes[0], str | bytes)
    if names is None or (are_numbers and parse_name_integers(names) == list(range(len(names)))):
        return None
    if column_classes := match_exact_names(classes, names, name):
        return column_classes
    if (are_numbers and are_default_names(names)) or not (
        class_indices := match_tokens(classes, names)
    ):
        return None
    fallback_labels: list[Any] = (
        parse_name_integers(names) if are_numbers else None
    ) or strip_common_affixes(names)
    column_classes = [
        fallback if index is None else classes[index]
        for fallback, index in zip(fallback_labels, class_indices, strict=True)
    ]
    return column_classes if len(set(column_classes)) == len(column_classes) else None


def match_exact_names(classes: list[Any], names: list[Any] | None, name: str) -> list[Any] | None:
    """Return the class of each column if every class equals one column name, or else None."""
    if names is None:
        return None
    # 0, 1, 2 and so on are also the default column names of pandas.
    has_default_names = list(map(str, names)) == list(map(str, range(len(names))))
    for to_key in (str, canonicalize_label):
        label_by_key = {to_key(label): label for label in classes}
        name_keys = list(map(to_key, names))
        is_distinct = len(label_by_key) == len(classes) and len(set(name_keys)) == len(names)
        if is_distinct and label_by_key.keys() <= set(name_keys):
            return [
                label_by_key.get(key, column_name)
                for key, column_name in zip(name_keys, names, strict=True)
            ]
    if label_by_key.keys() & set(name_keys) and not has_default_names:
        raise InputError(
            "partial_column_names",
            "Some columns of {argument} ({names}) are named after classes, but not one for each "
            "of {classes}. Rename them, or pass a plain array.",
            argument=name,
            names=format_list(names),
            classes=format_list(classes),
        )
    return None


def compute_class_indices(labels: EncodedLabels, classes: list[Any]) -> Array:
    """Return the index in `classes` of each row's label."""
    index_by_class = {label: index for index, label in enumerate(classes)}
    observed_classes = labels.classes
    if isinstance(observed_classes[0], bytes) and isinstance(classes[0], str):
        observed_classes = [label.decode() for label in observed_classes]
    class_indices = labels.remap_codes([index_by_class[label] for label in observed_classes])
    if (
        np.iinfo(class_indices.dtype).max < len(classes) - 1
    ):  # The dtype must hold every column index.
        return class_indices.astype(np.int64)
    return class_indices


def get_column_labels(
    name: str, column_count: int, labels: Any, names: list[Any] | None
) -> list[Any]:
    """Return the label of each column: `labels`, else the column names, else the indices."""
    label_list: list[Any] = (
        names or list(range(column_count)) if labels is None else to_label_list(labels)
    )
    if len(label_list) != column_count:
        raise InputError(
            "label_count_mismatch",
            "labels has {class_count:,} classes, but {argument} has {column_count:,} columns.",
            class_count=len(label_list),
            argument=name,
            column_count=column_count,
        )
    return label_list
