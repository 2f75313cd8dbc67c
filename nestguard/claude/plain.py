"""What plain `claude -p` gives a model that no tool list names."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from nestguard.claude.arguments import ACCEPT_EDITS, CommandLine, Flag
from nestguard.claude.permissions import read_settings, texts, user_folder
from nestguard.claude.tools import SERVER
from nestguard.config.text import read_text
from nestguard.policy import rules
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.permissions import UNGUARDABLE, matching_rule
from nestguard.policy.runs import Permissions

# These work without a rule: Bash for commands that only read.
_NEED_NO_RULE = ("Bash", "Skill")
# `acceptEdits` approves these too. It approves some `sed`, but a rule would let that run commands.
_FILE_COMMANDS = [f"Bash({name} *)" for name in ("cp", "mkdir", "mv", "rm", "rmdir", "touch")]


def implied(offered: Sequence[str], permissions: Permissions) -> list[str]:
    """The unlisted tools that the listed ones depend on. They get no rule, so that Claude Code
    allows them no more than it does in any run, and no child can be granted them."""
    allow, needed = permissions.tools or [], []
    # A file must be read before it is changed, and a server's long answer is saved to a file.
    servers = {rule.split("__")[1] for rule in allow if rule.startswith("mcp__")} - {SERVER}
    if servers or not {"Edit", "NotebookEdit", "Write"}.isdisjoint(offered):
        needed.append("Read")
    # All of Bash can kill a background command.
    if "Monitor" in offered or ("Bash" in offered and "Bash" not in allow):
        needed.append("TaskStop")
    if "EnterWorktree" in offered:
        needed.append("ExitWorktree")
    return [t for t in needed if t not in offered and not matching_rule(t, {}, permissions.deny)]


def _folders(cwd: str, line: CommandLine) -> list[str]:
    added = (os.path.join(cwd, os.path.expanduser(each)) for each in line.values("--add-dir"))
    return [cwd, *map(os.path.normpath, added)]


def _edit_rules(cwd: str, line: CommandLine) -> list[str]:
    return [str(rules.path_rule("Edit", folder, "**")) for folder in _folders(cwd, line)]


def with_list(cwd: str, line: CommandLine, listed: Sequence[str]) -> CommandLine:
    """With `listed` in the place of a bypass or of a missing list."""
    flags = [flag for flag in line.flags if not flag.is_bypass and flag != ACCEPT_EDITS]
    if any(flag.is_bypass for flag in line.flags) or not line.has("--allowedTools"):
        flags = [flag for flag in flags if flag.name != "--allowedTools"]
    elif ACCEPT_EDITS in line.flags:
        listed = rules.common([*_edit_rules(cwd, line), *_FILE_COMMANDS], listed)
    else:
        return line
    return line._replace(flags=[*flags, Flag("--allowedTools", tuple(listed) or ("",))])


def check_mode(
    cwd: str, line: CommandLine, permissions: Permissions, only: Sequence[str] | None
) -> None:
    """Refuse `acceptEdits` where it would grant more than the list. `only` is from `--tools`."""
    if line.last("--permission-mode") != "acceptEdits":
        return
    allow = permissions.tools or []
    by_path = [rule for rule in allow if rule != "Edit"]
    may_edit_all = all(rules.within(rule, by_path) for rule in _edit_rules(cwd, line))
    granted = _FILE_COMMANDS if may_edit_all else ["Edit", "Write", *_FILE_COMMANDS]
    missing = [
        rule
        for rule in granted
        if not rules.within(rule, [*allow, *permissions.deny])
        and (only is None or rules.Rule.of(rule).tool in only)
    ]
    # With no tool that edits, the job cannot do what its mode is there for.
    if only is not None and {"Bash", "Edit", "Write"}.isdisjoint(only):
        missing = ["Edit", "Write"]
    if missing:
        raise Refusal(
            Cause.TOOLS,
            "--permission-mode acceptEdits grants more than the tool list; remove it, "
            f'or add "{",".join(missing)}" to --allowedTools',
        )


def tools(
    cwd: str, line: CommandLine, env: Mapping[str, str], parent: Permissions
) -> tuple[list[str], list[str]]:
    """The rules and the offered tools of a call that names none, within its parent's ceiling."""
    wanted = [
        "Agent",
        *(str(rules.path_rule("Read", folder, "**")) for folder in _folders(cwd, line)),
        *_allowed_by_settings(cwd, line, env),
        *_allowed_by_command(cwd, line, env),
    ]
    if _mode(cwd, line, env) == "acceptEdits":
        wanted += [*_edit_rules(cwd, line), *_FILE_COMMANDS]
    allow = rules.common([rule for rule in wanted if rule not in UNGUARDABLE], parent.ceiling)
    if "Bash" not in allow:
        allow = [rule for rule in allow if rules.Rule.of(rule).tool != "Monitor"]
    offered = {*rules.offered(allow)} & {*rules.offered(wanted)}
    offerable = _NEED_NO_RULE if parent.ceiling is None else rules.offered(parent.ceiling)
    return allow, sorted(offered | {tool for tool in _NEED_NO_RULE if tool in offerable})


