"""The calls in a script that is not for a shell. Only of Python are the arguments read."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

from nestguard.claude import arguments, program
from nestguard.claude.history import ANY
from nestguard.jobs.scripts.calls import Bypass, Call, is_claude

_SDK = r"""^\s*(from|import) claude_(agent|code)_sdk\b|["']@anthropic-ai/claude-agent-sdk["']"""
_SDK_FLAGS = {"allowed_tools": "--allowedTools", "permission_mode": "--permission-mode"}
# In a text, as in exec("claude -p ...") or spawn("claude", ["-p"]).
_CALL = r"""["'`]((?:[\w~./@+-]*/)?claude)(?:["'],\s*\[?["']|\s+)(?:-p|--print)\b"""


def calls_in(path: str, text: str, folder: str, env: dict[str, str]) -> Iterator[Call]:
    python = _Python(text)
    commands = dict(python.commands())
    for number, line in enumerate(text.splitlines(), 1):
        place = f"{path}, line {number},"
        if number not in commands and (found := re.search(_CALL, line.partition("#")[0])):
            commands[number] = [found[1], "-p", ANY]
        if words := commands.get(number):
            bypass = Bypass.by_path(place, words[0]) if "/" in words[0] else None
            yield Call(words[0], arguments.parse(words[1:]), None, folder, env, bypass)
        elif re.search(_SDK, line):
            problem = f"{place} uses the Agent SDK's own claude, which would be stopped"
            is_adopted = re.search("cli_path|pathToClaudeCodeExecutable", text)
            bypass = None if is_adopted else Bypass(problem, program.SDK_HINT)
            for words in python.queries():
                yield Call("claude", arguments.parse(words), None, folder, env, bypass)


class _Python:
    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._nodes = list(ast.walk(ast.parse(text)))
        except (SyntaxError, ValueError):
            self._nodes = []
        self._constants: dict[str, str] = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name):
                is_set_twice = name.id in self._constants
                self._constants[name.id] = ANY if is_set_twice else self._text(node.value)

    def _text(self, node: ast.AST) -> str:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id=name):
                return self._constants.get(name, ANY)
            case ast.JoinedStr(values=parts):
                return "".join(map(self._text, parts))
            case ast.FormattedValue(value=value):
                return self._text(value)
            case ast.List(elts=items):
                return ",".join(map(self._text, items))
            case ast.Call(func=ast.Attribute(attr="which" | "expanduser"), args=[name]):
                return self._text(name)
        return ANY

    def commands(self) -> Iterator[tuple[int, list[str]]]:
        """The lists that start claude, by line."""
        for node in self._nodes:
            if isinstance(node, ast.List | ast.Tuple) and node.elts:
                words = [self._text(each) for each in node.elts]
                if is_claude(words[0]) and {"-p", "--print"} & {*words}:
                    yield node.lineno, words

    def queries(self) -> list[list[str]]:
        """The command line that the SDK would make for each prompt."""
        flags, prompts = ["-p"], []
        for node in self._nodes:
            match node:
                case ast.keyword(arg="prompt", value=value):
                    prompts.append(self._text(value))
                case ast.Call(func=ast.Attribute(attr="query"), args=[value]):
                    prompts.append(self._text(value))
                case ast.keyword(arg=str(name), value=value) if name in _SDK_FLAGS:
                    flags.append(f"{_SDK_FLAGS[name]}={self._text(value)}")
        return [[*flags, "--", prompt] for prompt in prompts or [ANY]]
