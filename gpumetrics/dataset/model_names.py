"""Derives model names from file paths, and groups the runs of each configuration."""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from gpumetrics.backends.protocol import HostArray
from gpumetrics.exceptions import InputError
from gpumetrics.io.discovery import get_display_name, strip_format_suffix

_SEPARATORS = "-_./:=, "


def compute_short_names(sources: list[str], *, are_runs: bool = False) -> list[str]:
    """Return the shortest subpath of each of `sources` that is unique among them.

    With `are_runs`, every component that differs between paths is retained, so that the runs of a
    configuration get names of the same form.
    """
    path_counts = Counter(map(os.path.abspath, sources))
    if duplicates := [source for source in sources if path_counts[os.path.abspath(source)] > 1]:
        raise InputError(
            "duplicate_file",
            "A file is given twice. Pass {source} only once.",
            source=duplicates[0],
        )
    paths = [Path("input" if source == "-" else os.path.normpath(source)) for source in sources]
    if are_runs and any(path.is_absolute() for path in paths):
        paths = [Path(os.path.abspath(path)) for path in paths]  # They then share a prefix to drop.
    stems = list(map(strip_format_suffix, paths))
    components_by_path = [
        path.parts for path in (stems if len(set(stems)) == len(stems) else paths)
    ]
    if are_runs and len(components_by_path) > 1:
        for end in 0, -1:  # Drop the common leading and trailing components.
            while (
                all(components[1:] for components in components_by_path)
                and len({components[end] for components in components_by_path}) == 1
            ):
                components_by_path = [
                    components[:-1] if end else components[1:] for components in components_by_path
                ]
        return [Path(*components).as_posix() for components in components_by_path]
    subpaths_by_path = list(map(_list_subpaths, components_by_path))
    counts = Counter(subpath for subpaths in subpaths_by_path for subpath in set(subpaths))
    return [
        get_display_name(
            next(
                (subpath for subpath in subpaths if counts[subpath] == 1),
                subpaths[-1] if subpaths else source,
            )
        )
        for source, subpaths in zip(sources, subpaths_by_path, strict=True)
    ]


def _list_subpaths(components: tuple[str, ...]) -> list[str]:
    """Return the contiguous subpaths, shortest and then rightmost first, except "*" and ".."."""
    subpaths = (
        Path(*components[start : start + size]).as_posix()
        for size in range(1, len(components) + 1)
        for start in range(len(components) - size, -1, -1)
    )
    return [subpath for subpath in subpaths if subpath.strip("*/.")]


def group_runs_by_configuration(
    models: list[str], pattern: re.Pattern[str]
) -> dict[str, list[str]]:
    """Group the `models` whose names are equal after removing the matches of `pattern`."""
    if not any(map(pattern.search, models)):
        raise InputError(
            "unmatched_run_pattern",
            "--runs {pattern} matches no model's name, such as {model!r}.",
            pattern=pattern.pattern,
            model=models[0],
        )
    models_by_configuration: dict[str, list[str]] = {}
    for model in models:
        name, *fragments = _split_at_matches(pattern, model)
        for fragment in fragments:  # Keep only one of the separators around a removed match.
            name = (name.rstrip(_SEPARATORS) if fragment[:1] in _SEPARATORS else name) + fragment
        if fragments:
            name = name.strip(_SEPARATORS) or "model"
        models_by_configuration.setdefault(name, []).append(model)
    return models_by_configuration


def _split_at_matches(pattern: re.Pattern[str], text: str) -> list[str]:
    """Split `text` like `re.split`, but without capture groups or empty matches."""
    ends = [end for match in pattern.finditer(text) if match[0] for end in match.span()]
    ends = [0, *ends, len(text)]
    return [text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]


def compute_natural_order(texts: list[str]) -> HostArray:
    """Return the indices that sort `texts`: numerically if all are numbers, else as strings."""
    order = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.intp)
    try:
        values = np.array([float(texts[index].replace(",", ".")) for index in order])
    except ValueError:
        return order
    return np.asarray(order[values.argsort(kind="stable")])
