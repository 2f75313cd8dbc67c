"""The flags and variables that make a tool list a ceiling."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nestguard.claude import reads
from nestguard.claude.arguments import CommandLine, Flag
from nestguard.claude.program import marker
from nestguard.claude.tools import SERVER
from nestguard.config.settings import Limits, Model
from nestguard.policy import rules
from nestguard.policy.permissions import DELEGATE_TOOL, STATUS_TOOL, may_delegate
from nestguard.policy.units import to_usd

# How the name of a claude.ai connector starts in a rule.
CONNECTOR = "claude_ai_"
STATUS_RULE = "Bash(nestguard status *)"
# Makes any `claude` that no supervisor started fail to reach the API, even with `--bare`.
TRAP_VARIABLE, TRAP = "ANTHROPIC_UNIX_SOCKET", "/dev/null/start-claude-through-nestguard"

# How many calls of one turn Claude Code runs together.
USUAL_PARALLEL_CALLS = 10

# Fixed text, so that all runs share one cached prompt prefix.
BRIEFING = (
    "You run under nestguard. If your task is not fully done, say so with the status tool. "
    "To delegate, use the delegate tool if you have it, and in a script "
    '`nestguard run --label NAME -- -p "task" --allowedTools "TOOLS"`. '
    "A child's failure counts as yours unless a retry with its task ID succeeds. "
    "When a call is refused, do what the refusal says."
)
_STATUS_REQUIRED = "Your run fails unless you report with the status tool before you finish."

_REPLACED = {
    *("--allowedTools", "--append-system-prompt", "--disallowedTools", "--effort"),
    *("--fallback-model", "--include-partial-messages", "--input-format", "--max-budget-usd"),
    *("--model", "--output-format", "--permission-mode", "--print", "--tools", "--verbose"),
    # It only lets a later request choose the bypass mode.
    "--allow-dangerously-skip-permissions",
}


class Launch(NamedTuple):
    """What a run asks of `claude`. Paths in rules are absolute."""

    program: str
    line: CommandLine
    cwd: str
    tools: list[str]
    allow: list[str]
    deny: list[str]
    model: Model
    # The job's handbook and description, for the system prompt.
    role: str = ""
    requires_status: bool = False
    # The patterns of `--protect`. `deny` has a rule for each.
    protect: Sequence[str] = ()
    # Set when reads are narrowed; see `reads.py`.
    reads: list[str] | None = None
    # For a nested plain `claude` call that names no tools, and so gets what the settings allow.
    inherits_list: bool = False
    # Whether `max_depth` allows it a child.
    has_level_left: bool = False
    # Those of `tools` that are offered only because a listed tool depends on them.
    implied: Sequence[str] = ()
    # For `--sandbox`, as in `Permissions`; see `confinement.py`.
    domains: list[str] | None = None
    writable: Sequence[str] = ()
    temporary: Sequence[str] = ()

    # The rest is learnt from the owner's settings; see `permissions.py`.
    home: str = ""
    user_folder: str = ""
    # Each source of settings, weakest first, with the folder that its `/path` rules start from.
    sources: Sequence[tuple[str, Mapping[str, Any]]] = ()
    ask: Sequence[str] = ()
    # No hook fires then, though `claude` says that it has taken them.
    is_bare: bool = False
    only_listed_servers: bool = True
    hidden: Sequence[str] = ()
    agent_servers: Sequence[str] = ()
    # Set when the owner's settings files are off: the parts of them to pass back in.
    carried_settings: Mapping[str, Any] | None = None

    @property
    def offers_status(self) -> bool:
        """A run with no tools stays without, unless it must report."""
        is_denied = not {"mcp__*", f"mcp__{SERVER}", STATUS_TOOL}.isdisjoint(self.deny)
        return bool(self.tools or self.allow or self.requires_status) and not is_denied

    @property
    def offers_delegate(self) -> bool:
        """Not in plan mode, which must change nothing."""
        is_possible = self.has_level_left and self.mode != "plan"
        return is_possible and may_delegate(self.allow, [*self.deny, *self.ask])

    @property
    def own_tools(self) -> list[str]:
        """Those that nestguard serves."""
        offers = {STATUS_TOOL: self.offers_status, DELEGATE_TOOL: self.offers_delegate}
        return [tool for tool, is_offered in offers.items() if is_offered]

    @property
    def all_allowed(self) -> list[str]:
        """Its list, and what the run may do besides."""
        return [*self.allow, *([STATUS_RULE] if "Bash" in self.tools else []), *self.own_tools]

    @property
    def implied_reads(self) -> list[str] | None:
        """Where an unlisted Read may go: where the listed tools write. None for no limit."""
        writes_anywhere = {"Edit", "NotebookEdit", "Write"} & set(self.allow)
        if "Read" not in self.implied or writes_anywhere:
            return None
        return reads.of_paths(self.allow)

    @property
    def mcp_servers(self) -> list[str]:
        return sorted(rules.servers(self.allow) - {SERVER})

    @property
    def lists_connector(self) -> bool:
        return any(name.startswith(CONNECTOR) for name in self.mcp_servers)

    @property
    def needs_managed_rules(self) -> bool:
        """Not where each offered tool is allowed whole, since no rule can add to `--tools`.

        `claude` then starts 15 ms sooner, and needs no fallback under an administrator's policy.
        """
        if self.domains is not None:
            return True
        whole = set(self.tools) <= set(self.allow) and not self.mcp_servers
        # The flag cuts a rule at its first closing bracket.
        return not whole or any(rule.count(")") > 1 for rule in self.deny)

    @property
    def sandbox_settings(self) -> dict[str, Any]:
        if self.domains is None:
            return {"autoAllowBashIfSandboxed": False}
        return {
            "enabled": True,
            "failIfUnavailable": True,
            "allowUnsandboxedCommands": False,
            "autoAllowBashIfSandboxed": False,
            "network": {"allowedDomains": self.domains, "allowManagedDomainsOnly": True},
        }

    @property
    def may_move(self) -> bool:
        return self.line.has("--worktree") or "EnterWorktree" in self.tools

    @property
    def mode(self) -> str:
        return "plan" if self.line.last("--permission-mode") == "plan" else "dontAsk"


def _ceiling_flags(launch: Launch) -> list[Flag]:
    allow = rules.relative(launch.all_allowed, launch.cwd)
    hidden = launch.hidden if launch.mcp_servers or launch.own_tools else ["mcp__*"]
    deny = rules.relative([*launch.deny, *hidden], launch.cwd)
    if launch.may_move:
        # The relative rules go along into the worktree, and these stay with the main checkout.
        deny = list(dict.fromkeys([*deny, *launch.deny]))
    settings: dict[str, Any] = {
        "permissions": {
            "allow": allow,
            "deny": deny,
            "ask": rules.relative(launch.ask, launch.cwd),
        },
        "sandbox": launch.sandbox_settings,
    }
    if launch.mcp_servers and not launch.lists_connector:
        settings["disableClaudeAiConnectors"] = True
    flags = [] if launch.mcp_servers else [Flag("--strict-mcp-config")]
    if not launch.needs_managed_rules:
        lists = {"--allowedTools": [*launch.tools, *launch.own_tools], "--disallowedTools": deny}
        return [*flags, *(Flag(name, (",".join(each),)) for name, each in lists.items())]
    if launch.carried_settings is not None:
        # Skills can grant tools unless managed rules are in force.
        flags += [Flag("--disable-slash-commands"), Flag("--add-dir", (launch.cwd,))]
        return [*flags, Flag("--setting-sources", ("",)), Flag("--settings", (_json(settings),))]
    settings["allowManagedPermissionRulesOnly"] = True
    if launch.only_listed_servers:
        settings["allowManagedMcpServersOnly"] = True
        settings["allowedMcpServers"] = [{"serverName": name} for name in launch.mcp_servers]
    return [*flags, Flag("--managed-settings", (_json(settings),))]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def system_prompt(launch: Launch) -> str:
    paragraphs = [BRIEFING] if "Bash" in launch.tools or launch.offers_delegate else []
    if launch.role:
        paragraphs.append(launch.role)
    if launch.requires_status:
        paragraphs.append(_STATUS_REQUIRED)
    if own := launch.line.last("--append-system-prompt"):
        paragraphs.append(own)
    return "\n\n".join(paragraphs)


def command(launch: Launch, run_id: str, cap: int) -> list[str]:
    """The prompt is no part of it: that goes over stdin, once the ceiling is confirmed."""
    valued = {
        "--input-format": "stream-json",
        "--output-format": "stream-json",
        "--max-budget-usd": f"{to_usd(cap):.6f}".rstrip("0").rstrip("."),
        "--permission-mode": launch.mode,
        "--model": launch.model.model,
        "--fallback-model": launch.model.fallback_model,
        "--effort": launch.model.effort,
        "--append-system-prompt": system_prompt(launch),
    }
    flags = [
        *(flag for flag in launch.line.flags if flag.name not in _REPLACED),
        Flag("--verbose"),
        # The deltas tell a long answer from a stalled one.
        Flag("--include-partial-messages"),
        Flag("--tools", (",".join(launch.tools),)),
        *(Flag(name, (value,)) for name, value in valued.items() if value),
        *_ceiling_flags(launch),
    ]
    return [launch.program, "-p", *(word for f in flags for word in f.spelled()), marker(run_id)]


def variables(launch: Launch, limits: Limits) -> dict[str, str]:
    """Variables that the owner's settings must not override."""
    pinned = {
        "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1",
        "CLAUDE_CODE_MAX_CONCURRENT_SUBAGENTS": str(limits.subagent_parallel),
        "CLAUDE_CODE_MAX_SUBAGENT_SPAWN_DEPTH": str(max(1, limits.subagent_depth)),
        # It would wait out a usage limit, which looks like a hang.
        "CLAUDE_CODE_RETRY_WATCHDOG": "0",
    }
    if launch.offers_delegate and limits.max_parallel > USUAL_PARALLEL_CALLS:
        pinned["CLAUDE_CODE_MAX_TOOL_USE_CONCURRENCY"] = str(limits.max_parallel)
    if launch.carried_settings is not None:
        pinned["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
    return pinned
