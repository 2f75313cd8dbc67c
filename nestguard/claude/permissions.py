"""Fits a launch to the owner's own Claude Code settings, and confirms that the ceiling took.

Managed rules switch off every other rule, the owner's deny rules included, so those are copied in.
The settings files give a first guess. What the running CLI reports decides.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nestguard.claude import arguments, confinement, reads, settings_file
from nestguard.claude.arguments import CommandLine
from nestguard.claude.launch import Launch
from nestguard.claude.protocol import Json, table
from nestguard.policy import rules, shell, suggestions
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.permissions import UNGUARDABLE, call_allowed, matching_rule, moved
from nestguard.policy.runs import Permissions

_CARRIED = ("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "env", "hooks", "model")
TRUE_WORDS = ("1", "on", "true", "yes")
_WRITERS = ("Bash", "Edit", "NotebookEdit", "Write")
_WORKTREE = r".*/\.claude/worktrees/[^/]+"
_NEED_APPROVAL = {*_WRITERS, "WebFetch", "WebSearch"}
_WRITING_COMMANDS = ("cp", "mkdir", "mv", "rm", "rmdir", "tee", "touch")
# Claude Code asks before a write to these, whatever the rules allow.
_PROTECTED_NAMES = {
    *(".bash_profile", ".bashrc", ".claude", ".claude.json", ".git", ".gitconfig", ".gitmodules"),
    *(".husky", ".idea", ".mcp.json", ".profile", ".ripgreprc", ".vscode", ".zprofile", ".zshrc"),
}
SETTINGS_OFF_NOTICE = (
    "this claude does not take --managed-settings (an older version, or an administrator's "
    "policy), so it runs with its settings files off: no agents, skills or commands of yours"
)


def user_folder(env: Mapping[str, str]) -> str:
    return env.get("CLAUDE_CONFIG_DIR") or os.path.join(env.get("HOME", ""), ".claude")


def read_settings(
    cwd: str, line: CommandLine, env: Mapping[str, str], names: str | None = None
) -> Iterator[tuple[str, Json]]:
    """Each settings source, weakest first, with the folder that its `/path` rules start from."""
    user, project = user_folder(env), os.path.join(cwd, ".claude")
    files = {
        "user": (user, os.path.join(user, "settings.json")),
        "project": (cwd, os.path.join(project, "settings.json")),
        "local": (cwd, os.path.join(project, "settings.local.json")),
    }
    sources = [
        *(file for name, file in files.items() if names is None or name in names),
        *((_flag_root(cwd, line), value) for value in line.values("--settings")[-1:]),
    ]
    for root, source in sources:
        if source.lstrip().startswith("{"):
            yield root, settings_file.parse(source, "--settings")
        # A pipe can be read only once.
        elif os.path.isfile(path := os.path.join(cwd, source)):
            yield root, settings_file.read(path)


def settings_variables(cwd: str, env: Mapping[str, str]) -> dict[str, str]:
    """What the settings files would give a `claude` there. A run reports a broken file itself."""
    found: dict[str, str] = {}
    for source in ("user", "project", "local"):
        with contextlib.suppress(UsageError):
            for _, settings in read_settings(cwd, arguments.parse(()), env, source):
                found |= {name: str(value) for name, value in table(settings.get("env")).items()}
    return found


def _flag_root(cwd: str, line: CommandLine) -> str:
    value = line.last("--settings") or "{"
    inline = value.lstrip().startswith("{")
    return cwd if inline else os.path.dirname(os.path.join(cwd, value))


def _adding(launch: Launch, kind: str, found: Sequence[str], root: str) -> Launch:
    merged = [*getattr(launch, kind), *rules.anchored(found, launch.cwd, launch.home, root)]
    changes: dict[str, Any] = {kind: list(dict.fromkeys(merged))}
    return launch._replace(**changes)


def with_owner_rules(launch: Launch, env: Mapping[str, str]) -> Launch:
    """The launch with what it must take over from the owner's settings files."""
    sources = list(read_settings(launch.cwd, launch.line, env))
    envs = [env, *(table(each.get("env")) for _, each in sources)]
    is_simple = any(str(each.get("CLAUDE_CODE_SIMPLE")).lower() in TRUE_WORDS for each in envs)
    launch = launch._replace(
        home=env["HOME"],
        user_folder=user_folder(env),
        sources=sources,
        is_bare=is_simple or launch.line.has("--bare"),
    )
    if launch.is_bare and launch.implied_reads == []:
        # Only a hook could keep Read to the outputs that Claude Code saves.
        launch = launch._replace(
            tools=[tool for tool in launch.tools if tool != "Read"],
            implied=[tool for tool in launch.implied if tool != "Read"],
        )
    if launch.mcp_servers and "Agent" in launch.tools:
        launch = launch._replace(agent_servers=_agent_servers(launch))
    for root, settings in launch.sources:
        for kind in ("deny", "ask"):
            launch = _adding(launch, kind, texts(settings.get("permissions", {}).get(kind)), root)
    if launch.domains is not None:
        launch = _adding(launch, "deny", confinement.program_rules(launch), launch.cwd)
    return launch


