"""A run's `claude`, launched until its flags fit the owner's settings."""

import functools
import signal
from collections.abc import Callable, Mapping

from nestguard.claude import commands, launch, owner_hooks, permissions
from nestguard.claude.launch import Launch
from nestguard.policy.budget import UNSEEN_PRICE
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.supervisor import delegation, hosting, recovery
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.process.env import pinned
from nestguard.supervisor.process.spawn import Child
from nestguard.supervisor.request import Request, StopHandle
from nestguard.supervisor.result import Result
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Ending

MAX_LAUNCHES = 5


def run_claude(
    supervisor: Supervisor, processes: Processes, supervise: Callable[[Request, StopHandle], Result]
) -> Ending:
    assert supervisor.plan.launch is not None
    wanted = permissions.with_owner_rules(supervisor.plan.launch, supervisor.env)
    children = delegation.Children(supervise, supervisor.ledger.home)
    host = hosting.host_of(supervisor)
    for _ in range(MAX_LAUNCHES):
        child = _start(supervisor, processes, wanted)
        # It takes 3 ms to load, which `claude` so spends on starting.
        from nestguard.supervisor.runners.conversation import Conversation

        variables = functools.partial(_pinned, supervisor, wanted)
        process = Conversation(supervisor, processes, wanted, child, variables, children, host)
        try:
            code = processes.follow(process.tick, process.wind_down)
        finally:
            children.stop(recovery.ORPHANED)
        process.session.exited()
        again = process.session.relaunch or process.launch_for_older_cli()
        if again is None or supervisor.stop_reason:
            return process.ending(code)
        wanted = again
    raise Refusal(Cause.TOOLS, "Claude Code's settings keep changing; try again when they rest")


def _start(supervisor: Supervisor, processes: Processes, wanted: Launch) -> Child:
    run = supervisor.run
    # Claude Code's own cap ends the run at once. Where subagents spend it, a root must go on
    # to its answer, and the gate holds the cap.
    has_margin = supervisor.account.is_root and "Agent" in wanted.tools
    argv = launch.command(wanted, run.id, run.cap + (UNSEEN_PRICE if has_margin else 0))
    child = Child(
        argv, {**supervisor.claude_env, **_pinned(supervisor, wanted, {})}, run.cwd, duplex=True
    )
    processes.adopt(child, signal.SIGINT)  # On no other does it report its cost.
    return child


def _pinned(
    supervisor: Supervisor, wanted: Launch, from_settings: Mapping[str, str]
) -> dict[str, str]:
    run = supervisor.run
    env = {**supervisor.claude_env, **from_settings}
    with supervisor.ledger.reporting_errors():
        ties = pinned(run, supervisor.ledger.home, env)
    limits = supervisor.plan.settings.limits
    root = (*supervisor.plan.ancestors, run)[0]
    limits = limits._replace(max_parallel=root.max_parallel or limits.max_parallel)
    return {
        **ties,
        **launch.variables(wanted, limits),
        **commands.variables(env, run.deadline - run.created),
        owner_hooks.MARKER: run.id,
    }
