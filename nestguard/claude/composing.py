"""A user message in which the author's text can attach files and run a command, and data cannot.

`claude` looks for `@path` and a slash command only in the last text block of a message.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nestguard.claude.protocol import Event, user_message
from nestguard.policy.outcomes import UsageError

# Stands for one piece of data in the author's text.
_SLOT = "\0"
_MENTION = re.compile(r'(?<![^\s。、？！])@(?:"[^"]+"|\S+)')
_COMMAND = re.compile(r"\s*/[\w:.\0-]+(?!\S)")
# A command's file may put its arguments anywhere, also in a shell line. `/name` is a command too.
_PLAIN_ARGUMENT = re.compile(r"(?!.*(?<!\S)/[\w:.-]+(?!\S))[\w ./,:+=#%-]*\n?")
# `claude` drops a blank block before the request.
_NOTHING = " "


class Part(NamedTuple):
    text: str
    is_data: bool = False


def joined(parts: Sequence[Part]) -> str:
    return "".join(part.text for part in parts)


def blocks(parts: Sequence[Part]) -> list[str]:
    """The message's texts. Data that could not be misread stays in one with the rest."""
    text, data = joined(parts), [part.text for part in parts if part.is_data]
    if not data:
        return [text]
    own = "".join(_SLOT if part.is_data else part.text.replace(_SLOT, " ") for part in parts)
    mentions = list(_mentions(own, data))
    if _COMMAND.match(own):
        return _command_blocks(parts)
    has_sign = text.lstrip("\ufeff").lstrip().startswith("/") or "@" in "".join(data)
    if has_sign or _MENTION.findall(text) != mentions:
        return [text, " ".join(mentions) or _NOTHING]
    return [text]


def message(parts: Sequence[Part]) -> Event:
    texts = blocks(parts)
    if len(texts) == 1:
        return user_message(texts[0])
    return user_message([{"type": "text", "text": text} for text in texts])


def _mentions(own: str, data: Sequence[str]) -> Iterator[str]:
    """Those whose `@` the author wrote. In `@{}`, the data is the path."""
    for found in _MENTION.finditer(own):
        if _SLOT not in found[0]:
            yield found[0]
            continue
        # The full stop after a mention is no part of the name.
        start, *following = re.sub(r'^@"?|[^\w\0]+$', "", found[0]).split(_SLOT)
        path, values = start, data[own.count(_SLOT, 0, found.start()) :]
        for value, after in zip(values, following, strict=False):
            leaves_folder = bool(path) and ".." in value.split("/")
            if leaves_folder or re.search(r'["\n]|[^\w/]@', path[-1:] + value):
                raise UsageError(f"the item {value[:60]!r} cannot be a path after @; rename it")
            path += value + after
        yield f'@"{path}"' if re.search(r"\s", path) else f"@{path}"


def _command_blocks(parts: Sequence[Part]) -> list[str]:
    """Arguments are expanded with the command's file, so only plain data is one."""
    ahead: list[str] = []
    line = ""
    for text, is_data in parts:
        if not is_data or _PLAIN_ARGUMENT.fullmatch(text):
            line += text
        elif text.strip():
            ahead.append(text)
            if not line.endswith("\n"):
                line += f"text {len(ahead)} above"
    return [*ahead, line]
