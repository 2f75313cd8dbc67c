"""Expanding a shell's words, as far as that can be done without running anything."""

from __future__ import annotations

import abc
import os
import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from nestguard.claude.history import ANY
from nestguard.jobs.scripts.calls import MAX_FILE_BYTES, Reading, is_claude

MAX_WORDS = 1000
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_PARAMETER = re.compile(r"(?s)\$\{?(\w+|[@*])(?:\[([@*0])\])?(.*?)\}?")


def parse(text: str) -> Node:
    # The grammar's scanner can crash on a character beyond ASCII, so it sees only their numbers.
    plain = re.sub("[^\x02-\x7f]", lambda found: f"\x01{ord(found[0]):x}\x01", text)
    return Parser(Language(tree_sitter_bash.language())).parse(plain.encode()).root_node


def source(node: Node | None) -> str:
    return between(node, node.start_byte, node.end_byte) if node else ""


def between(node: Node, start: int, end: int) -> str:
    """A part of its source, by positions in the whole text."""
    plain = (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()
    return re.sub(
        "\x01((?:10)?[0-9a-f]{4}|[0-9a-f]{1,5})\x01", lambda found: chr(int(found[1], 16)), plain
    )


def with_escapes(text: str) -> str:
    """With the escapes of C, such as `\\n`, replaced."""
    named = {"n": "\n", "t": "\t", "s": " ", "\\": "\\", '"': '"', "'": "'"}

    def replaced(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else named.get(found[1], found[0])

    return re.sub(r"\\(x[0-7][0-9a-fA-F]|.)", replaced, text)


def _unescaped(text: str, special: str) -> str:
    return re.sub(rf"(?s)\\(?:\n|({special}))", lambda found: found[1] or "", text)


class Expander(abc.ABC):
    reading: Reading
    #: Each is an array. "@" holds the arguments, and "0" the script's name.
    variables: dict[str, list[str]]
    #: Those that the scripts have set.
    assigned: set[str]

    @abc.abstractmethod
    def output_of(self, substitution: Node) -> str: ...

    def text(self, node: Node | None) -> str:
        """Where the shell splits nothing, as in an assignment."""
        if node is None:
            return ""
        text = " ".join(self._values(node))
        return text if len(text) <= MAX_FILE_BYTES else ANY

    def words(self, node: Node) -> list[str]:
        if node.type == "array":
            return [word for each in node.named_children for word in self.words(each)][:MAX_WORDS]
        if node.type in _EXPANSIONS:
            return self.text(node).split()[:MAX_WORDS]
        if node.type == "word" and re.search(r"(?<!\\)[*?]", source(node)):
            self.reading.does_more = True  # It may match files.
        return self._values(node)

    def document(self, body: Node | None, delimiter: str) -> str:
        if body is None or re.search(r"""['"\\]""", delimiter):
            return source(body)
        text = self._interpolated(body, body.start_byte, body.end_byte, r"[$`\\]")
        return re.sub("`[^`]*`", ANY, text) if re.search(r"(?<!\\)`", source(body)) else text

    def _values(self, node: Node) -> list[str]:
        text, inner = source(node), node.named_children
        match node.type:
            case "comment":
                return []
            case "word" | "number" | "variable_name":
                home = "".join(self.variables.get("HOME", [ANY]))
                return [_unescaped(re.sub(r"(^|(?<=:))~(?=/|$)", lambda _: home, text), ".")]
            case "raw_string":
                return [text[1:-1]]
            case "ansi_c_string":
                return [with_escapes(text[2:-1])]
            case "string" if len(inner) == 1 and re.match(r'"\$\{?(\w+\[)?@.*[@}]"$|"\$@"', text):
                return self._values(inner[0])
            case "string":
                return [
                    self._interpolated(node, node.start_byte + 1, node.end_byte - 1, r'[$`\\"]')
                ]
            case "concatenation" | "command_name":
                parts = [self._values(each) for each in inner]
                return parts[0] if len(parts) == 1 else ["".join(map(" ".join, parts))]
            case "simple_expansion" | "expansion":
                return self._parameter(node)
            case "command_substitution":
                return [self.output_of(node).rstrip("\n")]
        self.output_of(node)
        return [ANY]

    def _interpolated(self, node: Node, start: int, end: int, special: str) -> str:
        parts = []

        def literal(until: int) -> str:
            return _unescaped(between(node, start, until), special)

        for child in node.named_children:
            if child.type in _EXPANSIONS:
                # The parser counts the blanks before an expansion as a part of it.
                at = child.end_byte - len((child.text or b"").lstrip())
                parts += [literal(at), self.text(child)]
                start = child.end_byte
        return "".join([*parts, literal(end)])

    def _parameter(self, node: Node) -> list[str]:
        found = _PARAMETER.fullmatch(source(node).lstrip())
        if found is None:
            return [ANY]
        name, _, change = found.groups()
        values = self.variables.get(name.replace("*", "@"))
        if name.isdecimal() and name != "0":
            values = self.variables["@"][int(name) - 1 : int(name)]
        if re.match(r":?[-=]", change) and not any(values or ()):
            values = ["".join(self.text(each) for each in node.named_children[1:])]
            if change.startswith((":=", "=")):
                self.variables[name] = values
        if values is None:
            # Such as CLAUDE_BIN, from a file that cannot be read.
            is_program = re.fullmatch(r"CLAUDE(_(BIN|CLI|CMD|PATH))?", name)
            self.reading.does_more = True
            return ["claude" if is_program else ANY]
        if name.isupper() and name not in self.assigned and is_claude("".join(values)):
            self.reading.claude_variables.add(name)
        if not change or re.match(r":?[-=?]", change):
            return values
        return self._changed(name, values, change)

    def _changed(self, name: str, values: list[str], change: str) -> list[str]:
        if name == "@" and re.fullmatch(r":[1-9]", change):
            return values[int(change[1:]) - 1 :]
        if change in ("%/*", ":h", ":a:h", ":A:h"):
            return [os.path.dirname(value) for value in values]
        if found := re.fullmatch(r"/#\$(\w+)/(\w+)", change):
            old = "".join(self.variables.get(found[1], [ANY]))
            return [found[2] if value == old else value for value in values]
        return [ANY]
