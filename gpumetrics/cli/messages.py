"""The wording of the library's messages on the command line, which has options and columns."""

from collections.abc import Iterator, Mapping

from gpumetrics.messages import Dialect, Message

_OPTIONS = {
    **{name: f"--{name}" for name in ("threshold", "baseline", "confidence", "margin", "require")},
    "by": "--by",
    "class_axis": "--class-axis",
    "clusters": "--cluster",
    "clusters=False": "--no-cluster",
    "folds": "--fold",
    "from_logits": "--logits",
    "from_logits=True": "--logits",
    "ignore_index": "--ignore-label",
    "metrics": "--metric",
    "n_resamples": "--resamples",
    "pos_label": "--positive",
    "queries": "--query",
    "weight_type": "--weight-type",
}
# These remedies name a Python parameter or a value that no option has.
_TEMPLATES = {
    "remedy.disable_from_logits": "Leave --logits out",
    "remedy.pass_groups": "pass --query, or exactly one --by",
    "remedy.pass_queries": "name the column of each row's request with --query",
    "remedy.flatten_with_queries": (
        "save a row for each label, and name a column of the original row indices with --query"
    ),
    "remedy.list_padding_as_class": "give it the number next to those of the others",
    "remedy.list_distinct_classes": "save a column of scores for each",
    "remedy.select_multiclass": "save a column of scores for each class",
    "remedy.accept_predicted_classes": (
        "Correct those predictions, or name other models with --score"
    ),
    "remedy.pass_class_columns": "Otherwise the file needs a column for each class, named after it",
    "remedy.unify_model_forms": (
        "Give all models in one form, or name those of one form with --score"
    ),
    "remedy.pass_single_column": (
        "Name the column that it is meant for with --score, or save that as a column"
    ),
    "remedy.pad_masks": "Pad them to one shape and pass the padding label as --ignore-label",
    "reason.unlisted_in_labels": "for which another model has no column",
}
# These errors concern one model, which may be a column that the user did not choose.
_MODEL_ERROR_CODES = {"metric_not_applicable", "unlisted_label"}


def create_dialect(column_names: Mapping[str, str | None]) -> Dialect:
    """Return the dialect in which each parameter in `column_names` is called by its column."""
    columns = {parameter: f"column {name!r}" for parameter, name in column_names.items() if name}

    def format_parameter(reference: str) -> str:
        name, _, value = reference.partition("=")
        if reference in _OPTIONS or name not in _OPTIONS:
            return _OPTIONS.get(reference) or columns.get(reference, reference)
        return f"{_OPTIONS[name]} {value.strip("'")}"

    return Dialect(format_parameter, _TEMPLATES)


def format_note(note: str, dialect: Dialect) -> str:
    return note.render(dialect) if isinstance(note, Message) else note


def format_error(message: Message, dialect: Dialect, model_count: int = 1) -> str:
    text = message.render(dialect)
    if model_count > 1 and not _MODEL_ERROR_CODES.isdisjoint(_iterate_codes(message)):
        return f"{text} To leave a model out, name the others with --score."
    return text


def _iterate_codes(message: Message) -> Iterator[str]:
    yield message.code
    for value in message.fields.values():
        if isinstance(value, Message):
            yield from _iterate_codes(value)
