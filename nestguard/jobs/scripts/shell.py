"""Follows a command through its launchers, scripts and functions, down to each `claude` call.

Every branch and loop is taken once, unless it chooses among scripts or by an argument. What only a
run could tell becomes `ANY`.
"""

from __future__ import annotations

import copy
import glob
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from tree_sitter import Node

from nestguard.claude import arguments, program
from nestguard.claude.history import ANY
from nestguard.jobs.scripts import programs
from nestguard.jobs.scripts.calls import (
    Bypass,
    Call,
    Reading,
    Script,
    content_of,
    is_claude,
    is_fixed,
    small_text,
)
from nestguard.jobs.scripts.words import Expander, between, parse, source
from nestguard.supervisor import FUNCTIONS_VARIABLE

MAX_COMMANDS = 20_000
MAX_DEPTH = 12
MAX_LOOP_ITEMS = 50
SHELLS = ("sh", "dash", "bash", "zsh")
_PROFILES = {"bash": (".bash_profile", ".bash_login", ".profile"), "zsh": (".zprofile",)}
# They only start the command that follows their options.
_LAUNCHERS = r"caffeinate|command|env|exec|flock|g?timeout|nice|nohup|time"
_LAUNCHER_OPTION = r"(?s)-.*|\w+=.*|[\d.]+[smhd]?|(SIG)?(TERM|KILL|INT)"
# They may start one of their arguments.
_RUNNERS = (
    r"python[\d.]*|node|bunx?|deno|npx|tsx|ruby|perl|uvx?|poetry|pipenv|conda|direnv|op|doppler|"
    r"mise|asdf|sudo|xargs|parallel|find|chronic|stdbuf|ionice|setsid|script|arch|lockf|"
    r"systemd-(cat|inhibit|run)"
)
_SCRIPT_NAMES = (".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".ts", ".rb", ".pl")
_ADDS = r'PATH="?\$\{?PATH\b'
_CALL = r"(?m)^[^#\n]*?(?<![\w/.~-])((?:[\w/.~-]*/)?claude) (?:.* )?(?:-p|--print)\b"
_SEQUENCES = ("program", "compound_statement", "variable_assignments")


def read(
    argv: Sequence[str], folder: str, env: Mapping[str, str], stdin: str | None = None
) -> Reading:
    shell = _Shell(folder, env)
    try:
        shell.start(list(argv), stdin)
    except RecursionError:
        shell.reading.does_more = True
    return shell.reading


class _Shell(Expander):
    """A process. Methods that stand for a command return what it prints."""

    def __init__(self, folder: str, env: Mapping[str, str]) -> None:
        self.reading = Reading()
        self.variables = {"@": [], "PWD": [folder], **{name: [env[name]] for name in env}}
        self.assigned = set()
        self._exported = set(env)
        self._functions: dict[str, tuple[Node, str]] = {}
        self._name = ""
        # Empty in the command itself.
        self._file = ""
        self._line = 0
        self._depth = 0
        self._count = itertools.count()
        self._is_captured = self._exports_all = False
        self._label: str | None = None
        # Where PATH was set in a shell that has no trap to keep nestguard first on it.
        self._path_place: str | None = None

    @property
    def _folder(self) -> str:
        return self.variables["PWD"][0]

    @property
    def _place(self) -> str:
        return f"{self._file}, line {self._line}," if self._file else "its command"

    @property
    def _env(self) -> dict[str, str]:
        return {k: " ".join(v) for k, v in self.variables.items() if k in self._exported}

    def _path(self, word: str) -> str:
        path = os.path.join(self._folder, word)
        return ANY if ANY in path else os.path.normpath(path)

    def _fork(self, *, captured: bool = False) -> _Shell:
        child = copy.copy(self)
        child.variables, child._functions = dict(self.variables), dict(self._functions)
        child.assigned, child._exported = set(self.assigned), set(self._exported)
        child._is_captured = self._is_captured or captured
        return child

    def _unknown(self) -> str:
        self.reading.does_more = True
        return ANY

    def output_of(self, substitution: Node) -> str:
        child, inner = self._fork(captured=True), substitution.named_children
        if [node.type for node in inner] == ["file_redirect"]:
            return child._redirected(inner, None)[0] or ANY
        return "".join(child._visit(node, None) for node in inner)

    def _run_text(self, text: str, stdin: str | None) -> str:
        root = parse(text)
        before = len(self.reading.calls)
        output = self._run_in(self._file, root, stdin)
        if not root.has_error:
            return output
        # Syntax that only zsh has can hide a call from the parser.
        if len(self.reading.calls) == before and (found := re.search(_CALL, text)):
            self._line = text.count("\n", 0, found.start(1)) + 1
            self._claude([found[1], "-p", ANY], None, None)
        return self._unknown()

    def _run_in(self, file: str, node: Node, stdin: str | None) -> str:
        if self._depth >= MAX_DEPTH:
            return self._unknown()
        before, self._file, self._depth = (self._file, self._depth), file, self._depth + 1
        output = self._visit(node, stdin)
        self._file, self._depth = before
        return output

    def _visit(self, node: Node, stdin: str | None, redirects: Sequence[Node] = ()) -> str:
        """The parser gives the `redirects` of a list's last command to the whole list."""
        inner = [each for each in node.named_children if each.type != "comment"]
        if next(self._count) > MAX_COMMANDS:
            return self._unknown()
        self._line = node.start_point[0] + 1
        match node.type:
            case "command":
                return self._command(node, stdin, redirects)
            case "redirected_statement" if body := node.child_by_field_name("body"):
                return self._with_redirects(body, stdin, [*inner[1:], *redirects])
            case "pipeline":
                for each in inner[:-1]:
                    stdin = self._fork(captured=True)._visit(each, stdin)
                return self._fork()._visit(inner[-1], stdin, redirects)
            case "list":
                output = self._visit(inner[0], stdin)
                if node.children[1].type == "&&":
                    return output + self._visit(inner[-1], stdin, redirects)
                if not re.fullmatch(r"exit( [1-9]\d*)?", source(inner[-1])):
                    self._unknown()
                    self._fork()._visit(inner[-1], stdin, redirects)
                return output
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                for each in inner:
                    name = (
                        self._assign(each) if each.type == "variable_assignment" else source(each)
                    )
                    if node.children[0].type == "export":
                        self._exported.add(name)
            case "function_definition":
                self._functions[source(inner[0])] = (inner[1], self._file)
            case "unset_command":
                self._unknown()  # A table cannot take a variable away.
                for name in {*map(source, inner)} - {"PWD"}:
                    self.variables.pop(name, None)
            case "command_substitution":
                return self.output_of(node)
            case "for_statement":
                self._loop(node, stdin)
                return self._unknown()
            case "case_statement" if branch := self._chosen_branch(node):
                return self._visit(branch, stdin)
            case "comment":
                pass
            case _:
                if node.type not in _SEQUENCES or redirects or "&" in map(source, node.children):
                    self._unknown()
                shell = self._fork() if node.type == "subshell" else self
                return "".join(shell._visit(each, stdin) for each in inner)
        return ""

    def _loop(self, node: Node, stdin: str | None) -> None:
        name, body = source(node.child_by_field_name("variable")), node.children[-1]
        words = [word for each in node.children_by_field_name("value") for word in self.words(each)]
        self.variables[name], before = [ANY], len(self.reading.calls)
        for word in filter(is_claude, words):
            self._set(name, [word])
        self._visit(body, stdin)
        if len(self.reading.calls) > before or not any(s in source(node) for s in _SCRIPT_NAMES):
            return
        # It may start one script for each item.
        items: list[str] = []
        for word in filter(is_fixed, words):
            items += sorted(glob.glob(word, root_dir=self._folder.replace(ANY, "?"))) or [word]
        for item in items[:MAX_LOOP_ITEMS]:
            self.variables[name] = [item]
            self._visit(body, stdin)

    def _chosen_branch(self, node: Node) -> Node | None:
        """Of a `case` on an argument. One with `shift` reads options, and sees several."""
        value = self.text(node.child_by_field_name("value"))
        if value not in self.variables["@"] or not is_fixed(value):
            return None
        if re.search("shift|;&", source(node)):
            return None
        for branch in node.named_children[1:]:
            for pattern in map(source, branch.children_by_field_name("value")):
                if "$" in pattern:
                    return None
                if fnmatchcase(value, pattern.strip("\"'")):
                    return branch
        return None

    def _with_redirects(self, body: Node, stdin: str | None, redirects: Sequence[Node]) -> str:
        """What follows a here-document's start on its line is parsed as a part of it."""
        parts = [part for each in redirects for part in each.named_children]
        pipes = [part for part in parts if part.type == "pipeline"]
        output = (self._fork(captured=True) if pipes else self)._visit(body, stdin, redirects)
        for pipe in pipes:
            output = self._visit(pipe, output)
        for each in redirects:
            if after := each.child_by_field_name("right"):
                output = self._unknown() + self._visit(after, None)
        return output

    def _redirected(
        self, redirects: Sequence[Node], stdin: str | None
    ) -> tuple[str | None, list[Node]]:
        """The command's stdin, and those of its arguments that stand after a redirection."""
        late: list[Node] = []
        for node in redirects:
            parts = {each.type: each for each in node.children}
            if node.type == "heredoc_redirect":
                stdin = self.document(parts.get("heredoc_body"), source(parts.get("heredoc_start")))
                if "<<-" in parts:
                    stdin = re.sub(r"(?m)^\t+", "", stdin)
                stdin, more = self._redirected(node.children_by_field_name("redirect"), stdin)
                late += [*node.children_by_field_name("argument"), *more]
            elif node.type == "herestring_redirect":
                stdin = self.text(node.named_children[-1])
            elif targets := node.children_by_field_name("destination"):
                target, late = self.text(targets[0]), [*late, *targets[1:]]
                if "<" in parts:
                    stdin = None if target == os.devnull else content_of(self._path(target))
                elif (
                    ">>" in parts
                    and not self._file
                    and target.endswith(".log")
                    and is_fixed(target)
                ):
                    self.reading.log = self._path(target)
                elif target != os.devnull and ">&" not in parts:
                    self._unknown()
        return stdin, late

    def _assign(self, node: Node) -> str:
        name, value = source(node.children[0]), node.child_by_field_name("value")
        values = self.words(value) if value and value.type == "array" else [self.text(value)]
        if node.children[1].type == "+=":
            old = self.variables.get(name, [])
            is_array = value is not None and value.type == "array"
            values = [*old, *values] if is_array else ["".join([*old, *values])]
        if name == "PATH" and self._name in ("sh", "dash") and not re.match(_ADDS, source(node)):
            self._path_place = self._place
        self._set(name, values)
        return name

    def _set(self, name: str, values: list[str]) -> None:
        if is_claude(text := " ".join(values)):
            self.reading.claude_paths.setdefault(text, self._place)
            old = " ".join(self.variables.get(name, ()))
            # A script that tries several places for claude ends up with the one that exists.
            if "/" in text and is_claude(old) and os.path.isfile(old) and not os.path.isfile(text):
                return
        self.variables[name] = values or [""]
        self.assigned.add(name)
        if self._exports_all:
            self._exported.add(name)

    def _command(self, node: Node, stdin: str | None, redirects: Sequence[Node]) -> str:
        own = node.children_by_field_name("redirect")
        assignments: list[Node] = []
        for each, following in itertools.pairwise(node.children):
            if each.type == "variable_assignment":
                assignments.append(each)
                # The parser joins a line of several assignments to the command below it.
                if re.search(r"(?<!\\)\n", between(node, each.end_byte, following.start_byte)):
                    while assignments:
                        self._assign(assignments.pop(0))
        stdin, late = self._redirected([*own, *redirects], stdin)
        words: list[str] = []
        for each in [
            *node.children_by_field_name("name"),
            *node.children_by_field_name("argument"),
        ]:
            words += self._spelled(each.named_children[0] if each.type == "command_name" else each)
        words += [word for each in late for word in self._spelled(each)]
        # `IFS= read` must still set its variables here.
        shell = self._fork() if assignments and words[:1] != ["read"] else self
        shell._exported.update([shell._assign(each) for each in assignments])
        if not words:
            return ""
        if words[0].endswith(ANY) and re.search(
            "(?i)claude", source(node.child_by_field_name("name"))
        ):
            self._unknown()  # As in "$(find_claude)" -p.
            words[0] = next(filter(os.path.isfile, self.reading.claude_paths), "claude")
        if words[0] == "claude_run" and len(words) > 1:
            return shell._fork()._claude_run(words, stdin)
        if words[0] in self._functions:
            return shell._function(words, stdin)
        return shell._builtin(words, stdin)

    def _spelled(self, node: Node) -> list[str]:
        words = self.words(node)
        if not self._file and len(words) == 1:
            self.reading.spellings[words[0]] = source(node)
        return words

    def _function(self, words: list[str], stdin: str | None) -> str:
        body, file = self._functions[words[0]]
        outer, self.variables["@"] = self.variables["@"], words[1:]
        output = self._run_in(file, body, stdin)
        self.variables["@"] = outer
        return output

    def _claude_run(self, words: list[str], stdin: str | None) -> str:
        """A wrapper that does not call claude itself is taken for nestguard's."""
        self._label, before = words[1], len(self.reading.calls)
        if words[0] in self._functions:
            self._function(words, stdin)
        if len(self.reading.calls) == before:
            self._nestguard(["run", "--label", words[1], "--", *words[2:]], stdin)
        return ANY

    def _builtin(self, words: list[str], stdin: str | None) -> str:
        operands = [word for word in words[1:] if not word.startswith("-")]
        match words[0], operands:
            case "cd", [folder]:
                self.variables["PWD"] = [self._path(folder)]
            case "set", _ if "--" not in words:
                if "-a" in words or "+a" in words:
                    self._exports_all = "-a" in words
            case "shift", _:
                count = int(operands[0]) if operands and operands[0].isdecimal() else 1
                self.variables["@"] = self.variables["@"][count:]
            case "read", [*_, name] if name != "PWD":
                self._unknown()
                self.variables[name] = [(stdin or ANY).strip() if "-d" in words else ANY]
            case "source" | ".", [file, *_]:
                return self._include(self._path(file), stdin)
            case "eval", _:
                return self._run_text(" ".join(words[1:]), stdin)
            case _:
                printed = self._printed(words, operands, stdin) if self._is_captured else None
                return self._fork().start(words, stdin) if printed is None else printed
        return ""

    def _printed(self, words: list[str], operands: list[str], stdin: str | None) -> str | None:
        """For the commands that only print."""
        match os.path.basename(words[0]), operands:
            case "cat", files if files == words[1:]:
                return "".join(content_of(self._path(file)) for file in files) or stdin or ANY
            case "echo", texts if texts == words[1:] and "\\" not in "".join(texts):
                return " ".join(texts) + "\n"
            case "printf", ["%s" | "%s\\n", text]:
                return text
            case "pwd", []:
                return self._folder
            case "dirname", [path]:
                return os.path.dirname(path) or "."
            case "realpath" | "readlink", [path] if is_fixed(path := self._path(path)):
                return os.path.realpath(path)
            case "which" | "command" | "type", ["claude"]:
                return "claude"
        return None

    def _include(self, path: str, stdin: str | None) -> str:
        """A file of variables stays in use: it may change, and it often holds secrets."""
        before = self._env
        output = self._source(path, stdin)
        if any(name != "PATH" for name, _ in self._env.items() - before.items()):
            self._unknown()
        return output

    def _source(self, path: str, stdin: str | None) -> str:
        if (text := small_text(path)) is None:
            return self._unknown()
        before = self._file, self.variables.get("BASH_SOURCE", [ANY])
        self._file, self.variables["BASH_SOURCE"] = path, [path]
        output = self._run_text(text, stdin)
        self._file, self.variables["BASH_SOURCE"] = before
        return output

    def start(self, words: list[str], stdin: str | None, launcher: str | None = None) -> str:
        """As a new process, which this object becomes."""
        name = os.path.basename(words[0])
        if is_claude(words[0]):
            return self._claude(words, stdin, launcher)
        if name in SHELLS:
            return self._shell(words, stdin, names_shell=True)
        if re.fullmatch(_LAUNCHERS, name) and words[:2] != ["command", "-v"]:
            inner = self._launched(name, words[1:])
            return self.start(inner, stdin, launcher or words[0]) if inner else self._unknown()
        if name == "nestguard" or (name.startswith("python") and "nestguard" in words[1:4]):
            return self._nestguard(words[1:] if name == "nestguard" else words[3:], stdin)
        if re.fullmatch(_RUNNERS, name):
            return self._runner(words, stdin)
        return self._script(words, stdin)

    def _launched(self, name: str, words: list[str]) -> list[str]:
        """The command that a launcher starts."""
        options = list(itertools.takewhile(re.compile(_LAUNCHER_OPTION).fullmatch, words))
        words = words[len(options) :]
        if name == "env":
            for option in options:
                variable, equals, value = option.partition("=")
                if equals and not option.startswith("-"):
                    if variable == "PATH" and not value.startswith(self._env.get("PATH", ANY)):
                        self._path_place = self._place
                    self._set(variable, [value])
                    self._exported.add(variable)
                else:
                    self._unknown()
            if options[-1:] == ["-u"] and words:
                return self._launched(name, words[1:])
        elif name.endswith("timeout"):
            if words and ANY in words[0] and not is_claude(words[0]):
                self._unknown()
                return words[1:]
            self.reading.timeout = options[-1] if options else None
        elif name == "flock" and words:
            self.reading.lock, words = words[0], words[1:]
            if words[:1] == ["-c"]:
                return ["/bin/sh", *words]
        return words

    def _runner(self, words: list[str], stdin: str | None) -> str:
        for at, word in enumerate(words[1:], 1):
            is_script = word.endswith(_SCRIPT_NAMES) and os.path.isfile(self._path(word))
            if is_claude(word) or word.removeprefix("/bin/") in SHELLS or is_script:
                if not (is_claude(word) and os.path.basename(words[0]) in ("node", "npx", "bunx")):
                    self._unknown()
                inner = [self._path(word) if is_script else word, *words[at + 1 :]]
                return self.start(inner, stdin, words[0])
        return self._unknown()

    def _script(self, words: list[str], stdin: str | None) -> str:
        path = self._path(words[0])
        if "/" not in words[0]:
            path = shutil.which(words[0], path=self._env.get("PATH", "")) or ""
        # The system's own scripts do not call claude.
        text = None if path.startswith(("/bin/", "/usr/bin/")) else small_text(path)
        if text is None:
            return self._unknown()
        first = text.partition("\n")[0]
        shell = first[2:].split() if first.startswith("#!") else []
        shell = shell[1:] if shell and shell[0].endswith("/env") else shell
        if not shell and not path.endswith(_SCRIPT_NAMES[3:]):
            shell = ["/bin/sh"]
        if shell and os.path.basename(shell[0]) in SHELLS:
            return self._shell([*shell, *words], stdin, names_shell=False, path=path)
        self.reading.calls += programs.calls_in(path, text, self._folder, self._env)
        return self._unknown()

    def _shell(self, words: list[str], stdin: str | None, names_shell: bool, path: str = "") -> str:
        at = 1
        while at < len(words) and words[at].startswith("-"):
            at += 2 if re.fullmatch(r"-\w*[oO]", words[at]) else 1
        if at >= len(words):
            return self._unknown()
        letters = "".join(w[1:] for w in words[1:at] if re.fullmatch(r"-\w+", w))
        self._name, self._functions = os.path.basename(words[0]), {}
        self.variables = {k: v for k, v in self.variables.items() if k in {*self._exported, "PWD"}}
        self.variables["@"] = []
        if self._name in ("bash", "zsh"):
            self._path_place = None
            self._run_text(self._env.get(FUNCTIONS_VARIABLE, ""), None)
        self._start_up("l" in letters or "--login" in words[1:at], "i" in letters)
        if "c" in letters:
            self.variables["0"], self.variables["@"] = words[at + 1 : at + 2], words[at + 2 :]
            return self._run_text(words[at], stdin)
        path = path or self._path(words[at])
        if not self._file:
            self.reading.scripts.append(Script(words[at], path, words[:at], names_shell))
        self.variables["0"], self.variables["@"] = [words[at]], words[at + 1 :]
        return self._source(path, stdin)

    def _start_up(self, is_login: bool, is_interactive: bool) -> None:
        """The owner's files that a shell reads first."""
        choices: list[Sequence[str]] = [(".zshenv",)] if self._name == "zsh" else []
        if is_login:
            choices.append(_PROFILES.get(self._name, (".profile",)))
        if is_interactive:
            choices.append((f".{self._name}rc",))
        for names in choices:
            paths = (os.path.join(self._env.get("HOME", "/"), name) for name in names)
            if path := next(filter(os.path.isfile, paths), None):
                self._include(path, None)

    def _nestguard(self, words: list[str], stdin: str | None) -> str:
        own = list(itertools.takewhile(lambda word: word != "--", words))
        after = words[len(own) + 1 :]
        if "job" in own and "run" in own:
            self.reading.jobs.append(words[-1])
        elif "exec" in own and after:
            self.start(after, stdin)
        elif "run" in own or "map" in own:
            options = arguments.parse(own)
            tools = [f"--allowedTools={each}" for each in options.values("--allowedTools")]
            call = Call("claude", arguments.parse([*tools, *after]), stdin, self._folder, self._env)
            label = options.last("--label")
            self.reading.calls.append(call._replace(label=label, is_through_nestguard=True))
        return self._unknown()

    def _claude(self, words: list[str], stdin: str | None, launcher: str | None) -> str:
        line = arguments.parse(words[1:], lacks_prompt=not stdin)
        is_asked = line.has("--print") or stdin or " " in (line.prompt or "")
        if line.spends_nothing or not is_asked:
            return self._unknown()
        bypass = None
        if "/" in words[0]:
            place = self.reading.claude_paths.get(words[0], self._place)
            bypass = Bypass.by_path(place, words[0])
        elif self._path_place:
            problem = f"{self._path_place} sets PATH in sh, so its claude call may be stopped"
            bypass = Bypass(problem, program.adoption_hint("claude"))
        call = Call(words[0], line, stdin, self._folder, self._env, bypass, self._label, launcher)
        self.reading.calls.append(call)
        return self._unknown() if self._is_captured else ANY
