"""Heuristics that infer a column's role, model and class from its name."""

import functools
import re

from gpumetrics.inputs.data_frames import CAMEL_CASE_BOUNDARY
from gpumetrics.io.value_parsing import Label, LabelVocabulary

ROW_NUMBER = re.compile(r"(?i)index|#|unnamed: [\d.]+|level_0|__index_level_\d+__")
ROW_ID = re.compile(r"(?i)id|uuid|idx|(row|example|sample)[ _.-]?id")
ID_LIKE = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|id[ _.-].*|idx|key|no"
    r"|(row|case|record|sample)([ _.-]?(no|nr|num|number))?)|.*[a-z]I[dD]"
)
# These denote an id only for integer columns: "shock_index" and "hybrid" are scores.
MAYBE_ID = re.compile(r"(?i).*(id|idx|index|key|_no|_nr|number)[ _.]?\d*")
FILE_NAME = re.compile(r"(?i)(file|image|img)?[ _.-]?(name|path)|file|image|img")
WEIGHT = re.compile(r"(?i)(sample_?)?weights?")
TIME = re.compile(r"(?i)epoch|timestamp")
SUBSET = re.compile(r"(?i)k?fold|split|group|cluster|seed")
RUN = re.compile(
    r"(?i)(run|model|seed|config|experiment|checkpoint|epoch|algorithm|classifier|learner|wflow)"
    r"([ _.-]?(id|name))?"
)
# After these prefixes, a number is a class and not the index of a model.
SCORE_PREFIX = re.compile(r"(?i)|(.*[ _.-])?(p|prob|proba|probability|logit|class)s?")

CANDIDATE = re.compile(
    r"(?i)(model[ _.-]?)?(new|cand|candidate|challenger)([ _.-]?model)?[ _.-]?v?\d*"
)

_CORRECTNESS = re.compile(r"acc|accuracy|(in)?correct|correctness|wrong|em|exact")
_ANNOTATION = re.compile(
    r"(note|comment|remark|description|reason|message|error|text|tag|name|version|url|path)s?"
    r"|time|timestamp|date"
)
_PREDICTED_CLASS = re.compile(r"preds?|predict\w*|guess|y?hat")
_PREDICTION = re.compile(
    r"preds?|predict\w*|prob[as]?|probabilit\w+|scores?|logits?|conf|confidence|output|guess|y?hat"
)
_MODEL = re.compile(r"models?|baseline|classifier|risk|points")
_LABEL = re.compile(r"labels?|class")
_TRUTH = re.compile(r"labels?|class|targets?|truth|true|actual|gt|gold|obs|observed|outcome")
_NEGATION = re.compile(r"(?i)(.*[ _.-])?(not|non)")
_SEPARATORS = "_ .:-="
_TOKEN_BOUNDARY = re.compile(f"[{re.escape(_SEPARATORS)}]|{CAMEL_CASE_BOUNDARY.pattern}")


def suggests_prediction(column: str) -> bool:
    return _has_token(column, _PREDICTION) or _has_token(column, _MODEL)


def suggests_predicted_class(column: str) -> bool:
    return _has_token(column, _PREDICTED_CLASS)


def suggests_correctness(column: str, label: str) -> bool:
    """Return whether `column` is named like "acc" or "is_correct" and the `label` column is not."""
    is_exempt = suggests_predicted_class(column) or _has_token(label, _CORRECTNESS)
    return _has_token(column, _CORRECTNESS) and not is_exempt


def strip_correctness_tokens(column: str) -> tuple[str, ...]:
    """Return the tokens that identify the model: "bert" for "bert_is_correct"."""
    tokens = (token for token in get_model_tokens(column) if token not in ("is", "norm", "match"))
    return tuple(token for token in tokens if not _CORRECTNESS.fullmatch(token))


def suggests_annotation(column: str) -> bool:
    """Return whether the last token denotes metadata, as in "notes" or "prediction_time"."""
    return any(map(_ANNOTATION.fullmatch, _tokenize_name(column)[-1:]))


def suggests_model_output(column: str) -> bool:
    """Return whether `column` is named like an output. Names like "model" and "risk" are not."""
    return _has_token(column, _PREDICTION) and not suggests_annotation(column)


def suggests_class(column: str) -> bool:
    """Return whether `column` is named like a true or a predicted class."""
    return _has_token(column, _LABEL) or _has_token(column, _PREDICTION)


def suggests_truth(column: str, label: str) -> bool:
    """Return whether `column` is named like true labels, or like the label column `label`."""
    is_label_like = column.casefold() == label.casefold() or _has_token(column, _TRUTH)
    return is_label_like and not suggests_prediction(column)


def is_in_numbered_series(column: str, columns: list[str]) -> bool:
    """Return whether another column's name differs only in its digits, like "m1" and "m2"."""
    others = {re.sub(r"\d+", "0", name) for name in columns if name != column}
    return re.sub(r"\d+", "0", column) in others


@functools.cache
def get_model_tokens(column: str) -> tuple[str, ...]:
    """Return the tokens that identify the model: "bert" for "bert_label" and "bert_score"."""
    return tuple(
        token
        for token in _tokenize_name(column)
        if token not in ("y", "p") and not (_PREDICTION.fullmatch(token) or _LABEL.fullmatch(token))
    )


def split_model_and_class(column: str, vocabulary: LabelVocabulary) -> list[tuple[str, Label]]:
    """Return every way to parse `column` as a model name and a class, such as "a_cat"."""
    halves = [(column[: m.start()], column[m.end() :]) for m in _TOKEN_BOUNDARY.finditer(column)]
    splits = [("", column), *halves]
    if match := re.fullmatch(r"(.*?) ?[(\[](.+)[)\]]", column):
        splits.append((match[1], match[2]))
    splits += [(suffix, prefix) for prefix, suffix in halves]
    if match := re.fullmatch(r"(.*[^\W\d_])(\d+)", column):
        splits.append((match[1], match[2]))
    parsed_splits = [(model, vocabulary.match_column_token(name)) for model, name in splits]
    return [(model, label) for model, label in parsed_splits if label is not None]


def find_class_in_name(column: str, vocabulary: LabelVocabulary) -> Label | None:
    """Return the class that `column` unambiguously names, or None.

    "model_0" names no class. With the classes cat and dog, "not_cat" names dog.
    """
    classes = vocabulary.classes
    for model, label in split_model_and_class(column, vocabulary):
        is_named_in_text = not vocabulary.is_numeric or not re.search(
            rf"(?<!\d){label}(?!\d)", column
        )
        if label in classes and (is_named_in_text or SCORE_PREFIX.fullmatch(model)):
            is_negated = len(classes) == 2 and _NEGATION.fullmatch(model)
            return classes[1 - classes.index(label)] if is_negated else label
    return None


def _tokenize_name(column: str) -> list[str]:
    spaced = CAMEL_CASE_BOUNDARY.sub(" ", column)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _has_token(column: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _tokenize_name(column)))
