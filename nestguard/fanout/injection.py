"""Where an item in a shell line stops being data, however well it is quoted for that shell."""

import enum
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nestguard.policy import shell


class Use(enum.Enum):
    OPTION = "an interpreter would take a leading dash for an option"
    CODE = "it is part of a program's text"
    PROGRAM = "it names the program"


class _Interpreter(NamedTuple):
    """Patterns for its names, the options that announce code, and others that take a value."""

    names: str
    code_option: str
    value_option: str


# Marks the item's place. No command can hold this character.
_ITEM = "\0"
_ARGUMENTS = r"[0-9@*]"
_INTERPRETERS = {
    "sh": _Interpreter(
        names=r"(r?ba|da|a|z|[mo]?k|t?c|fi|ya)?sh",
        code_option=r"[-+][a-zA-Z]*c[a-zA-Z]*|--command",
        value_option=r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--[\w-]+",
    ),
    "python": _Interpreter(r"i?python|pypy", r"-[a-zA-Z]*[cm]", r"-[a-zA-Z]*[WX]|--[\w-]+"),
    "other": _Interpreter(
        names=r"perl|ruby|node(js)?|deno|bun|php|lua(jit)?|Rscript|osascript",
        code_option=r"-\w*[eE]|-[pr]|--(eval|print|import)|eval",
        value_option=r"-[CId]|--[\w-]+",
    ),
}
# Any of their arguments may be code.
_EVALUATORS = r"ssh|su|runuser|watch|parallel|script|flock|tmux|trap|alias|let|declare|pwsh|sqlite"
# These run the words that follow them.
_PREFIXES = (
    r"[!{]|if|then|elif|else|while|until|do|time|command|builtin|exec|eval|env|xargs|sudo|doas"
    r"|nohup|nice|timeout|stdbuf|setsid|busybox|watch|ssh"
)
# These run none of their arguments, so `sh` among them is only a word.
_READERS = r"\[|test|echo|printf|[ef]?grep|cat|ls|wc|diff|cmp|which"


@functools.lru_cache(256)
def uses_between(before: str, after: str) -> tuple[str, frozenset[Use]]:
    """For an item between these parts of a line: the quote around it, and its unsafe uses."""
    line, at = shell.Line(before + _ITEM + after), len(before)
    uses = set(_Trace().line(line))
    if at not in line.quotes or (line.unclear_from is not None and line.unclear_from <= at):
        uses.add(Use.CODE)
    return line.quotes.get(at, ""), frozenset(uses)


def _has_item(words: Sequence[str]) -> bool:
    return any(_ITEM in word for word in words)


def _name(word: str) -> str:
    return posixpath.basename(word).rstrip("0123456789.") or word


def _program_at(words: Sequence[str]) -> int:
    """Where the program is, after assignments, keywords and wrappers such as `timeout 5`."""
    for at, word in enumerate(words):
        is_value = at > 0 and re.fullmatch(r"-[CIagsu]|ssh", words[at - 1])
        is_setting = re.fullmatch(r"(?s)\w+=.*|-.*|[\d.]+[smhd]|\d[\d.]*", word)
        if not (is_value or is_setting or re.fullmatch(_PREFIXES, _name(word))):
            return at
    return len(words)


