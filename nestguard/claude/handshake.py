"""What is confirmed with a new `claude` before it gets the prompt, while nothing is spent.

These are generators, free of I/O: each yields requests, and is sent their answers.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nestguard.claude import confinement, login, mcp, permissions, program, protocol, sandbox, tools
from nestguard.claude.host import Host
from nestguard.claude.launch import Launch
from nestguard.claude.protocol import Answer
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.usage import ByModel

_LONGEST_TIMER_MS = 2**31 - 1

T = TypeVar("T")
# Each request's subtype, with its fields. No request at all asks for a short pause.
Requests = Mapping[str, Mapping[str, object]]
Exchange = Generator[Requests, list[Answer], T]


class Expected(NamedTuple):
    """What a run requires of its `claude`, besides the launch."""

    # The billing route that a job insists on.
    billing: str | None
    # The variables that must be in force, given those that the owner's settings set.
    pinned: Callable[[Mapping[str, str]], Mapping[str, str]]
    # Whether MCP servers may still be waited for.
    has_time: Callable[[], bool]
    # Used only in Claude Code's sandbox.
    reporting: sandbox.Reporting = sandbox.Reporting()
    # The variables that it would have had without nestguard, but for those of the settings.
    env: Mapping[str, str] = {}
    # Which of these variables `--sandbox` hides.
    secrets: Callable[[Mapping[str, str]], Sequence[str]] = lambda _: ()


class Confirmed(NamedTuple):
    version: str
    billing: str
    exact_readings: bool
    # What a resumed session had cost before.
    baseline: ByModel
    # The `env` of the owner's settings, which may hold secrets.
    variables: Mapping[str, str]
    # Where `claude` works, which `--worktree` changes.
    folder: str
    notices: list[str]
    # The owner's settings, as they are in force.
    settings: Mapping[str, Any]
    # Its answer to `initialize`.
    hello: Answer


def handshake(launch: Launch, expected: Expected, host: Host) -> Exchange[Confirmed | Launch]:
    """Returns another launch where the owner's settings call for other flags."""
    if launch.carried_settings:
        # Over the socket, since they may hold secrets, and arguments are public.
        yield {"apply_flag_settings": {"settings": launch.carried_settings}}
    # A subagent's text is the only sign that its response broke, and was not counted.
    initialize: dict[str, object] = {"hooks": protocol.hooks(), "forwardSubagentText": True}
    if launch.own_tools:
        initialize["sdkMcpServers"] = [tools.SERVER]
        # A child has a timeout of its own, and may take hours.
        initialize["sdkMcpServerConfigs"] = {tools.SERVER: {"timeout": _LONGEST_TIMER_MS}}
    requests = {"initialize": host.merged(initialize, launch), "get_settings": {}}
    if launch.needs_managed_rules:
        requests["list_permission_rules"] = {}
    hello, settings, *listed = yield requests
    version = yield from _supported_version(hello)
    right = permissions.amended(launch, (listed[0] or {}).get("state")) if listed else launch
    servers: list[dict[str, Any]] | None = None
    if right == launch and (launch.mcp_servers or launch.line.has("--mcp-config")):
        status = yield from _mcp_status(launch, expected, host)
        servers = None if status is None else list(status.get("mcpServers", ()))
        right = mcp.hiding_unlisted(launch, servers or ())
        if mcp.awaits_connectors(launch, status or {}):
            right = mcp.without_connectors(right)
    folder = (yield from _worktree()) if launch.line.has("--worktree") else launch.cwd
    if right != launch:
        return _reusing_worktree(right, folder)

    effective = (settings or {}).get("effective") or launch.carried_settings or {}
    variables = {name: str(value) for name, value in (effective.get("env") or {}).items()}
    if launch.domains is None:
        permissions.check_sandbox(effective, launch)
    if sandbox.confines(effective, launch):
        pinned = {**expected.pinned(variables), **expected.reporting.variables}
        yield from _open_sandbox(settings or {}, launch, expected, {**variables, **pinned})
    elif variables:
        yield from _pin_variables(variables, expected.pinned(variables))
    gated = hello is not None and hello.get("hooks_applied") is not False
    if not gated and "Agent" in launch.tools:
        raise Refusal(
            Cause.TOOLS,
            "this claude takes no hooks from nestguard, so an agent file could widen the tool "
            "list; remove Agent from it, or update Claude Code",
        )
    permissions.require_hooks(launch, hooks_fire=gated and not launch.is_bare)
    account = (hello or {}).get("account") or {}
    notices = [] if servers is None else mcp.check(launch, servers)
    if expected.billing is None and (displaced := login.displaced_subscription(account)):
        notices.append(displaced)
    return Confirmed(
        version=version,
        billing=_billing_route(account, expected.billing),
        exact_readings=login.exact_readings_are_local(account),
        baseline=(yield from _baseline()) if launch.line.resumes else {},
        variables=variables,
        folder=folder,
        settings=effective,
        hello=hello,
        notices=notices,
    )