def with_plan_mode(cwd: str, line: CommandLine, env: Mapping[str, str]) -> CommandLine:
    """Where the settings choose plan mode, their allow rules must change nothing either."""
    if _mode(cwd, line, env) != "plan":
        return line
    return line.with_flag("--permission-mode", "plan")


def _mode(cwd: str, line: CommandLine, env: Mapping[str, str]) -> str | None:
    mode = None
    for _, settings in read_settings(cwd, line, env, line.last("--setting-sources")):
        if isinstance(table := settings.get("permissions"), dict):
            mode = table.get("defaultMode", mode)
    return line.last("--permission-mode") or mode


def _allowed_by_settings(cwd: str, line: CommandLine, env: Mapping[str, str]) -> Iterator[str]:
    git_folder = _git(cwd, env, "rev-parse", "--path-format=absolute", "--git-common-dir")
    top = git_folder.removesuffix("/.git") or cwd
    names = _source_names(line)
    # What a repository brings along counts only once the owner has accepted its folder.
    if not _is_trusted(top, env):
        names.discard("project")
        if git_folder and _git(top, env, "ls-files", "--", "*.claude/settings.local.json"):
            names.discard("local")
    sources = list(read_settings(cwd, line, env, ",".join(names)))
    if "local" in names and top != cwd:
        sources += read_settings(top, CommandLine([], []), env, "local")
    for root, settings in sources:
        table = settings.get("permissions")
        if isinstance(table, dict):
            yield from rules.anchored(_valid(texts(table.get("allow"))), cwd, env["HOME"], root)


def _source_names(line: CommandLine) -> set[str]:
    chosen = line.last("--setting-sources")
    return {"user", "project", "local"} if chosen is None else {*rules.split(chosen)}


def _valid(listed: Sequence[str]) -> Iterator[str]:
    """Claude Code passes over a rule that means nothing, too."""
    for text in listed:
        with contextlib.suppress(UsageError):
            if rules.split(text) == [text]:
                yield from rules.parse(text)


def _allowed_by_command(cwd: str, line: CommandLine, env: Mapping[str, str]) -> list[str]:
    """The `allowed-tools` of the skill or command that the prompt argument calls."""
    called = re.match(r"/([\w:-]+)(?:\s|$)", line.prompt or "")
    if called is None or line.has("--disable-slash-commands", "--safe-mode"):
        return []
    name = called[1].replace(":", "/")
    folders = {"user": user_folder(env), "project": os.path.join(cwd, ".claude")}
    for file in (f"skills/{name}/SKILL.md", f"commands/{name}.md"):
        for source, folder in folders.items():
            if source in _source_names(line) and os.path.isfile(path := f"{folder}/{file}"):
                return rules.anchored(_valid(_declared_tools(read_text(path))), cwd, env["HOME"])
    return []


def _declared_tools(markdown: str) -> list[str]:
    """From the front matter, where they are a string or a list of either YAML style."""
    front = re.match(r"---\s*\n(.*?)\n---", markdown, re.S)
    value = re.search(r"(?m)^allowed-tools:(.*(?:\n[ -].*)*)", front[1] if front else "")
    words = rules.split(re.sub(r"\s#.*", "", value[1])) if value else []
    return [word.strip("[]\"'") for word in words]


def _git(folder: str, env: Mapping[str, str], *arguments: str) -> str:
    """Empty outside a repository, and without git."""
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False)
    except OSError:
        return ""
    return os.fsdecode(done.stdout).removesuffix("\n")


def _is_trusted(folder: str, env: Mapping[str, str]) -> bool:
    path = os.path.join(env.get("CLAUDE_CONFIG_DIR") or env["HOME"], ".claude.json")
    try:
        with open(path, "rb") as file:
            return json.load(file)["projects"][folder]["hasTrustDialogAccepted"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False
