"""Claude Code's tool rules, such as `Bash(git *)`: reading them, and comparing them."""

import difflib
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nestguard.policy import shell
from nestguard.policy.outcomes import UsageError

MAX_RULES = 2000
MAX_RULE_CHARS = 1000

# Some exist only with certain logins, models, plugins or systems.
TOOLS = {
    *("Agent", "Artifact", "AskUserQuestion", "Bash", "CronCreate", "CronDelete", "CronList"),
    *("Edit", "EnterPlanMode", "EnterWorktree", "ExitPlanMode", "ExitWorktree", "Glob", "Grep"),
    *("LSP", "ListAgents", "ListMcpResourcesTool", "Monitor", "NotebookEdit", "PowerShell"),
    *("PushNotification", "Read", "ReadMcpResourceDirTool", "ReadMcpResourceTool"),
    *("RemoteTrigger", "ReportFindings", "ScheduleWakeup", "SendMessage", "SendUserFile"),
    *("SendUserMessage", "Skill", "StructuredOutput", "Task", "TaskCreate", "TaskGet", "TaskList"),
    *("TaskOutput", "TaskStop", "TaskUpdate", "TodoWrite", "ToolSearch", "WaitForMcpServers"),
    *("WebFetch", "WebSearch", "Workflow", "Write"),
}
# Older scripts still list these. They allow nothing.
_FORMER_TOOLS = {
    *("AgentOutputTool", "BashOutput", "BashOutputTool", "Batch", "BatchTool", "GlobTool"),
    *("GrepTool", "KillBash", "KillShell", "LS", "ListMcpResources", "MCPSearch", "MultiEdit"),
    *("NotebookEditCell", "NotebookRead", "ReadMcpResource", "ReadNotebook", "Replace"),
    *("SlashCommand", "TeamCreate", "TeamDelete", "TodoRead", "View", "WebFetchTool"),
    "exit_plan_mode",
}
_KNOWN = {name.lower(): name for name in TOOLS | _FORMER_TOOLS}
_LIST_HINT = 'write a list such as "Read,Bash(git *)"; it swallows a prompt that follows it'
_PATH_TOOLS = ("Read", "Edit")
# Claude Code checks paths against Read and Edit rules only.
_PATH_RULE_OF = {"Write": "Edit", "NotebookEdit": "Edit", "Glob": "Read", "Grep": "Read"}
_RULE = re.compile(r"([A-Za-z][\w*-]*)(?:\((.*)\))?", re.S | re.A)

FORCE_PUSH = [
    f"Bash({push} {force}*)"
    for push in ("git push*", "git -* push*", "/*/git push*")
    for force in ("--force", "-f", "-uf", "+", "--mirror")
]


class Rule(NamedTuple):
    tool: str
    spec: str | None = None

    @classmethod
    def of(cls, text: str) -> "Rule":
        tool, bracket, spec = text.partition("(")
        return cls(tool, spec.removesuffix(")") if bracket else None)

    def __str__(self) -> str:
        return self.tool if self.spec is None else f"{self.tool}({self.spec})"


def split(text: str) -> list[str]:
    """Cut a list at commas and white space outside brackets."""
    rules, start, depth = [], 0, 0
    for at, char in enumerate(text + " "):
        if char == "(":
            depth += 1
        elif char == ")" and depth:
            depth -= 1
        if at == len(text) or (not depth and (char == "," or char.isspace())):
            rules.append(text[start:at])
            start = at + 1
    return [rule for rule in rules if rule]


def parse(values: str | Iterable[str], *, deny: bool = False) -> list[str]:
    """Rules in one spelling. Refuses those that do not mean what they seem to."""
    values = [values] if isinstance(values, str) else values
    texts = [text for value in values for text in split(value)]
    if len(texts) > MAX_RULES:
        raise UsageError(f"a tool list has at most {MAX_RULES} rules; use wildcards")
    rules: list[Rule] = []
    for text in texts:
        if text.startswith("(") and rules:
            raise UsageError(
                f"the space in '{rules[-1]} {text}' makes it mean all of {rules[-1]}; "
                f"write {rules[-1]}{text}"
            )
        if not _is_redundant(rule := Rule.of(text), texts):
            rules.append(_checked(text, deny))
        elif rule.tool in ("Glob", "Grep") and not deny:
            rules.append(Rule(rule.tool))  # The Read rule says where it may search.
    in_effect = (rule for rule in rules if deny or rule.tool not in _FORMER_TOOLS)
    return list(dict.fromkeys(map(str, in_effect)))