def _agent_servers(launch: Launch) -> list[str]:
    """The listed MCP servers that an agent's definition mentions, and so may bring along."""
    texts = launch.line.values("--agents")
    for folder in (launch.user_folder, os.path.join(launch.cwd, ".claude")):
        for path in glob.glob(f"{glob.escape(folder)}/agents/**/*.md", recursive=True):
            with (
                contextlib.suppress(OSError),
                open(path, encoding="utf-8", errors="replace") as file,
            ):
                texts.append(file.read())
    words = {
        word for text in texts for word in re.findall(r"[\w-]+", text.partition("mcpServers")[2])
    }
    return [name for name in launch.mcp_servers if name in words]


def with_settings_off(launch: Launch) -> Launch:
    """The stricter path, for a CLI on which managed settings do not take."""
    carried: dict[str, Any] = {}
    for _, settings in launch.sources:
        for key in settings.keys() & _CARRIED:
            carried[key] = _combined(carried.get(key), settings[key])
    return launch._replace(carried_settings=carried)


def _combined(weak: Any, strong: Any) -> Any:
    if isinstance(weak, dict) and isinstance(strong, dict):
        return {**weak, **{key: _combined(weak.get(key), value) for key, value in strong.items()}}
    return weak + strong if isinstance(weak, list) and isinstance(strong, list) else strong


def amended(launch: Launch, state: Json | None) -> Launch:
    """The launch that `list_permission_rules` calls for; `launch` itself if that is right."""
    if launch.carried_settings is None and not (state and state.get("managedOnly")):
        return with_settings_off(launch)
    flag_root = _flag_root(launch.cwd, launch.line)
    roots = {"userSettings": launch.user_folder, "flagSettings": flag_root}
    for entry in state.get("rules", ()) if state else ():
        rule, behavior, source = entry["rule"], entry["behavior"], entry.get("source")
        root = roots.get(source, launch.cwd)
        if entry.get("notInEffect"):
            if behavior in ("deny", "ask"):
                launch = _adding(launch, behavior, [rule], root)
        elif behavior == "allow":
            (rule,) = rules.anchored([rule], launch.cwd, launch.home, root)
            tool = rules.Rule.of(rule).tool
            usable = tool in launch.tools or (tool.startswith("mcp__") and launch.mcp_servers)
            if usable and not rules.within(rule, [*launch.all_allowed, *launch.implied]):
                raise Refusal(
                    Cause.TOOLS,
                    f"{source} allows {rule}, which cannot be switched off; "
                    "add it to the tool list, or have the administrator remove it",
                )
    return launch


def check_sandbox(effective: Json, launch: Launch) -> None:
    sandbox = effective.get("sandbox") or {}
    approves_all = sandbox.get("enabled") and sandbox.get("autoAllowBashIfSandboxed", True)
    if approves_all and "Bash" in launch.tools and "Bash" not in launch.allow:
        raise Refusal(
            Cause.TOOLS,
            "Claude Code's sandbox approves every command, whatever the Bash rules; "
            "set sandbox.autoAllowBashIfSandboxed to false in its settings",
        )