class _Trace:
    """Follows the item through variables, pipes and nested shells. In doubt, it gets there."""

    def __init__(self) -> None:
        # Patterns for the names of the variables that may hold it.
        self._variables: list[str] = []
        self._is_seen = False
        self._is_piped = False

    def line(self, line: shell.Line) -> Iterator[Use]:
        for command in line.commands:
            words = [self._expanded(word) for word in command.words]
            self._is_seen |= _has_item(words)
            for operator, target in command.redirections:
                if _ITEM in self._expanded(target):
                    self._is_seen = True
                    self._is_piped |= operator == "<<<"
                    if operator == ">&":
                        yield Use.CODE  # bash expands this target twice.
            self._note_variables(words)
            yield from self._command(words)
            self._is_piped |= self._is_seen and command.ended_by == "|"
        if self._variables and line.unclear_from is not None:
            yield Use.CODE

    def _expanded(self, word: shell.Word) -> str:
        """The word, with the mark in place of each expansion that may give the item."""
        text = word.text
        for each in word.expansions:
            reads_pipe = self._is_piped and each.startswith(("$(", "`"))
            names_it = any(re.search(rf"\$\{{?{name}", each) for name in self._variables)
            if _ITEM in each or reads_pipe or names_it:
                text = text.replace(each, _ITEM)
        return text

    def _note_variables(self, words: Sequence[str]) -> None:
        for at, word in enumerate(words):
            following = words[at + 1 :]
            if (assignment := re.match(r"(\w+)=", word)) and _ITEM in word:
                self._variables.append(rf"{assignment[1]}\b")
            elif word == "set" and _has_item(following):
                self._variables.append(_ARGUMENTS)
            elif word == "for" and _has_item(following):
                self._variables.append(rf"{re.escape(following[0])}\b")
            elif word == "read" and self._is_piped:
                self._variables += [rf"{re.escape(name)}\b" for name in following]

    def _command(self, words: list[str]) -> Iterator[Use]:
        if self._is_piped and "xargs" in map(_name, words):
            words = _with_xargs_input(words)
        start = _program_at(words)
        if start < len(words) and _ITEM in words[start].partition(" ")[0]:
            yield Use.PROGRAM
        # Any word may be a program, since wrappers such as `uv run` are too many to know.
        for at, word in enumerate(words):
            name, arguments = _name(word), words[at + 1 :]
            if name == "eval":
                yield from self._code("sh", " ".join(arguments))
            elif _has_item(arguments):
                yield from _uses_by(name, arguments)
            if at == start and re.fullmatch(_READERS, name):
                return
            is_unknown = at == start and (name in (".", "source") or name.startswith("$"))
            for language, interpreter in _INTERPRETERS.items():
                if is_unknown or re.fullmatch(interpreter.names, name):
                    yield from self._interpreter(language, arguments)

    def _interpreter(self, language: str, arguments: list[str]) -> Iterator[Use]:
        _, code_option, value_option = _INTERPRETERS[language]
        is_shell = language == "sh"
        awaits_code = has_code = False
        for at, word in enumerate(arguments):
            if word in ("/dev/stdin", "/dev/fd/0") or (word == "-" and not is_shell):
                break
            if word.startswith(("-", "+")) or re.fullmatch(code_option, word):
                if _ITEM in word:
                    yield Use.CODE
                if is_shell and re.fullmatch(r"-[abd-z]*s[abd-z]*", word) and self._is_piped:
                    yield Use.PROGRAM
                awaits_code |= bool(re.fullmatch(code_option, word))
                has_code |= not is_shell and bool(re.match(code_option, word))
                continue
            if word.startswith(_ITEM):
                yield Use.OPTION
            # Only a shell takes other options between `-c` and the code.
            is_value = at > 0 and re.fullmatch(value_option, arguments[at - 1])
            if is_value and (is_shell or not awaits_code):
                continue
            if not awaits_code:
                return  # It runs a file, which gets the rest as arguments.
            if is_shell and _has_item(arguments[at + 1 :]):
                self._variables.append(_ARGUMENTS)
            yield from self._code(language, word)
            if language != "other":
                return
            awaits_code = False  # `perl -e A -e B`
        # It reads its code from stdin.
        if self._is_piped and not has_code:
            yield Use.PROGRAM

    def _code(self, language: str, code: str) -> Iterator[Use]:
        if _ITEM in code:
            yield Use.CODE
        if language == "sh":
            yield from self.line(shell.Line(code))
        elif code.startswith(_ITEM):
            yield Use.PROGRAM


def _uses_by(name: str, arguments: list[str]) -> Iterator[Use]:
    """For programs that read code in a way of their own, with the item among their arguments."""
    options = " ".join(word for word in arguments if word.startswith("-"))
    if name in ("-exec", "-execdir") and _ITEM in arguments[0]:
        yield Use.PROGRAM
    elif re.fullmatch(r"[gmn]?awk|g?sed", name):
        *others, last = arguments
        is_file = last == _ITEM and others and not _has_item(others) and others[-1][:1] != "-"
        yield Use.OPTION if is_file else Use.CODE
    elif (
        re.fullmatch(_EVALUATORS, name)
        or (name == "env" and re.search(r"-\w*S|--split", options))
        # `perl -n` runs a file name that ends with a bar, and bash evaluates `a[$(...)]`.
        or (name == "perl" and re.search(r"-\w*[np]", options))
        or (name in ("[[", "[", "test", "printf") and "-v" in arguments)
        or (name == "[[" and re.search(r"-(eq|ne|[lg][te])", options))
    ):
        yield Use.CODE


def _with_xargs_input(words: list[str]) -> list[str]:
    """The words after `xargs` has put the item in."""
    option = re.search(r" (?:-[IJ] ?|-i|--replace=?)(\S*)", " ".join(words))
    if option is None:
        return [*words, _ITEM]
    return [word.replace(option[1] or "{}", _ITEM) for word in words]
