"""Permissions only narrow: what a run may have, given its parent's."""

import fnmatch
import functools
import glob
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from nestguard.policy import rules, shell
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.rules import Rule
from nestguard.policy.runs import Permissions

UNLIMITED = Permissions(tools=None, ceiling=None, deny=[], protect=[])

STATUS_TOOL, DELEGATE_TOOL = "mcp__nestguard__status", "mcp__nestguard__delegate"

UNGUARDABLE = {
    "CronCreate": "schedules work that outlives the run",
    "RemoteTrigger": "starts work that no supervisor can see",
    "ScheduleWakeup": "schedules work after the run's answer",
    "Workflow": "starts agents outside the subagent limits",
}


def _refusal(message: str) -> Refusal:
    return Refusal(Cause.TOOLS, message)


def _too_wide(missing: Sequence[str], parent: Permissions) -> Refusal:
    refusal = _refusal(
        f"{missing[0]} is not within the parent's tools. Ask for less, or have the owner add it to "
        f"the parent's --delegate-tools. The parent has: {', '.join(parent.ceiling or ['none'])}"
    )
    refusal.verdict = refusal.verdict._replace(missing_rules=tuple(missing))
    return refusal


def _require_guardable(tools: Sequence[str], allowed: Sequence[str]) -> None:
    for tool in tools:
        if tool in UNGUARDABLE:
            raise _refusal(f"{tool} {UNGUARDABLE[tool]}; take it off the tool list")
    if "Monitor" in tools and "Bash" not in allowed:
        raise _refusal("Monitor runs any command, whatever the Bash rules; remove it or add Bash")


def require_offerable(parent: Permissions, tools: Sequence[str], allowed: Sequence[str]) -> None:
    """For `--tools`: many tools work without any rule, so offering one is a permission too."""
    for tool in tools:
        if not (rules.within(tool, parent.ceiling) or tool in rules.offered(parent.ceiling or ())):
            raise _too_wide([tool], parent)
    _require_guardable(tools, allowed)


def may_delegate(allowed: Sequence[str] | None, denied: Sequence[str]) -> bool:
    """The delegate tool does what `nestguard run` does, so either of them grants it."""
    return _may_delegate(None if allowed is None else tuple(allowed), tuple(denied))


@functools.lru_cache(16)  # A launch asks often.
def _may_delegate(allowed: tuple[str, ...] | None, denied: tuple[str, ...]) -> bool:
    if matching_rule(DELEGATE_TOOL, {}, denied):
        return False
    by_shell = rules.within("Bash(nestguard run *)", allowed) and not matching_rule(
        "Bash", {"command": "nestguard run --label a -- -p a"}, denied
    )
    return by_shell or rules.within(DELEGATE_TOOL, allowed)


def _is_grantable(rule: str, parent: Permissions) -> bool:
    if rule == DELEGATE_TOOL and may_delegate(parent.ceiling, parent.deny):
        return True
    return rule == STATUS_TOOL or rules.within(rule, parent.ceiling)


def narrowed(
    parent: Permissions,
    tools: list[str] | None,
    delegated: Sequence[str],
    deny: Sequence[str],
    protect: Sequence[str],
) -> Permissions:
    """A run's permissions. With `tools` None it hands its parent's ceiling on."""
    asked = [*(tools or ()), *delegated]
    if missing := [rule for rule in asked if not _is_grantable(rule, parent)]:
        raise _too_wide(missing, parent)
    denied = [*parent.deny, *deny]
    _require_guardable([tool for tool in rules.offered(asked) if tool not in denied], asked)
    inherits = tools is None and not delegated
    lacks_write = parent.ceiling is not None and "Write" not in rules.offered(parent.ceiling)
    if lacks_write and "Write" in rules.offered(asked):
        # `Edit(src/**)` lies within `Edit`, yet would also approve Write.
        denied.append("Write")
    return Permissions(
        tools=tools,
        ceiling=parent.ceiling if inherits else list(dict.fromkeys(asked)),
        deny=list(dict.fromkeys(denied)),
        protect=list(dict.fromkeys([*parent.protect, *protect])),
        domains=parent.domains,
        writable=parent.writable,
    )


