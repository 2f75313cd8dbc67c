"""Putting an item into a prompt, a command or a path. The item always stays data."""

import re
import shlex
import unicodedata
from collections.abc import Mapping

from nestguard.claude.composing import Part, joined
from nestguard.fanout import injection
from nestguard.fanout.injection import Use
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import file_name

# An item's values by column name, in lower case. The column "" is the whole item.
Values = Mapping[str, str]

_PLACEHOLDER = re.compile(r'\{([^{}\n"]{0,100})\}')
# In a command, `\{}` and `${name}` are not placeholders.
_PLACEHOLDER_OR_ESCAPE = re.compile(r"(?<!\$)\{([^{}\n\"']{0,100})\}|\\.", re.S)
_PLAIN = re.compile(r"[\w./,:=+@%-]+")
_AS_AN_ARGUMENT = "pass it as an argument, e.g. sh -c 'test -s \"$1\"' - {}"


def column(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def columns_in(*templates: str) -> list[str]:
    """What the templates have in braces, whether or not it names a column."""
    found = (column(match[1]) for text in templates for match in _PLACEHOLDER.finditer(text))
    return list(dict.fromkeys(found))


def columns_in_commands(*commands: str) -> list[str]:
    found = (match[1] for text in commands for match in _PLACEHOLDER_OR_ESCAPE.finditer(text))
    return list(dict.fromkeys(column(name) for name in found if name is not None))


def doubled_braces(template: str, values: Values) -> list[str]:
    """The columns that are written `{{name}}`, as other template languages have it."""
    return [name for name in re.findall(r"\{\{([^{}]*)\}\}", template) if column(name) in values]


def _value(match: re.Match[str], values: Values) -> str | None:
    name = match[1]
    return None if name is None or name.isspace() else values.get(column(name))


def fill_text(template: str, values: Values) -> str:
    return joined(fill_prompt(template, values))


def fill_prompt(template: str, values: Values) -> tuple[Part, ...]:
    parts, end = [], 0
    for match in _PLACEHOLDER.finditer(template):
        if (value := _value(match, values)) is not None:
            parts += [Part(template[end : match.start()]), Part(value, is_data=True)]
            end = match.end()
    return (*parts, Part(template[end:]))


def fill_path(template: str, values: Values) -> str:
    """An item may name folders, but not lead out of the one that the template names."""

    def fill(match: re.Match[str]) -> str:
        if (value := _value(match, values)) is None:
            return match[0]
        escapes = ".." in value.split("/") or (value.startswith("/") and match.start() > 0)
        return file_name(value) if escapes or not value.isprintable() else value

    return _PLACEHOLDER.sub(fill, template)


def fill_rules(template: str, values: Values) -> str:
    """For `Edit({})`. An item must not end its rule, or be a pattern."""
    for name in columns_in(template):
        value = values.get(name, "plain")
        if not re.fullmatch(r"[\w ./+@=-]+", value) or ".." in value or value.startswith("//"):
            raise UsageError(f"the item {value[:60]!r} cannot be used in a tool rule; rename it")
    return fill_text(template, values)


def fill_command(template: str, values: Values) -> str:
    """Quotes each value for its place in a shell line. Refuses one that would run as code."""
    for name in re.findall(r"(?<!\\)\$\{(\w+)\}", template):
        if column(name) in values and not name.isupper():
            raise UsageError(
                f"${{{name}}} in --verify could be the column or a shell variable; "
                f"write {{{name}}} for the column, or ${name} for the variable"
            )

    def masked(part: str) -> str:
        """A column's name, such as `{price (usd)}`, is not shell syntax."""
        return _PLACEHOLDER_OR_ESCAPE.sub(
            lambda m: m[0] if _value(m, values) is None else "_", part
        )

    def fill(match: re.Match[str]) -> str:
        if (value := _value(match, values)) is None:
            return match[0]
        before, after = masked(template[: match.start()]), masked(template[match.end() :])
        quote, uses = injection.uses_between(before, after)
        is_plain = _PLAIN.fullmatch(value)
        if Use.CODE in uses and not is_plain:
            raise _unsafe(value, "code", _AS_AN_ARGUMENT)
        if Use.PROGRAM in uses and not _is_local_file(value, before):
            raise _unsafe(value, "code", f"{_AS_AN_ARGUMENT}, or write ./{{}} to run a file")
        if Use.OPTION in uses and value.startswith("-"):
            raise _unsafe(value, "an option", "write ./{} or rename the item")
        return value if is_plain else quote + shlex.quote(value) + quote

    return _PLACEHOLDER_OR_ESCAPE.sub(fill, template)


def _is_local_file(value: str, before: str) -> bool:
    """As in `checks/{}.sh`: the item can pick neither a program on PATH nor an outside folder."""
    is_relative = re.fullmatch(r"[\w.][\w./-]*", value) and ".." not in value
    return bool(is_relative and ("/" in value or re.search(r"/[\w.-]*\Z", before)))


def _unsafe(value: str, what: str, fix: str) -> UsageError:
    return UsageError(f"the item {value[:60]!r} would be read as {what} in --verify; {fix}")