def hidden_by_list(launch: Launch) -> Iterator[str]:
    """Notices about what the project defines but the model will not see."""
    for folder, tool in (("agents", "Agent"), ("skills", "Skill")):
        path = os.path.join(launch.cwd, ".claude", folder)
        if tool not in launch.tools and os.access(f"{path}/", os.R_OK) and os.listdir(path):
            yield f"the tool list hides the {folder} in .claude/{folder}; add {tool} to use them"


def left_out_by_list(launch: Launch, env: Mapping[str, str]) -> str | None:
    """A notice about tools that a plain `claude` would get from the settings, and this one lacks.

    The model is not offered them, so no denied call would show it.
    """
    allowed: list[str] = []
    denied, mode = list(launch.deny), None
    names = launch.line.last("--setting-sources")
    for _, settings in read_settings(launch.cwd, launch.line, env, names):
        granted = settings.get("permissions", {})
        allowed += texts(granted.get("allow"))
        denied += texts(granted.get("deny")) + texts(granted.get("ask"))
        mode = granted.get("defaultMode", mode)
    if mode == "acceptEdits" and not launch.line.has("--permission-mode"):
        allowed += ["Edit", "Write"]
    tools = set(rules.offered(allowed)) & _NEED_APPROVAL
    if launch.line.has("--tools"):
        tools.clear()  # That hides the others from a plain `claude` too.
    if not launch.line.has("--strict-mcp-config") or launch.line.has("--mcp-config"):
        tools |= {f"mcp__{name}" for name in rules.servers(allowed) - {"*", *launch.mcp_servers}}
    missing = sorted(t for t in tools - {*launch.tools} if not matching_rule(t, {}, denied))
    if not missing:
        return None
    return (
        f"Claude Code's settings allow {', '.join(missing)}, which the tool list leaves out; "
        "add to it what this run needs"
    )


