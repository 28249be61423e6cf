"""Each public function has a numpydoc docstring that fits its signature, and real types."""

import inspect
import re
from typing import Any, Unpack, get_args, get_origin, get_overloads, get_type_hints

import pytest

import gpumetrics as gm

FUNCTIONS = list(filter(inspect.isfunction, (getattr(gm, name) for name in gm.__all__)))


def parametrize_functions(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def parse_sections(function):
    """Map each heading of the docstring to the text under it."""
    _, *fragments = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(function), flags=re.MULTILINE)
    return dict(zip(fragments[::2], fragments[1::2], strict=True))


def get_parameter_types(function):
    """Map each parameter to its type, with `**options` spelled out."""
    hints = get_type_hints(function)
    del hints["return"]
    if get_origin(hints.get("options")) is Unpack:
        hints |= get_type_hints(*get_args(hints.pop("options")))
    return hints


@parametrize_functions(FUNCTIONS)
def test_summary_is_one_line(function):
    summary = inspect.getdoc(function).split("\n\n")[0]
    assert "\n" not in summary
    assert summary.endswith(".")


@parametrize_functions(FUNCTIONS)
def test_parameters_are_those_of_the_signature(function):
    described = r"^([*\w][*\w, ]*?)(?: : .+)?\n +\S"
    entries = re.findall(
        described, parse_sections(function).get("Parameters", ""), flags=re.MULTILINE
    )
    documented = [name.lstrip("*") for entry in entries for name in entry.split(", ")]
    assert sorted(documented) == sorted(inspect.signature(function).parameters)


@parametrize_functions(FUNCTIONS)
def test_there_are_returns_and_examples(function):
    docstring_sections = parse_sections(function)
    assert docstring_sections["Returns"].strip()
    assert ">>> " in docstring_sections["Examples"]


@parametrize_functions(FUNCTIONS)
def test_everything_has_a_real_type(function):
    for variant in (function, *get_overloads(function)):
        hints = get_type_hints(variant)
        assert set(hints) == {*inspect.signature(variant).parameters, "return"}
        assert not [name for name, hint in hints.items() if hint in (Any, Any | None)]


@parametrize_functions(list(filter(get_overloads, FUNCTIONS)))
def test_overloads_differ_from_the_function_in_one_parameter(function):
    expected = get_parameter_types(function)
    for variant in map(get_parameter_types, get_overloads(function)):
        assert set(variant) == set(expected)
        assert sum(variant[name] != expected[name] for name in expected) <= 1
