"""Column names and pandas indexes of data frames.

Column names are tokenized to find the labels that they contain, such as "yes" in "p_yes".
"""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from gpumetrics.backends.interop import get_library_name
from gpumetrics.exceptions import InputError
from gpumetrics.inputs.conversion import validate_container
from gpumetrics.inputs.labels import canonicalize_label
from gpumetrics.utils.formatting import format_list

type Tokens = tuple[str, ...]

CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
# A signed number, a run of letters, or a symbol that distinguishes classes, as in "<=50K".
_TOKEN = re.compile(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?|[^\W\d_]+|[<>+]")
_INTEGER = re.compile(r"-?\d+")
_NEGATIONS = {"no", "non", "not"}
_BINARY_CLASS_TOKENS = {
    "no": "0",
    "neg": "0",
    "negative": "0",
    "yes": "1",
    "pos": "1",
    "positive": "1",
}


def normalize_name(label: Any) -> str:
    """Return the concatenated tokens of `label`, which are equal for "Not spam" and "not_spam"."""
    return "".join(_tokenize_name(str(label)))


def strip_common_affixes(names: Sequence[Any]) -> list[str]:
    """Return each name without the leading and trailing tokens that all `names` share."""
    return [" ".join(tokens) for tokens in _strip_common_tokens(tuple(map(str, names)))]


def parse_name_integers(names: Sequence[Any]) -> list[int] | None:
    """Return the integer in each name, or None if the names differ in more than an integer."""
    stripped_names = strip_common_affixes(names)
    return list(map(int, stripped_names)) if all(map(_INTEGER.fullmatch, stripped_names)) else None


def are_default_names(names: Sequence[Any]) -> bool:
    """Return whether `names` are default column names, such as 0, 1, 2 or V1, V2, V3."""
    return parse_name_integers(names) in (list(range(len(names))), list(range(1, len(names) + 1)))


def match_tokens(labels: Sequence[Any], names: Sequence[Any]) -> list[int | None] | None:
    """Return the index of the label in each name, or None unless each label is in one name."""
    texts = tuple(map(str, names))
    for tokenized_names in (_strip_common_tokens(texts), map(_tokenize_name, texts)):
        label_indices = _match_longest_keys(
            list(map(normalize_name, labels)), list(tokenized_names)
        )
        if sorted(index for index in label_indices if index is not None) == [*range(len(labels))]:
            return label_indices
    return None


def find_conflicting_name(labels: Sequence[Any], names: Sequence[Any]) -> Any:
    """Return the first name that matches a label at another index, or None."""
    if (numbers := parse_name_integers(names)) and numbers == sorted(numbers):
        return None
    keys, tokenized_names = (
        list(map(normalize_name, labels)),
        _strip_common_tokens(tuple(map(str, names))),
    )
    if (prefix_indices := _match_prefixes(keys, tokenized_names)) is not None:
        return next(
            (
                name
                for label_index, name in enumerate(names)
                if prefix_indices[label_index] != label_index
            ),
            None,
        )
    if len(names) == 2:
        if _NEGATIONS & (set(tokenized_names[1]) - set(tokenized_names[0])) and set(
            tokenized_names[0]
        ) < set(tokenized_names[1]):
            tokenized_names = ("yes",), ("no",)
        keys = [_BINARY_CLASS_TOKENS.get(key, key) for key in keys]
        tokenized_names = tuple(
            tuple(_BINARY_CLASS_TOKENS.get(token, token) for token in tokens)
            for tokens in tokenized_names
        )
    matches = enumerate(_match_longest_keys(keys, tokenized_names))
    return next(
        (names[index] for index, label_index in matches if label_index not in (None, index)), None
    )


def _match_prefixes(keys: list[str], tokenized_names: Sequence[Tokens]) -> list[int] | None:
    """Return the index of the key that is a prefix of each name, as "neg" is of "negative".

    Return None unless that matching is one-to-one.
    """
    index_by_key = {key: index for index, key in enumerate(keys) if key.isalpha()}
    label_indices = []
    for text in map("".join, tokenized_names):
        prefix_indices = [
            index_by_key[text[:length]]
            for length in range(1, len(text) + 1)
            if text[:length] in index_by_key
        ]
        label_indices += prefix_indices if len(prefix_indices) == 1 else []
    return label_indices if sorted(label_indices) == list(range(len(tokenized_names))) else None


def _match_longest_keys(keys: list[str], tokenized_names: Sequence[Tokens]) -> list[int | None]:
    """Return the index of the longest key that each tokenized name contains."""
    index_by_key = {key: index for index, key in enumerate(keys)}
    if len(index_by_key) < len(keys):
        return [None] * len(tokenized_names)
    # Integers and complete names match only exactly: integers occur in names by chance, and
    # "not_spam" must not match "spam" if that is another column.
    complete_names = set(map("".join, tokenized_names))
    substring_keys = {
        key for key in keys if key not in complete_names and not _INTEGER.fullmatch(key)
    }

    def find_key_index(tokens: Tokens) -> int | None:
        substrings = ("".join(tokens[i:j]) for i, j in combinations(range(len(tokens) + 1), 2))
        longest = max(filter(substring_keys.__contains__, substrings), key=len, default=None)
        return index_by_key.get("".join(tokens), None if longest is None else index_by_key[longest])

    return list(map(find_key_index, tokenized_names))


@functools.lru_cache(maxsize=16)  # Each batch of a stream has the same names.
def _strip_common_tokens(names: tuple[str, ...]) -> tuple[Tokens, ...]:
    tokenized_names = list(map(_tokenize_name, names))
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while (
            min(map(len, tokenized_names)) > 1
            and len({tokens[end] for tokens in tokenized_names}) == 1
        ):
            tokenized_names = [tokens[rest] for tokens in tokenized_names]
    return tuple(tokenized_names)


def _tokenize_name(text: str) -> Tokens:
    return tuple(map(canonicalize_label, _TOKEN.findall(CAMEL_CASE_BOUNDARY.sub(" ", text))))


def get_column_names(value: Any) -> list[Any] | None:
    """Return the column names of a pandas, Polars or Arrow table, or None for other values."""
    library = get_library_name(value)
    if library not in ("pandas", "polars", "pyarrow") or type(value).__name__ == "LazyFrame":
        return None
    names = getattr(type(value), "column_names" if library == "pyarrow" else "columns", None)
    return None if names is None else list(names.__get__(value))


def slice_rows(value: Any, start: int, stop: int) -> Any:
    """Return the rows `start` to `stop` of any container, by position."""
    is_pandas = get_library_name(value) == "pandas" and hasattr(value, "iloc")
    return (value.iloc if is_pandas else value)[start:stop]


def align_column_order(y_true: Any, predictions: Any) -> Any:
    """Return `predictions` in the column order of `y_true`, if both have the same column names."""
    return _reorder_columns(get_column_names(y_true), predictions)


def _reorder_columns(label_names: list[Any] | None, predictions: Any) -> Any:
    names = get_column_names(predictions)
    if (
        not label_names
        or not names
        or label_names == names
        or Counter(label_names) != Counter(names)
    ):
        return predictions
    return _select_columns(predictions, names, label_names)


def match_label_columns(label_names: list[Any] | None, predictions: Any, name: str) -> Any:
    """Return `predictions` with its columns in the order of `label_names`.

    "a" also matches "A" or "p_a". Unrelated names are paired by position.
    """
    names = get_column_names(predictions := _reorder_columns(label_names, predictions))
    if (
        not label_names
        or not names
        or label_names == names
        or not 1 < len(label_names) == len(names)
    ):
        return predictions
    for labels in (label_names, strip_common_affixes(label_names)):
        if label_indices := match_tokens(labels, names):
            name_by_index = dict(zip(label_indices, names, strict=True))
            return _select_columns(
                predictions,
                names,
                [name_by_index[label_index] for label_index in range(len(names))],
            )
    if (column := find_conflicting_name(strip_common_affixes(label_names), names)) is not None:
        raise InputError(
            "unpaired_column_names",
            "The column {column_name} of {argument} is named like a column of {@y_true} at "
            "another index, but not all of {names} pair with {label_names}. Give them the same "
            "names, or pass a plain array.",
            column_name=repr(column),
            argument=name,
            names=format_list(names),
            label_names=format_list(label_names),
        )
    return predictions


def _select_columns(table: Any, names: list[Any], selected_names: list[Any]) -> Any:
    if get_library_name(table) != "pandas":
        return table.select(selected_names)
    index_by_key = {name: index for index, name in enumerate(names)}
    return table.iloc[:, [index_by_key[name] for name in selected_names]]


def get_pandas_indexes(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the name and the index of each pandas argument."""
    return [
        (name, value.index)
        for name, value in inputs.items()
        if get_library_name(value) == "pandas" and hasattr(value, "iloc")
    ]


def validate_row_order(inputs: Mapping[str, Any]) -> None:
    """Raise if one pandas index is a permutation of another, since rows are paired by position."""
    for name, value in inputs.items():
        validate_container(name, value)
    distinct_indexes: list[tuple[str, Any]] = []
    for name, index in get_pandas_indexes(inputs):
        if any(index.equals(other_index) for _, other_index in distinct_indexes):
            continue
        for other_name, other_index in distinct_indexes:
            if len(index) == len(other_index) and _is_permutation(index, other_index):
                raise create_row_order_error(other_name, name)
        distinct_indexes.append((name, index))


def create_row_order_error(first: str, second: str) -> InputError:
    return InputError(
        "permuted_index",
        "The indexes of {first_argument} and {second_argument} hold the same values in different "
        "orders. Rows pair by position: align them first, or pass .to_numpy().",
        first_argument=first,
        second_argument=second,
    )


def _is_permutation(first: Any, second: Any) -> bool:
    if not first.isin(second).all():
        return False
    return bool(first.is_unique) or Counter(first) == Counter(second)
