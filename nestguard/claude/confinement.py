"""`--sandbox`: the settings that turn Claude Code's sandbox on, and what it leaves uncovered."""

import glob
import os
import re
from collections.abc import Iterator, Sequence

from nestguard.claude import reads
from nestguard.claude.launch import Launch
from nestguard.claude.protocol import Json
from nestguard.policy import permissions, rules
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.rules import Rule

# Each writes elsewhere, starts a program outside the sandbox, or switches `objection` off.
_FLAGS = ("--add-dir", "--bare", "--chrome", "--worktree")
_TOOLS = ("EnterWorktree", "LSP", "Monitor", "PowerShell")
# Settings that name programs, which run outside the sandbox.
_PROGRAMS = ("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "hooks", "otelHeadersHelper")
# Claude Code adds up the lists of all settings files, so these cannot be overruled.
_WIDENING = {
    "": ("excludedCommands", "enableWeakerNestedSandbox", "enableWeakerNetworkIsolation"),
    "filesystem": ("allowRead", "disabled"),
    "network": (
        *("allowAllUnixSockets", "allowLocalBinding", "allowMachLookup", "allowUnixSockets"),
        *("httpProxyPort", "socksProxyPort"),
    ),
}


def _refusal(problem: str) -> Refusal:
    return Refusal(Cause.TOOLS, f"{problem}, which --sandbox does not allow; remove it")


def check(launch: Launch) -> None:
    """Refuse flags, tools and rules that would reach out of the sandbox."""
    named = [*filter(launch.line.has, _FLAGS), *(t for t in _TOOLS if t in launch.tools)]
    domains = [rule for rule in launch.allow if rule.startswith("WebFetch(domain:")]
    named += [
        rule
        for rule in domains
        if not permissions.has_domain(launch.domains or (), rule.partition(":")[2][:-1])
    ]
    if named := [*named, *_edits_outside(launch.allow, launch)]:
        raise _refusal(f"{named[0]} reaches out of the sandbox")


def _edits_outside(anchored: Sequence[str], launch: Launch) -> Iterator[str]:
    """A rule that allows an edit opens its path to the shell too."""
    for rule in anchored:
        if rule.startswith("Edit(") and not _is_writable(reads.of_paths([rule])[0], launch):
            yield rule


def _is_writable(read: str | Rule, launch: Launch, more: Sequence[str] = ()) -> bool:
    folders = map(os.path.realpath, (launch.cwd, *launch.writable, *more))
    return rules.within(read, [str(rules.path_rule("Read", each, "**")) for each in folders])


def program_rules(launch: Launch) -> list[str]:
    """Deny rules for the files that the owner's hooks and helpers name, and for `claude` itself."""
    found = []
    named = [settings.get(key) for _, settings in launch.sources for key in _PROGRAMS]
    for text in _texts([launch.program, *named]):
        text = re.sub(r"\$\{?CLAUDE_PROJECT_DIR\}?", ".", text)
        quoted = re.findall(r"\"([^\"]+)\"|'([^']+)'", text)
        words = re.split(r"[\s;&|<>()=]+", re.sub("[\"']", "", text))
        for word in (*words, *map("".join, quoted)):
            path = os.path.join(launch.cwd, os.path.expanduser(word))
            if os.path.isfile(path):
                found.append(rules.path_rule("Read", os.path.realpath(path)))
    return [str(rule._replace(tool="Edit")) for rule in found if _is_writable(rule, launch)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def settings(launch: Launch, inbox: str, secret_variables: Sequence[str]) -> Json:
    """For `apply_flag_settings`."""
    # On Linux, the sandbox passes over a deny rule with a wildcard.
    protected = [
        path
        for pattern in launch.protect
        for path in glob.glob(pattern.removesuffix("/**"), recursive=True, include_hidden=True)
    ]
    hidden = [{"name": name, "mode": "deny"} for name in secret_variables]
    return {
        "sandbox": {
            **launch.sandbox_settings,
            "filesystem": {"allowWrite": [inbox, *launch.writable], "denyWrite": protected},
            "credentials": {"envVars": hidden},
        }
    }


def require_closed(effective: Json, launch: Launch, inbox: str) -> None:
    """Refuse unless the settings in force are as strict as they were asked to be."""
    sandbox, granted = effective.get("sandbox") or {}, effective.get("permissions") or {}
    for key, value in launch.sandbox_settings.items():
        if isinstance(value, bool) and sandbox.get(key) is not value:
            raise Refusal(
                Cause.TOOLS,
                f"this claude does not let --sandbox set sandbox.{key}; "
                "update Claude Code, or ask its administrator",
            )
    wider = [
        f"sandbox.{part}.{key}".replace("..", ".")
        for part, keys in _WIDENING.items()
        for key in keys
        if ((sandbox.get(part) or {}) if part else sandbox).get(key)
    ]
    if set((sandbox.get("filesystem") or {}).get("allowWrite", ())) - {inbox, *launch.writable}:
        wider.append("sandbox.filesystem.allowWrite")
    if granted.get("additionalDirectories"):
        wider.append("permissions.additionalDirectories")
    edits = [rule for rule in granted.get("allow", ()) if rule.startswith("Edit(")]
    wider += _edits_outside(rules.anchored(edits, launch.cwd, launch.home), launch)
    if wider:
        raise _refusal(f"Claude Code's settings have {wider[0]}")


def objection(call: Json, launch: Launch) -> str | None:
    """Only commands run in Claude Code's sandbox. `call` is a PreToolUse hook's input."""
    tool, given = call.get("tool_name"), call.get("tool_input") or {}
    named = str(given.get("file_path") or given.get("notebook_path") or given.get("path") or ".")
    paths = map(os.path.realpath, reads.meanings(named, str(call.get("cwd") or launch.cwd)))
    if tool in ("Edit", "NotebookEdit", "Write"):
        for path in paths:
            if not _is_writable(rules.path_rule("Read", path), launch, launch.temporary):
                return f"The sandbox lets this run write only in {launch.cwd} and $TMPDIR."
    elif tool in ("Grep", "Read") and any(map(permissions.shows_processes, paths)):
        return "The sandbox hides /proc."
    elif tool == "WebFetch":
        host = re.match(r"https?://([\w.-]+)(:\d+)?([/?#]|$)", str(given.get("url")))
        if not (host and permissions.has_domain(launch.domains or (), host[1])):
            return "The sandbox lets this run reach only its allowed_domains."
    elif tool == "Agent" and given.get("isolation"):
        return "The sandbox allows no agent with isolation. Delegate with a worktree instead."
    return None
