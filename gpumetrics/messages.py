"""Messages that keep their code and fields, so that each interface can word them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self


class Dialect(NamedTuple):
    """How one interface words messages. The default is that of the Python interface."""

    format_parameter: Callable[[str], str] = str
    templates: Mapping[str, str] = {}  # by code, in place of a message's template


_PYTHON_DIALECT = Dialect()


class Message(str):
    """A string that is formatted from `template` and `fields`, and is identified by `code`.

    The template is that of `str.format`, in which `{@name}` and `{@name=value}` refer to a
    parameter. A field whose key ends in "argument" holds a parameter's name. A field may be another
    `Message`.

    >>> message = Message("example", "{count:,} rows need {@labels}.", count=1200)
    >>> message, message.render(Dialect(lambda name: f"--{name}"))
    ('1,200 rows need labels.', '1,200 rows need --labels.')
    """

    code: str
    template: str
    fields: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **fields: Any) -> Self:
        message = super().__new__(cls, template.format_map(_Fields(fields, _PYTHON_DIALECT)))
        message.code, message.template, message.fields = code, template, fields
        return message

    def render(self, dialect: Dialect) -> str:
        """Return the text in the wording of `dialect`."""
        template = dialect.templates.get(self.code, self.template)
        return template.format_map(_Fields(self.fields, dialect))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self.fields), (self.code, self.template)


class _Fields:
    def __init__(self, fields: dict[str, Any], dialect: Dialect) -> None:
        self._fields, self._dialect = fields, dialect

    def __getitem__(self, key: str) -> Any:
        if key.startswith("@"):
            return self._dialect.format_parameter(key[1:])
        value = self._fields[key]
        if isinstance(value, Message):
            return value.render(self._dialect)
        return self._dialect.format_parameter(value) if key.endswith("argument") else value