def _is_redundant(rule: Rule, texts: Sequence[str]) -> bool:
    """A rule with no effect misleads nobody where another one does what it seems to."""
    if rule.tool not in _PATH_RULE_OF or rule.spec in (None, "*"):
        return False
    covering = [rule.tool]
    if rule.tool == "Write":
        covering.append(f"Edit({rule.spec})")
    elif rule.tool in ("Glob", "Grep"):
        covering += ["Read", "Read(*)", f"Read({rule.spec})"]
    return any(each in texts for each in covering)


def _unknown(tool: str, spec: str | None) -> UsageError:
    names = {name.lower(): name for name in TOOLS}
    close = difflib.get_close_matches(tool.lower(), names, n=1, cutoff=0.75)
    fix = f"write {Rule(names[close[0]], spec)}" if close else _LIST_HINT
    return UsageError(f"{Rule(tool, spec)} is not a known tool; {fix}")


def _checked(text: str, deny: bool) -> Rule:
    if len(text) > MAX_RULE_CHARS:
        raise UsageError(f"a tool rule has at most {MAX_RULE_CHARS} characters; use a wildcard")
    match = _RULE.fullmatch(text)
    if match is None or not text.replace("\u3000", " ").isprintable():
        raise UsageError(f"{text!r} is not a tool rule; {_LIST_HINT}")
    tool, spec = match.groups()
    if (known := _KNOWN.get(tool.lower(), tool)) != tool:
        raise UsageError(f"{text} is not a known tool; write {Rule(known, spec)}")
    tool = "Agent" if tool == "Task" else tool
    if tool.startswith("mcp__"):
        server = tool.split("__")[1]
        if spec is not None or not server or ("*" in server and not deny):
            raise UsageError(f"{text} means nothing; write mcp__SERVER or mcp__SERVER__TOOL")
        return Rule(tool.removesuffix("__*") if server != "*" else tool)
    if "*" in tool and not deny:
        raise UsageError(f"{text} allows nothing; name each tool")
    if "*" not in tool and tool.lower() not in _KNOWN:
        raise _unknown(tool, spec)
    if spec is None or spec == "*":
        return Rule(tool)
    if spec.strip() in ("", ":*"):
        raise UsageError(
            f"{text} means all of {tool} or none of it; write {tool}, or e.g. Bash(git *)"
        )
    if "(" in spec or ")" in spec:
        raise UsageError(f"the inner brackets in {text} end the rule early; write * in their place")
    if tool in _PATH_RULE_OF:
        raise UsageError(f"{text} has no effect; write {Rule(_PATH_RULE_OF[tool], spec)}")
    if tool == "Agent" and not deny:
        raise UsageError(f"{text} allows every agent; write Agent, and deny the unwanted ones")
    return Rule(tool, spec)


def anchored(rules: Iterable[str], cwd: str, home: str, root: str | None = None) -> list[str]:
    """The rules with absolute paths. `root` is where a settings file's `/path` starts."""
    return [str(_anchored(Rule.of(rule), cwd, home, root or cwd)) for rule in rules]


def _anchored(rule: Rule, cwd: str, home: str, root: str) -> Rule:
    if rule.tool not in _PATH_TOOLS or rule.spec is None:
        return rule
    starts = {"//": "/", "~/": home, "/": root, "./": cwd, "": cwd}
    prefix = next(filter(rule.spec.startswith, starts))
    pattern = rule.spec.removeprefix(prefix)
    if not prefix and "/" not in pattern.rstrip("/") and pattern not in ("**", ".", ".."):
        pattern = f"**/{pattern}"
    return path_rule(rule.tool, starts[prefix], pattern)


def path_rule(tool: str, folder: str, pattern: str = "") -> Rule:
    """A rule for `pattern` inside `folder`, whose own name is taken literally."""
    # Brackets would end the rule or start a character class; `?` stands in for them.
    literal = re.sub(r"[()\[\]*\\]", "?", folder)
    return Rule(tool, "//" + posixpath.normpath(posixpath.join(literal, pattern)).lstrip("/"))


def relative(rule_list: Sequence[str], cwd: str) -> list[str]:
    """Paths inside the working folder as `./…`, which no odd folder name can spoil."""
    inside = f"{path_rule('Read', cwd).spec}/"
    return [
        str(Rule(tool, "./" + spec.removeprefix(inside)))
        if spec and tool in ("Read", "Edit") and spec.startswith(inside)
        else str(Rule(tool, spec))
        for tool, spec in map(Rule.of, rule_list)
    ]


def moved(rule_list: Sequence[str], old: str, new: str) -> list[str]:
    """The anchored rules, with their paths inside the folder `old` now inside `new`."""
    return anchored(relative(rule_list, old), new, home="~")


