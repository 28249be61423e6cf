"""Formats lists, counts and suggestions for messages."""

import difflib
from collections.abc import Callable
from typing import Any


def format_list(
    values: list[Any], max_count: int = 10, format_value: Callable[[Any], str] = repr
) -> str:
    """Return the first `max_count` values and a count of the rest: "'a', 'b' and 7 more"."""
    text = ", ".join(map(format_value, values[:max_count]))
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_names(name: str, known_names: list[str], fallback_prefix: str) -> str:
    """Return a sentence that suggests similar names, or lists all after `fallback_prefix`."""
    by_spelling = {other.casefold(): other for other in known_names}
    matches = difflib.get_close_matches(name.casefold(), by_spelling, 3)
    if matches:
        return f"Did you mean {' or '.join(repr(by_spelling[match]) for match in matches)}?"
    return f"{fallback_prefix} {format_list(known_names, 30)}."


def truncate_sentences(sentences: list[str], noun: str) -> list[str]:
    """Return the first three sentences, and one that counts the rest as more of `noun`."""
    if omitted_count := len(sentences[3:]):
        return [*sentences[:3], f"The same goes for {format_count(omitted_count, f'more {noun}')}."]
    return sentences


def join_with_conjunction(names: list[str], max_count: int = 4, conjunction: str = "and") -> str:
    """Return the names as "a, b and c", with a count in place of those past `max_count`."""
    *others, last = names if len(names) <= max_count else [*names[:3], f"{len(names) - 3:,} more"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last
