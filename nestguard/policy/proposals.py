"""From the calls of a job's past runs to the narrowest readable tool list that covers them."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nestguard.policy import commands, rules, suggestions
from nestguard.policy.outcomes import UsageError
from nestguard.policy.permissions import STATUS_TOOL, UNGUARDABLE, matching_rule
from nestguard.policy.rules import Rule

# With more rules than this for one folder's entries, the folder is named in their place.
MAX_RULES_PER_FOLDER = 3
MAX_DOMAINS = 10
# The same for one program, and for the home folder and those above it.
MAX_SIMILAR_RULES = 25
# With more lines than this that fit only a rule of their own, tomorrow will bring another.
MAX_EXACT_RULES = 3
MAX_NOTES = 8
MAX_STARTERS = 50
_MAY_START_A_RUN = r"claude|nestguard|\.sh\b|\./"
_HARD_TO_UNDO = r"Bash\((rm|git (-C \S+ )?(clean|push|reset)) "
# nestguard or Claude Code adds these where they are needed.
_NEED_NO_LISTING = (STATUS_TOOL, "StructuredOutput")
# A date, a time or a serial number in a file's name.
_VARYING = r"(?=(?:[-_.:T]?\d){4})\d(?:[-_.:T]?\d)*"


class Proposal(NamedTuple):
    rules: list[str]
    runs: int
    notes: list[str]
    # One sentence on what it is based on.
    summary: str
    # Commands that may have started other runs, with their folders. They may hold secrets.
    starters: list[tuple[str, str]]

    @property
    def note_lines(self) -> list[str]:
        return [f"Note: {note}." for note in self.notes]

    @property
    def as_toml(self) -> str:
        return f"allowed_tools = {json.dumps(self.rules, ensure_ascii=False)}"


class Needs:
    """What the calls of one job need."""

    def __init__(self) -> None:
        self.runs = 0
        self.notes: dict[str, None] = {}
        # Their paths are relative to the folder of the call's own run.
        self._rules: set[str] = set()
        self._needing_bash: dict[str, str] = {}
        self._exact: set[str] = set()
        self._starters: dict[tuple[str, str], None] = {}
        self._folder = ""

    def add_run(self, folder: str) -> None:
        self.runs += 1
        self._folder = self._folder or folder

    def add_call(
        self, tool: str, arguments: Mapping[str, Any], shell_folder: str, folder: str
    ) -> None:
        if tool in UNGUARDABLE:
            self.note(f"nestguard never offers {tool}, which {UNGUARDABLE[tool]}")
        elif tool == "Bash":
            self._add_command(str(arguments.get("command", "")), shell_folder, folder)
        elif tool not in _NEED_NO_LISTING:
            self._rules.update(suggestions.rules_for(tool, arguments, folder, ()))
            if tool == "Monitor":
                self.note("Monitor runs any command, so it needs all of Bash")

    def note(self, text: str) -> None:
        self.notes[text] = None

    def _add_command(self, command: str, shell_folder: str, folder: str) -> None:
        if len(self._starters) < MAX_STARTERS and re.search(_MAY_START_A_RUN, command):
            self._starters[command, shell_folder] = None
        if "push" in command and matching_rule("Bash", {"command": command}, rules.FORCE_PUSH):
            self.note("it has force-pushed, which is denied; deny = [] in [limits] allows that")
        try:
            self._rules.update(suggestions.rules_for_command(command, shell_folder, folder, ()))
        except commands.NeedsAllOfBash as reason:
            exact = commands.exact_rule(command)
            if exact and len(self._exact | {exact}) <= MAX_EXACT_RULES:
                self._exact.add(exact)
            elif str(reason) not in self._needing_bash:
                self._needing_bash[str(reason)] = commands.outline(command)

    def proposal(self, home: str, is_complete: bool) -> Proposal:
        listed = _tidied(self._valid_rules(), self._folder, home)
        narrow = [rule for rule in listed if rule.startswith("Bash(")]
        if self._needing_bash or "Bash" in listed:
            listed = sorted({"Bash", *listed} - {*narrow})
            notes = list(self._notes_on_all_of_bash(narrow))
        else:
            listed = sorted([*listed, *self._exact])
            notes = list(self._notes_on_rules(narrow))
        if any(rule.startswith(("Bash(claude ", "Bash(nestguard ")) for rule in narrow):
            notes.append("it starts other runs, which can have only the tools on this list")
        notes = [*notes, *self.notes][:MAX_NOTES]
        summary = self._summary(listed, is_complete)
        return Proposal(listed, self.runs, notes, summary, list(self._starters))

    def _notes_on_all_of_bash(self, narrow: Sequence[str]) -> Iterator[str]:
        for reason, outline in list(self._needing_bash.items())[:3]:
            yield f"all of Bash is needed for `{outline}`, which has {reason}"
        if narrow:
            more = " and more" if narrow[20:] or self._exact else ""
            yield f"the other commands need only {', '.join(narrow[:20])}{more}"

    def _notes_on_rules(self, narrow: Sequence[str]) -> Iterator[str]:
        if wide := [r for r in narrow if commands.runs_anything(str(Rule.of(r).spec).split())]:
            yield f"{', '.join(wide)} can run any command, much like all of Bash"
        if risky := [rule for rule in narrow if re.match(_HARD_TO_UNDO, rule)]:
            yield f"what {', '.join(risky)} can do is hard to undo; keep only what the job needs"
        for rule in sorted(self._exact):
            yield f"{rule} allows only this exact line; other forms of it need all of Bash"

    def _summary(self, listed: Sequence[str], is_complete: bool) -> str:
        runs = "1 past run" if self.runs == 1 else f"{self.runs} past runs"
        basis = (
            f"The list is based on {runs if is_complete else f'the newest {runs}'} of this prompt"
        )
        return f"{basis}." if listed else f"{basis}, which needed no tool."

    def _valid_rules(self) -> list[str]:
        valid: list[str] = []
        for rule in sorted(self._rules):
            try:
                valid += rules.parse(rule)
            except UsageError:
                self.note(f"a call of {Rule.of(rule).tool[:60]!a} fits no rule, and is left out")
        return valid


def _tidied(listed: Sequence[str], folder: str, home: str) -> list[str]:
    others = {rule for rule in listed if not rule.startswith(("Read(", "Edit("))}
    if sum(rule.startswith("WebFetch(") for rule in others) > MAX_DOMAINS:
        others.add("WebFetch")  # Tomorrow it will follow other links.
    programs = Counter(rule.split()[0] for rule in others if rule.startswith("Bash("))
    widened = {f"{start} *)" for start, count in programs.items() if count > MAX_SIMILAR_RULES}
    paths = [Rule.of(rule) for rule in rules.anchored(sorted({*listed} - others), folder, home)]
    if any(rule.tool == "Read" for rule in paths):
        # One Read rule would put the rest of the folder out of reach.
        paths.append(rules.path_rule("Read", folder, "**"))
    tops = [str(rules.path_rule("Read", top).spec) for top in (folder, home)]
    for tool in ("Edit", "Read"):
        specs = {_for_any_day(str(spec), tops) for each, spec in paths if each == tool}
        others.update(str(Rule(tool, spec)) for spec in _by_folder(specs, tops[1]))
    kept = [suggestions.shortened(rule, folder) for rule in _widest(others | widened)]
    return sorted(rule.replace(f"({tops[1]}/", "(~/", 1) for rule in kept)


def _for_any_day(spec: str, tops: Sequence[str]) -> str:
    top = next((top for top in tops if spec.startswith(f"{top}/")), "")
    # The folders that lead to the working folder do not vary either.
    top = top or "/" + posixpath.commonpath([spec, tops[0]])
    return top + re.sub(_VARYING, "*", spec.removeprefix(top))


def _by_folder(specs: set[str], home: str) -> set[str]:
    """Deepest first, many entries of a folder become the folder."""
    for depth in range(max((spec.count("/") for spec in specs), default=0), 2, -1):
        below = defaultdict(set)
        for spec in specs:
            if len(names := spec.removesuffix("/**").split("/")) > depth:
                below["/".join(names[:depth])].add(spec)
        for folder, entries in below.items():
            holds_home = f"{home}/".startswith(f"{folder}/")
            if len(entries) > (MAX_SIMILAR_RULES if holds_home else MAX_RULES_PER_FOLDER):
                specs -= entries
                specs.add(f"{folder}/**")
    return specs


def _widest(listed: set[str]) -> list[str]:
    """Without the rules that another one covers."""
    kept: list[str] = []
    for rule in sorted(listed, key=lambda each: (len(each.replace("/**", "")), each)):
        if not rules.within(rule, kept):
            kept.append(rule)
    return kept