def _supported_version(hello: Answer) -> Exchange[str]:
    if not (version := (hello or {}).get("claude_code_version")):
        (answer,) = yield {"get_binary_version": {}}
        version = (answer or {}).get("version", "")
    if problem := program.too_old(str(version)):
        raise UsageError(f"{problem}; run `claude update`")
    return str(version)


def _mcp_status(launch: Launch, expected: Expected, host: Host) -> Exchange[Answer]:
    """Waits until the listed ones have connected or failed. None if `claude` cannot say."""
    while True:
        (status,) = yield {"mcp_status": {}}
        if status is None:
            return None
        servers = status.get("mcpServers", ())
        is_pending = mcp.is_pending(launch, servers)
        if host.is_open:
            is_pending |= mcp.awaits_host(launch, host.asks_for.get("sdkMcpServers", ()), servers)
        if not ((is_pending or mcp.awaits_connectors(launch, status)) and expected.has_time()):
            return status
        yield {}


def _worktree() -> Exchange[str]:
    (answer,) = yield {"list_permission_rules": {}}
    if not (folder := ((answer or {}).get("state") or {}).get("originalCwd")):
        raise UsageError("this claude does not say where its --worktree is; update Claude Code")
    return str(folder)


def _reusing_worktree(launch: Launch, folder: str) -> Launch:
    """Without a name, each start would leave another worktree behind."""
    _, is_usual, name = folder.rpartition("/.claude/worktrees/")
    if not (is_usual and launch.line.has("--worktree")) or launch.line.last("--worktree"):
        return launch
    return launch._replace(line=launch.line.without("--worktree").with_flag("--worktree", name))


def _pin_variables(theirs: Mapping[str, str], pinned: Mapping[str, str]) -> Exchange[None]:
    """The `env` of a settings file beats the process's environment, and so must be overruled."""
    if clashing := sorted(theirs.keys() & pinned.keys()):
        (done,) = yield {"apply_flag_settings": {"settings": {"env": {**theirs, **pinned}}}}
        if done is None:
            raise UsageError(
                f"Claude Code's settings set {clashing[0]}, which this version does not let "
                "nestguard overrule; remove it there, or update Claude Code"
            )


def _open_sandbox(
    settings: Mapping[str, Any], launch: Launch, expected: Expected, env: Mapping[str, str]
) -> Exchange[None]:
    needs = expected.reporting
    if launch.domains is None:
        wanted = sandbox.opening(settings, needs)
    else:
        wanted = confinement.settings(
            launch, needs.inbox, expected.secrets({**expected.env, **env})
        )
    yield {"apply_flag_settings": {"settings": {**wanted, "env": env}}}
    (now,) = yield {"get_settings": {}}
    effective = (now or {}).get("effective") or {}
    if launch.domains is not None:
        confinement.require_closed(effective, launch, needs.inbox)
    sandbox.require_open(effective, launch, needs)


def _billing_route(account: Mapping[str, Any], wanted: str | None) -> str:
    route, source = login.billing(account)
    if wanted not in (None, route):
        hint = "unset that" if route == "api" else login.LOGIN_HINT
        raise Refusal(
            Cause.LOGIN, f'billing is "{wanted}", but this run would use {source}; {hint}'
        )
    return route


def _baseline() -> Exchange[ByModel]:
    (answer,) = yield {"get_usage": {"skip_behaviors": True}}
    if (baseline := protocol.usage_totals(answer)) is None:
        raise UsageError(
            "this claude cannot say what the resumed session has cost so far; update Claude Code"
        )
    return baseline