def has_domain(domains: Sequence[str], host: str) -> bool:
    return any(fnmatch.fnmatchcase(host.lower(), each) for each in domains)


def narrowed_domains(inherited: list[str] | None, asked: list[str] | None) -> list[str]:
    for domain in asked or ():
        if inherited is not None and not has_domain(inherited, domain):
            raise _refusal(
                f"{domain} is not within the parent's allowed_domains; have the owner add it there"
            )
    return (inherited or []) if asked is None else asked


def shows_processes(path: str) -> bool:
    """Their variables hold credentials."""
    return path == "/" or f"{path}/".startswith("/proc/")


def moved(first: Permissions, now: Permissions, old: str, new: str) -> Permissions:
    """For a run that started in the folder `old` with `first`, and goes on in `new`.

    What it may change moves along. What it may not do holds in both folders.
    """
    protect = _moved_patterns(first.protect, old, new)
    return now._replace(
        tools=first.tools and rules.moved(first.tools, old, new),
        ceiling=first.ceiling and rules.moved(first.ceiling, old, new),
        deny=list(dict.fromkeys([*now.deny, *rules.moved(now.deny, old, new)])),
        protect=list(dict.fromkeys([*now.protect, *protect])),
        reads=first.reads
        and list(dict.fromkeys([*rules.moved(first.reads, old, new), *first.reads])),
    )


def in_copy(permissions: Permissions, old: str, new: str) -> Permissions:
    """For a run that works in `new` from its start. Files in `old` may change meanwhile."""
    deny = [*permissions.deny, *rules.copied(permissions.deny, old, new)]
    return moved(permissions, permissions, old, new)._replace(
        deny=list(dict.fromkeys(deny)), protect=_moved_patterns(permissions.protect, old, new)
    )


def _moved_patterns(patterns: Sequence[str], old: str, new: str) -> list[str]:
    inside = f"{glob.escape(old)}/"
    return [
        posixpath.normpath(posixpath.join(glob.escape(new), f"{pattern}/".removeprefix(inside)))
        for pattern in patterns
    ]


def may_write(permissions: Permissions, path: str) -> bool:
    """Whether a run, or a child that it may start, could write this file with its own tools."""
    edit = rules.path_rule("Edit", path)
    by_path = [rule for rule in permissions.deny if "(" in rule]
    # What may not be read may not be changed either.
    if rules.within(edit, by_path) or rules.within(edit._replace(tool="Read"), by_path):
        return False
    by_tool = (
        rules.within(rule, permissions.ceiling) and rule.tool not in permissions.deny
        for rule in (edit, Rule("Write"))
    )
    return has_all_of_bash(permissions) or any(by_tool)


def has_all_of_bash(permissions: Permissions) -> bool:
    return rules.within("Bash", permissions.ceiling) and "Bash" not in permissions.deny


def require_all_of_bash(parent: Permissions, what: str) -> None:
    if not has_all_of_bash(parent):
        raise _refusal(f"{what} needs all of Bash, which the parent lacks; leave it out")


def require_command(parent: Permissions, command: str, what: str) -> None:
    """Refuse a command that the parent's own Bash rules would not let it run."""
    if rule := matching_rule("Bash", {"command": command}, parent.deny):
        raise _refusal(f"{what} {command!r} is denied by {rule}; do not retry")
    if not command_allowed(command, parent.ceiling):
        raise _refusal(
            f"{what} {command!r} is not within the parent's Bash rules; use a command that is"
        )