def texts(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def in_folder(launch: Launch, folder: str) -> Launch:
    """The launch once `claude` works in `folder`, where its relative rules then start."""
    before = Permissions(launch.allow, None, launch.deny, list(launch.protect), launch.reads)
    after = moved(before, before, launch.cwd, folder)
    return launch._replace(
        cwd=folder,
        allow=after.tools or [],
        deny=after.deny,
        protect=after.protect,
        reads=after.reads,
        ask=rules.moved(launch.ask, launch.cwd, folder),
    )


def new_folder(call: Json) -> str | None:
    """Where the run works after the calls of a hook's input, if they have moved it."""
    if call.get("agent_id"):
        return None
    for each in call.get("tool_calls") or ():
        if each.get("tool_name") in ("EnterWorktree", "ExitWorktree"):
            # After a call that failed, `cwd` is wherever the shell stands.
            cwd = os.path.realpath(str(call["cwd"]))
            if inside := re.match(_WORKTREE, cwd):
                return inside[0]
            if re.match("Created|Entered|Exited", str(each.get("tool_response"))):
                return cwd
    return None


def worktree_of_subagent(call: Json) -> str | None:
    own = re.match(_WORKTREE, str(call.get("cwd")))
    return own[0] if own and call.get("agent_id") else None


def objection(call: Json, launch: Launch) -> str | None:
    """Why a call that Claude Code would let through is outside the tool list, if it is.

    `call` is a PreToolUse hook's input.
    """
    tool, arguments = str(call.get("tool_name")), dict(call.get("tool_input") or {})
    if launch.domains is not None and (reason := confinement.objection(call, launch)):
        return reason
    isolation = arguments.get("isolation") if tool == "Agent" else None
    may_branch = "Bash" in launch.allow or "EnterWorktree" in launch.allow
    if isolation and not (isolation == "worktree" and may_branch):
        return f"An agent with isolation {isolation} is outside this run's tool list."
    if (own := worktree_of_subagent(call)) and not f"{launch.cwd}/".startswith(f"{own}/"):
        launch = in_folder(launch, own)
    if reason := _read_objection(call, launch, launch.reads):
        return reason
    if tool == "Read" and (reason := _read_objection(call, launch, launch.implied_reads)):
        return reason
    if tool.startswith("mcp__") and not rules.within(tool, launch.all_allowed):
        return "This call is outside the run's tool list."  # Its server came too late to hide.
    mode = call.get("permission_mode", launch.mode)
    # An agent file can set a mode that approves calls by itself.
    if mode in ("default", "dontAsk") or (mode in ("acceptEdits", "plan") and tool not in _WRITERS):
        return None
    for key in arguments.keys() & {"file_path", "notebook_path"}:
        arguments[key] = os.path.realpath(os.path.join(launch.cwd, str(arguments[key])))
    if call_allowed(tool, arguments, launch.all_allowed):
        return None
    return "This call is outside the run's tool list."


def _read_objection(call: Json, launch: Launch, scope: Sequence[str] | None) -> str | None:
    if scope is None or reads.stays_within(call, scope, launch.all_allowed, launch.cwd):
        return None
    readable = ", ".join(rules.relative(scope, launch.cwd)) or "saved outputs"
    return (
        f"This call is outside the run's tool list, which lets it read only {readable}. "
        "Name a path in there."
    )


def require_hooks(launch: Launch, *, hooks_fire: bool) -> None:
    """Only `objection` narrows reads, and keeps the file tools in the sandbox."""
    if launch.domains is not None and not hooks_fire:
        raise Refusal(
            Cause.TOOLS,
            "--sandbox needs hooks, which this claude does not run; unset CLAUDE_CODE_SIMPLE",
        )
    reads_files = {"Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read"} & set(launch.tools)
    for scope in (launch.reads, launch.implied_reads):
        is_whole = reads.covers_folder(scope, launch.cwd) and not launch.line.has("--add-dir")
        if scope is not None and reads_files and not (hooks_fire or is_whole):
            raise Refusal(
                Cause.TOOLS,
                "reading only some paths needs hooks, which this claude does not run; remove "
                "--bare and CLAUDE_CODE_SIMPLE, or allow all of Read",
            )


def denial_cause(launch: Launch, tool: str, tool_input: Json, refused_by: str) -> str:
    """What denied a call, and the fix, as a clause for a message.

    `refused_by` is the CLI's word ("dont_ask", "rule" or "hook"), "not_offered", or "nestguard"
    for an `objection`. The text may quote the call, so mask it.
    """
    if cause := _cause_beyond_the_list(launch, tool, tool_input, refused_by):
        return cause
    missing = _missing_rules(launch, tool, tool_input, refused_by)
    if not missing:
        return "Claude Code wants a person's approval, whatever the tool list says; change the task"
    fix = f"add {','.join(missing)} to it"
    if _is_left_out_of_tools(launch, refused_by):
        fix += f", and {tool} to --tools"
    return f"the tool list does not allow it; {fix}"


def rules_to_allow(launch: Launch, tool: str, tool_input: Json, refused_by: str) -> list[str]:
    """The rules that would let a denied call through; none where rules alone would not."""
    if _is_left_out_of_tools(launch, refused_by):
        return []
    if _cause_beyond_the_list(launch, tool, tool_input, refused_by):
        return []
    return _missing_rules(launch, tool, tool_input, refused_by)


def _is_left_out_of_tools(launch: Launch, refused_by: str) -> bool:
    return refused_by == "not_offered" and launch.line.has("--tools")


def _cause_beyond_the_list(
    launch: Launch, tool: str, tool_input: Json, refused_by: str
) -> str | None:
    if refused_by == "hook":
        return "a PreToolUse hook of yours denied it; change the hook or the task"
    touched = _touched_paths(tool, tool_input, launch.cwd)
    written = [path for family, path in touched if family == "Edit"]
    for pattern in launch.protect:
        if any(rules.is_protected(path, [pattern]) for path in written):
            name = pattern.removeprefix(f"{launch.cwd}/")
            return f"--protect {name} forbids the change; change the task, or protect less"
    if rule := _restricting_rule(launch, tool, tool_input, launch.deny):
        if launch.domains is not None:
            # The sandbox adds deny rules of its own, which the owner cannot remove.
            return (
                f"the deny rule {rule} forbids it; change the task, or remove that rule "
                "if it is yours and not the sandbox's"
            )
        return f"the deny rule {rule} forbids it; remove that rule or change the task"
    if refused_by == "rule" and tool not in launch.hidden:
        return "a deny rule forbids it; see --dry-run and Claude Code's settings for the rules"
    if rule := _restricting_rule(launch, tool, tool_input, launch.ask):
        return f"the ask rule {rule} needs a person's approval; remove it from the settings"
    for path in written:
        names = path.removeprefix(f"{launch.cwd}/").split("/")
        if guarded := [name for name in names if name in _PROTECTED_NAMES]:
            return (
                f"Claude Code protects {guarded[0]}, whatever the tool list says; write elsewhere"
            )
    asked = {"tool_name": tool, "tool_input": tool_input}
    if launch.domains is not None and confinement.objection(asked, launch):
        return "it reaches out of the sandbox; change the task, the folder or allowed_domains"
    if launch.mode == "plan" and refused_by != "not_offered" and tool in _WRITERS:
        return "plan mode allows no changes; remove --permission-mode plan"
    if why := UNGUARDABLE.get(tool):
        return f"nestguard never offers {tool}, which {why}; change the task"
    if refused_by == "not_offered" and rules.within(tool, launch.allow):
        if launch.line.has("--tools") and not tool.startswith("mcp__"):
            return f"--tools leaves it out; add {tool} there"
        return f"{tool} is listed, but Claude Code does not offer it here; check its name"
    return None


def is_guarded_by_claude(name: str) -> bool:
    """Whether no file tool may write this relative path, whatever the rules allow."""
    return not _PROTECTED_NAMES.isdisjoint(name.lower().split("/"))


def _touched_paths(tool: str, tool_input: Json, cwd: str) -> list[tuple[str, str]]:
    """The paths that a call plainly names, each with the kind of rule that governs it."""
    if path := suggestions.path_of(tool, tool_input, cwd):
        return [("Edit" if tool in _WRITERS else "Read", path)]
    named = []
    for part in shell.Line(str(tool_input.get("command", ""))).commands if tool == "Bash" else ():
        words = [word.text for word in part.words]
        family = "Edit" if words and words[0] in _WRITING_COMMANDS else "Read"
        named += [(family, word) for word in words[1:] if not word.startswith("-")]
        named += [("Edit" if ">" in sign else "Read", to.text) for sign, to in part.redirections]
    return [(family, os.path.normpath(os.path.join(cwd, path))) for family, path in named]


def _restricting_rule(
    launch: Launch, tool: str, tool_input: Json, among: Sequence[str]
) -> str | None:
    if rule := matching_rule(tool, tool_input, among):
        return rule
    asked = [
        rules.path_rule(each, path)
        for family, path in _touched_paths(tool, tool_input, launch.cwd)
        for each in {family, "Read"}  # What may not be read may not be changed either.
    ]
    if tool == "WebFetch":
        asked += map(rules.Rule.of, suggestions.rules_for(tool, tool_input, launch.cwd, ()))
    if name := tool_input.get("subagent_type") or tool_input.get("skill"):
        asked.append(rules.Rule(tool, str(name)))
    found = [rule for rule in among if "(" in rule and any(rules.within(a, [rule]) for a in asked)]
    return next(iter(rules.relative(found, launch.cwd)), None)


def _missing_rules(launch: Launch, tool: str, tool_input: Json, refused_by: str) -> list[str]:
    wanted = suggestions.rules_for(tool, tool_input, launch.cwd, launch.allow)
    anchored = rules.anchored(wanted, launch.cwd, launch.home)
    missing = [
        rule for rule, full in zip(wanted, anchored, strict=True) if full not in launch.allow
    ]
    if not missing and refused_by == "nestguard" and launch.reads is not None:
        missing = ["Read"]  # A link or a pattern leads out of the path that the call names.
    return missing