def copied(rule_list: Sequence[str], old: str, new: str) -> list[str]:
    """What anchored rules say about the folder `old`, said about its copy `new`.

    Unlike `moved`, it also takes patterns that start above the folder, such as `~/*/secrets`.
    """
    names = old.strip("/").split("/")
    return [
        str(path_rule(tool, new, "/".join(rest) or "**"))
        for tool, spec in map(Rule.of, rule_list)
        if tool in _PATH_TOOLS and spec
        for rest in _below(spec.strip("/").split("/"), names)
    ]


def _below(pattern: list[str], folder: list[str]) -> list[list[str]]:
    """What is left of a pattern, for each way in which its start matches the folder."""
    if not pattern or not folder:
        return [pattern]
    if pattern[0] == "**":
        return [*_below(pattern[1:], folder), *_below(pattern, folder[1:])]
    return _below(pattern[1:], folder[1:]) if path_covers(pattern[0], folder[0]) else []


def is_protected(path: str, patterns: Sequence[str]) -> bool:
    """For the absolute patterns of `--protect`."""
    # `glob.escape` has put brackets around the folder's special characters.
    return any(path_covers(re.sub(r"\[.\]", "?", pattern), path) for pattern in patterns)


def covers(wide: Rule, narrow: Rule) -> bool:
    """Whether `wide` allows everything that `narrow` does. In doubt, the answer is no."""
    if wide == narrow:
        return True
    if wide.tool.startswith("mcp__"):
        is_whole_server = wide.tool.count("__") == 1
        return command_covers(f"{wide.tool}__*" if is_whole_server else wide.tool, narrow.tool)
    if narrow.tool in ("Glob", "Grep") and wide == Rule("Read"):
        return True
    if wide.tool != narrow.tool:
        return False
    if wide.spec is None or narrow.spec is None:
        return wide.spec is None
    if wide.tool in _PATH_TOOLS:
        return path_covers(wide.spec, narrow.spec)
    return command_covers(wide.spec, narrow.spec)


def within(rule: str | Rule, ceiling: Sequence[str] | None) -> bool:
    narrow = Rule.of(rule) if isinstance(rule, str) else rule
    return ceiling is None or any(covers(Rule.of(wide), narrow) for wide in ceiling)


def common(wanted: Sequence[str], ceiling: Sequence[str] | None) -> list[str]:
    """The rules of either list that lie within the other."""
    kept = [rule for rule in wanted if within(rule, ceiling)]
    narrower = [rule for rule in ceiling or () if within(rule, wanted) and not within(rule, kept)]
    return [*kept, *narrower]


def offered(rules: Iterable[str]) -> list[str]:
    """The built-in tools that a model needs in order to use these rules."""
    tools = set()
    for rule in map(Rule.of, rules):
        tools.add(rule.tool)
        if rule.tool == "Edit" and rule.spec is not None:
            tools.add("Write")
    return sorted(tool for tool in tools if not tool.startswith("mcp__"))


def servers(rules: Iterable[str]) -> set[str]:
    """The MCP servers that these rules name."""
    return {rule.split("__")[1] for rule in rules if rule.startswith("mcp__")}


def _wildcard_match(
    wide: Sequence[str], narrow: Sequence[str], star: str, same: Callable[[str, str], bool]
) -> bool:
    """Greedy wildcard matching, which needs no backtracking beyond the last star."""
    w = n = 0
    resume: tuple[int, int] | None = None
    while n < len(narrow):
        if w < len(wide) and wide[w] == star:
            w += 1
            resume = (w, n)
        elif w < len(wide) and narrow[n] != star and same(wide[w], narrow[n]):
            w, n = w + 1, n + 1
        elif resume:
            w, n = resume = (resume[0], resume[1] + 1)
        else:
            return False
    return all(rest == star for rest in wide[w:])


def _forms(pattern: str) -> list[str]:
    """`git *` and `git:*` both match `git` alone, too."""
    if pattern.endswith(":*"):
        pattern = pattern[:-2] + " *"
    return [pattern, pattern[:-2]] if pattern.endswith(" *") else [pattern]


def command_matches(pattern: str, command: str) -> bool:
    """Whether a Bash rule matches one simple command."""
    return any(_wildcard_match(form, command, "*", str.__eq__) for form in _forms(pattern))


def command_covers(wide: str, narrow: str) -> bool:
    # `git *` does not match `git log; rm x`, but a rule that spells that line out does.
    # Quotes do not count, since a wildcard may stand for the end of one.
    if shell.has_syntax(narrow):
        return wide == narrow
    return all(command_matches(wide, form) for form in _forms(narrow))


def path_covers(wide: str, narrow: str) -> bool:
    """For absolute gitignore-style patterns, where a folder stands for all that is in it."""

    def name_covers(wide_name: str, name: str) -> bool:
        return _wildcard_match(wide_name, name, "*", lambda w, n: w in (n, "?"))

    return _wildcard_match([*wide.split("/"), "**"], narrow.split("/"), "**", name_covers)
