"""The `[jobs.NAME]` table for an old agent."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unicodedata import normalize

import tomli_w

from nestguard.claude import arguments, history, login, program
from nestguard.claude.arguments import Flag
from nestguard.config.models import JobTable, validate
from nestguard.config.settings import Limits
from nestguard.jobs.importing import adopting
from nestguard.jobs.importing.agents import TO_DO, Agent, printable
from nestguard.jobs.importing.secrets import HIDDEN, Secrets, is_secret
from nestguard.jobs.scripts.calls import FILE_MARK, Call, is_claude, is_fixed
from nestguard.policy import rules, units
from nestguard.policy.outcomes import Refusal, UsageError
from nestguard.policy.permissions import UNGUARDABLE

# Each table's first comment, by which `job install --replace` finds the old agent.
ORIGIN = "# Imported from "
_OWN_KEYS = {
    "--model": "model",
    "--fallback-model": "fallback_model",
    "--effort": "effort",
    "--max-budget-usd": "max_budget_usd",
}
_LISTS = ("--allowedTools", "--disallowedTools")
# nestguard sets these itself.
_NOT_KEPT = ("CLAUDE_NEST_DEPTH", "PWD")
_ORDER = (
    *("schedule", "when", "cwd", "prompt", "prompt_file", "command", "allowed_tools", "deny"),
    *(*_OWN_KEYS.values(), "level_usd", "timeout", "claude", "claude_args"),
)


class Table:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.notes = list(agent.notes)
        self._values: dict[str, Any] = {"cwd": agent.folder}
        self._env: dict[str, str] = {}
        calls = agent.reading.calls
        self._secrets = Secrets(agent.env, [shlex.join(agent.argv), *agent.argv, agent.stdin or ""])
        if (call := agent.reading.only_call) and self._is_fixed(call):
            self._as_prompt(call)
        else:
            self._as_command()
        self._set_schedule()
        if agent.when:
            self._values["when"] = agent.when
        if agent.timeout:
            self._set("timeout", units.format_seconds(agent.timeout))
        #: The calls whose tools are not all on their list.
        self.unlisted = [call for call in calls if needs_a_list(call)]

    @property
    def name_wanted(self) -> str:
        """From the agent's own name, else from its script, its prompt or its program."""
        reading = self.agent.reading
        scripts = [script.file for script in reading.scripts]
        files = [self._values.get("prompt_file"), *scripts]
        choices = [
            *(os.path.splitext(os.path.basename(file))[0] for file in files if file),
            *(" ".join(self._secrets.hidden(call.prompt).split()[:4]) for call in reading.calls),
            os.path.basename(self.agent.argv[-1].partition(" ")[0]),
        ]
        own = re.sub(r"[@/\s]+", "-", printable(self.agent.own_name)).strip("-")[:80]
        slugs = (
            re.sub(r"\W+", "-", normalize("NFC", each).lower())[:40].strip("-") for each in choices
        )
        return units.parse_label(own or next(filter(None, slugs), "job"))

    @property
    def has_to_do(self) -> bool:
        return any(note.startswith(TO_DO) for note in self._all_notes())

    def _to_do(self, text: str) -> None:
        self.notes.append(TO_DO + text)

    def _set(self, key: str, value: Any) -> None:
        try:
            validate(JobTable, {key: value}, "left out")
        except UsageError as error:
            self._to_do(f"set {key}; {error}.")
        else:
            self._values[key] = value

    def _set_schedule(self) -> None:
        schedule = self.agent.schedule
        if schedule and self.agent.is_disabled:
            self.notes.append(f'It was disabled. To run it again, add: schedule = "{schedule}"')
        elif schedule:
            self._values["schedule"] = schedule

    def _is_fixed(self, call: Call) -> bool:
        """Whether a table can hold the call. A script's secrets stay in use in that script."""
        prompt = call.line.prompt or call.stdin or ""
        words = [word for flag in call.line.flags for word in flag.spelled()]
        texts = [*words, call.folder, *call.env.values()]
        if not FILE_MARK.fullmatch(prompt):
            texts.append(prompt)
        known = [*self.agent.argv, *self.agent.env.values(), self.agent.stdin or ""]
        secrets = Secrets(call.env, [*words, *call.line.values("--mcp-config"), prompt])
        has_new_secret = any(all(each not in text for text in known) for each in secrets.values)
        hidden = self._secrets.hidden("\n".join(texts))
        has_new_secret |= secrets.hidden(hidden) != hidden
        has_one_prompt = len(call.line.words) + bool(call.stdin) == 1 and bool(prompt.strip())
        return has_one_prompt and all(map(is_fixed, texts)) and not has_new_secret

    def _as_prompt(self, call: Call) -> None:
        reading, prompt = self.agent.reading, call.line.prompt or call.stdin or ""
        self._values["cwd"] = call.folder
        if file := FILE_MARK.fullmatch(prompt):
            self._values["prompt_file"] = file[1]
        else:
            self._values["prompt"] = prompt
        others: list[str] = []
        for flag in call.line.flags:
            if key := _OWN_KEYS.get(flag.name):
                value = "".join(flag.values)
                self._set(key, float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else value)
            elif flag.name not in ("--print", *_LISTS) and not _widens(flag):
                others += self._checked(flag)
        if others:
            self._values["claude_args"] = others
        if denied := call.line.values("--disallowedTools"):
            self._values["deny"] = self._rules(denied, deny=True)
        if call.line.has("--allowedTools"):
            self._values["allowed_tools"] = self._rules(call.line.values("--allowedTools"))
        if reading.timeout:
            self._set("timeout", reading.timeout)
        if reading.lock:
            self.notes.append(f"It no longer locks {reading.lock}; a job never overlaps itself.")
        if reading.log:
            self.notes.append(f"Nothing goes to {reading.log} now; use `nestguard logs`.")
        if path := _own_claude(call):
            self._values["claude"] = path
        given = {**self.agent.whole_env, **dict.fromkeys(self.agent.env)}
        self._keep({name: value for name, value in call.env.items() if value != given.get(name)})

    def _checked(self, flag: Flag) -> list[str]:
        try:
            arguments.check(arguments.CommandLine([Flag("--print"), flag], []))
        except Refusal as refusal:
            self._to_do(f"{flag.name} is left out: {refusal}.")
            return []
        if any(value.startswith("-") for value in flag.values):
            return flag.spelled()
        return [flag.name, *flag.values]

    def _rules(self, lists: Sequence[str], *, deny: bool = False) -> list[str]:
        valid = []
        for rule in (rule for text in lists for rule in rules.split(text)):
            try:
                (parsed,) = rules.parse(rule, deny=deny)
                if parsed in UNGUARDABLE and not deny:
                    raise UsageError(f"it {UNGUARDABLE[parsed]}")
                valid.append(parsed)
            except (UsageError, ValueError) as error:
                self._to_do(f"check the tool rule {rule}, which is left out: {error}.")
        return list(dict.fromkeys(valid))

    def _as_command(self) -> None:
        agent, command = self.agent, adopting.adopted(self.agent)
        if command.argv != agent.argv or command.env:
            self.notes.append("Its command or env is adjusted, so that nestguard sees its calls.")
        for problem, fix in command.reading.bypasses:
            self._to_do(f"{problem}; {fix}.")
        argv = list(self._without_secrets(command.argv))
        is_line = len(argv) == 3 and argv[:2] == ["/bin/sh", "-c"]
        self._values["command"] = argv[2] if is_line else argv
        if agent.stdin:
            file = FILE_MARK.fullmatch(agent.stdin)
            source = ["cat", file[1]] if file else ["printf", "%s\\n", agent.stdin]
            self._values["command"] = f"{shlex.join(source)} | {shlex.join(argv)}"
        calls = agent.reading.calls
        if any(call.is_through_nestguard and call.folder != agent.folder for call in calls):
            # A run with the job's label would go back to the job's cwd.
            line = self._values["command"]
            line = line if isinstance(line, str) else shlex.join(line)
            self._values["command"] = f"cd {shlex.quote(self._values.pop('cwd'))} || exit; {line}"
        caps = [cap for call in calls for cap in call.line.values("--max-budget-usd")]
        highest = max((float(cap) for cap in caps if re.fullmatch(r"\d+(\.\d+)?", cap)), default=0)
        usual = [units.to_usd(cap) for cap in Limits().level_usd]
        if highest > usual[0]:
            self._set("level_usd", [highest, *usual[1:]])
        own = next(filter(None, map(_own_claude, calls)), None)
        self._keep({**agent.env, **command.env, **({program.VARIABLE: own} if own else {})})

    def _without_secrets(self, argv: Sequence[str]) -> Iterator[str]:
        """A variable that the command sets to a secret is left to the job's env."""
        for word in argv:
            name, _, value = word.partition("=")
            if re.fullmatch(r"[A-Z_\d]+", name) and " " not in value and is_secret(name, value):
                self._keep({name: value})
                continue
            hidden = self._secrets.hidden(word)
            assignment = rf"""\b([A-Z][A-Z_\d]*)=(["']?){re.escape(HIDDEN)}\2(?=[\s;]|$)"""
            if word != argv[0] and re.fullmatch(r"-\w*c", argv[argv.index(word) - 1]):
                for name, _ in re.findall(assignment, hidden):
                    self._ask_for(name)
                hidden = re.sub(assignment, r'\1="$\1"', hidden)
            yield hidden

    def _keep(self, env: dict[str, str]) -> None:
        for name, value in env.items():
            if is_secret(name, value) or self._secrets.hidden(value) != value:
                self._ask_for(name)
            elif name not in _NOT_KEPT:
                self._env[name] = value

    def _ask_for(self, name: str) -> None:
        fix = f'add env.{name} = "..."'
        if name in (login.API_KEY, login.OAUTH_TOKEN):
            fix = "set token_command to a command that prints it, or the job uses claude's login"
        self._to_do(f"{name} is a secret, so it is not copied; {fix}.")

    def add_tool_list(self, proposal: history.Proposal | None) -> None:
        """A command's list is also the ceiling for those of its calls that have their own."""
        calls, is_command = self.agent.reading.calls, "command" in self._values
        modes = {flag.spelled()[0] for call in calls for flag in call.line.flags if _widens(flag)}
        for mode in sorted(modes):
            self.notes.append(f"{mode} is dropped; allowed_tools takes its place.")
        if proposal is None:
            text = 'No past run was found. List its tools, as in allowed_tools = ["Read", "Edit"].'
            is_plain = not any(call.is_through_nestguard for call in self.unlisted)
            if is_command and is_plain and not modes:
                self.notes.append("No past run was found, so its tools are as for plain claude.")
            else:
                self._to_do(text)
            return
        if any(not call.prompt.strip(history.ANY) for call in self.unlisted):
            self._to_do("check allowed_tools; one call's prompt is known only when it runs.")
        self._allow(calls, proposal.rules)
        self._add_notes([proposal.summary, *proposal.note_lines])

    def add_children(self, calls: Sequence[Call], proposal: history.Proposal | None) -> None:
        """A run that its model starts can have only what the job has."""
        # A model wrote their lists, which may hold secrets from its commands.
        lists = [text for call in calls for text in call.line.values("--allowedTools")]
        self._secrets.values |= Secrets({}, lists).values
        if added := self._allow(calls, proposal.rules if proposal else []):
            self.notes.append(f"The list has {', '.join(added)} for the runs that it starts.")
        if "Bash" in added:
            self._to_do("check that the runs that it starts need all of Bash.")
        self._add_notes(proposal.note_lines if proposal else [])
        for call in filter(needs_a_list, calls):
            if call.is_through_nestguard:
                self._to_do("a run that it starts has no list; set allowed_tools in [levels.2].")

    def _allow(self, calls: Sequence[Call], needed: list[str]) -> list[str]:
        """Adds the calls' own lists, and `needed` for those without. Returns what is new."""
        own, proposed = [], []
        for call in calls:
            lists = call.line.values("--allowedTools")
            own += self._anchored(self._rules(list(filter(is_fixed, lists))), call)
            if not all(map(is_fixed, lists)):
                self._to_do("add to allowed_tools the tools that its script chooses as it runs.")
        for call in filter(needs_a_list, calls):
            proposed += self._anchored(needed, call)
        proposed = [rule for rule in proposed if not rules.within(rule, own)]
        secrets = Secrets({}, proposed)
        hidden = (self._secrets.hidden(secrets.hidden(rule)) for rule in proposed)
        wanted = dict.fromkeys([*own, *(rule.replace(HIDDEN, "*") for rule in hidden)])
        listed = self._values.setdefault("allowed_tools", [])
        added = [rule for rule in wanted if not rules.within(rule, listed)]
        listed += added
        return added

    def _add_notes(self, notes: Sequence[str]) -> None:
        self.notes += [Secrets({}, [note]).hidden(note) for note in notes]

    def _anchored(self, listed: list[str], call: Call) -> list[str]:
        """A table's paths start in its cwd, and a script may change to another folder."""
        if call.folder == self._values.get("cwd"):
            return listed
        folder = os.path.realpath(call.folder) if is_fixed(call.folder) else "/unknown"
        anchored = rules.anchored(listed, folder, self.agent.whole_env["HOME"])
        if is_fixed(call.folder) or anchored == listed:
            return anchored
        self._to_do("write the paths in allowed_tools from the root, as in Edit(//srv/notes/**).")
        return listed

    def _shown(self) -> dict[str, Any]:
        values = {key: self._values[key] for key in _ORDER if key in self._values}
        return {key: _mapped(value, self._secrets.hidden) for key, value in values.items()}

    def _all_notes(self) -> Iterator[str]:
        yield from dict.fromkeys(self.notes)
        for key, value in self._shown().items():
            if HIDDEN in str(value):
                yield f"{TO_DO}{key} held a secret, which is not copied; replace {HIDDEN} in it."

    def text(self, name: str) -> str:
        lines = [f"[jobs.{_key(name)}]", f"{ORIGIN}{self.agent.identity}"]
        notes = [f"See {self.agent.place}.", *self._all_notes()]
        lines += [f"# {printable(self._secrets.hidden(note))}" for note in notes]
        lines += [_assignment(key, value) for key, value in self._shown().items()]
        lines += [f"env.{_assignment(key, value)}" for key, value in self._env.items()]
        return "\n".join(lines) + "\n"


def _widens(flag: Flag) -> bool:
    return flag.is_bypass or flag == arguments.ACCEPT_EDITS


def needs_a_list(call: Call) -> bool:
    return not call.line.has("--allowedTools", "--tools") or any(map(_widens, call.line.flags))


def _own_claude(call: Call) -> str | None:
    """The claude that it starts, where nestguard would find another one or none."""
    path = os.path.join(call.folder, call.program) if "/" in call.program else call.program
    found = is_fixed(path) and is_claude(path) and shutil.which(path, path=call.env.get("PATH"))
    if not found:
        return None
    try:
        return None if os.path.samefile(found, program.locate()) else found
    except Refusal:
        return found


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _assignment(key: str, value: Any) -> str:
    if isinstance(value, list):
        items = [tomli_w.dumps({"x": each}).removeprefix("x = ").rstrip("\n") for each in value]
        if len(line := f"{key} = [{', '.join(items)}]") <= 100:
            return line
    # On several lines, a carriage return would be lost.
    is_multiline = isinstance(value, str) and "\r" not in value
    return tomli_w.dumps({key: value}, multiline_strings=is_multiline).rstrip("\n")