def require_file(parent: Permissions, folder: str, path: str, tool: str, what: str) -> None:
    """Refuse to Read or Write for a model a file that it could not reach itself."""
    family = "Read" if tool == "Read" else "Edit"
    is_narrowed = tool == "Read" and parent.reads is not None and not has_all_of_bash(parent)
    if is_narrowed and not rules.within(rules.path_rule("Read", path), parent.reads):
        readable = ", ".join(rules.relative(parent.reads or (), folder))
        raise _refusal(f"{what} {path} is beyond the parent's permissions; it has {readable}")
    denies = [rule for rule in parent.deny if rule.startswith(f"{family}(")]
    reachable = (
        is_narrowed
        or has_all_of_bash(parent)
        or (path.startswith(f"{folder}/") and (tool != "Read" or _can_read(parent)))
        or call_allowed(tool, {"file_path": path}, parent.ceiling or ())
    )
    beyond = f"{what} {path} is beyond the parent's permissions"
    if parent.domains is not None and shows_processes(path):
        raise _refusal(f"{beyond}: the sandbox hides it; leave it out")
    if rules.within(rules.path_rule(family, path), denies):
        raise _refusal(f"{beyond}: a deny rule covers it; leave it out")
    if not reachable and tool == "Read" and not _can_read(parent):
        raise _refusal(f"{beyond}: it has no tool that reads files; leave it out")
    if not reachable:
        raise _refusal(f"{beyond}; use a file in {folder}")


def _can_read(parent: Permissions) -> bool:
    """Any Bash rule brings `cat`, and the tools that edit bring Read."""
    readers = {"Read", "Grep", "Bash", "Edit", "Write", "NotebookEdit"}
    return parent.ceiling is None or not readers.isdisjoint(rules.offered(parent.ceiling))


def _unquoted(command: shell.Command) -> str:
    words = [word.text for word in command.words]
    return " ".join([posixpath.basename(words[0]), *words[1:]]) if words else ""


def is_harmless(operator: str, target: shell.Word) -> bool:
    if operator == ">&":
        return shell.is_number(target.source)
    return operator == ">" and target.source == "/dev/null"


def command_allowed(command: str, allowed: Sequence[str] | None) -> bool:
    if allowed is None or "Bash" in allowed or f"Bash({command})" in allowed:
        return True
    line = shell.Line(command)
    if not line.is_literal or "\\" in command:
        return False
    for part in line.commands:
        if part.ended_by == "&" or not all(is_harmless(*each) for each in part.redirections):
            return False
        if not part_allowed(part, allowed):
            return False
    return True


def part_allowed(part: shell.Command, allowed: Sequence[str]) -> bool:
    """Whether a Bash rule matches one simple command, leaving its redirections aside."""
    written = " ".join(word.source for word in part.words)
    specs = [rule.spec or "*" for rule in map(Rule.of, allowed) if rule.tool == "Bash"]
    return any(rules.command_matches(spec, written) for spec in specs)


def matching_rule(tool: str, arguments: Mapping[str, Any], among: Sequence[str]) -> str | None:
    """The first deny or ask rule that names this tool, or a command in its line."""
    parts = shell.Line(str(arguments.get("command", ""))).commands
    spellings = [text for part in parts for text in (part.source, _unquoted(part))]
    for rule in map(Rule.of, among):
        if rule.spec is None:
            if rules.command_matches(rule.tool, tool) or rules.covers(rule, Rule(tool)):
                return str(rule)
        elif rule.tool == "Bash" and any(rules.command_matches(rule.spec, s) for s in spellings):
            return str(rule)
    return None


def call_allowed(tool: str, arguments: Mapping[str, Any], allowed: Sequence[str]) -> bool:
    """For calls that a widened permission mode would let through without asking the rules."""
    if tool == "Bash":
        return command_allowed(str(arguments.get("command", "")), allowed)
    if rules.within(tool, allowed):
        return True
    path = arguments.get("file_path") or arguments.get("notebook_path")
    family = "Read" if tool == "Read" else "Edit"
    by_path = [rule for rule in allowed if rule != "Edit"]
    return isinstance(path, str) and rules.within(rules.path_rule(family, path), by_path)
