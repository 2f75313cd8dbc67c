"""A run's permissions and the tools that its model is offered, from its call."""

import glob
import os
from collections.abc import Sequence
from typing import NamedTuple

from nestguard.claude import plain, reads
from nestguard.claude.arguments import CommandLine
from nestguard.policy import permissions, rules
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import Kind, Permissions
from nestguard.supervisor import parent
from nestguard.supervisor.call import Call
from nestguard.supervisor.process import env
from nestguard.supervisor.proposing import with_proposal


def listed_tools(call: Call, on_the_line: Sequence[str] = ()) -> list[str] | None:
    """The call's own list, or else its job's."""
    given = call.options.allowed_tools
    if given is not None or on_the_line:
        return call.anchored(rules.parse([*(given or ()), *on_the_line]))
    if "allowed_tools" not in call.settings.stated(call.run.label):
        return None
    return call.job.allowed_tools and call.anchored(call.job.allowed_tools)


def _default_tools(call: Call, level: int) -> list[str] | None:
    """The list of the level or of the whole file, as far as the parent has its tools."""
    default = call.settings.job("", level).allowed_tools
    if not default:
        return default
    return rules.common(call.anchored(default), call.inherited.ceiling)


def _with_defaults(call: Call) -> tuple[Call, list[str] | None]:
    """For a `claude` with no list. It may hand down the defaults of the levels below it."""
    allow = _default_tools(call, call.run.level)
    if allow is None:
        return call, None
    wanted = call.anchored(call.job.allowed_tools or [])
    if wanted and not allow:
        return call, wanted  # It is refused as too wide, since it could do nothing.
    missing = [rule for rule in wanted if not rules.within(rule, allow)]
    if missing and wanted != call.anchored(call.settings.values.get("allowed_tools", [])):
        call.notices.append(
            f"the parent lacks {', '.join(rules.relative(missing, call.run.cwd))} of "
            f"[levels.{call.run.level}]; add that to the parent's delegate_tools"
        )
    if not call.job.delegate_tools:
        levels = range(call.run.level + 1, call.run.max_depth + 1)
        below = [rule for level in levels for rule in _default_tools(call, level) or ()]
        call = call._replace(job=call.job._replace(delegate_tools=below))
    return call, allow


def permissions_of(call: Call, tools: list[str] | None, denied: Sequence[str] = ()) -> Permissions:
    options = call.options
    delegated = rules.parse(options.delegate_tools) or call.job.delegate_tools
    deny = [
        *(() if call.parent else call.settings.limits.deny),
        *call.settings.stated(call.run.label).get("deny", ()),
        *rules.parse([*options.disallowed_tools, *denied], deny=True),
    ]
    globs = [(call.here, pattern) for pattern in options.protect]
    globs += [(call.run.cwd, pattern) for pattern in call.job.protect]
    if not all(pattern.strip() for _, pattern in globs):
        raise UsageError("protect is empty; name a file, a folder or a pattern")
    globs = [(folder, os.path.expanduser(pattern)) for folder, pattern in globs]
    deny += [str(rules.path_rule("Edit", folder, pattern)) for folder, pattern in globs]
    protect = [os.path.normpath(os.path.join(glob.escape(f), p)) for f, p in globs]
    delegated = call.anchored(delegated)
    if _is_plain_call_of_job(call):  # It has no option to pass on the job's delegate_tools.
        listed = call.inherited.tools or []
        delegated += [rule for rule in call.inherited.ceiling or () if rule not in listed]
    if tools is not None or delegated:  # Else it hands on its parent's ceiling, with the grant.
        delegated += call.request.grant.delegated
    narrowed = permissions.narrowed(call.inherited, tools, delegated, call.anchored(deny), protect)
    own = reads.scope(delegated if tools is None else tools, call.inherited.reads)
    handed_down = reads.scope([*(tools or ()), *delegated], call.inherited.reads)
    if own is None or handed_down is None:
        return narrowed
    return narrowed._replace(reads=list(dict.fromkeys([*own, *handed_down])))


class Tools(NamedTuple):
    permissions: Permissions
    # The built-in tools that the model is offered: those asked for, and those they depend on.
    offered: list[str]
    implied: list[str]
    reads: list[str] | None
    # Whether it is a plain `claude` call that names no tools.
    is_plain: bool


def _is_plain_call_of_job(call: Call) -> bool:
    """Whether it is in the script of a command job that has a list of the owner's own."""
    above = call.parent
    if not (call.request.adopted and above and above.kind is Kind.EXEC and above.exclusive):
        return False
    return call.inherited.tools is not None and not parent.calling_model(call.ancestors)


def with_list_of_job(call: Call, line: CommandLine) -> CommandLine:
    if not _is_plain_call_of_job(call):
        return line
    above, listed = call.ancestors[-1], call.inherited.tools or []
    changed = plain.with_list(call.run.cwd, line, listed)
    for flag in line.flags:
        notice = f"{flag.spelled()[0]} was dropped; the tools are those of [jobs.{above.label}]"
        if flag not in changed.flags and flag.name != "--allowedTools":
            call.notices[:] = dict.fromkeys([*call.notices, notice])
    return plain.with_plan_mode(call.run.cwd, changed, env.inherited_env())


def tools_of(call: Call, line: CommandLine) -> Tools:
    allow = listed_tools(call, line.values("--allowedTools"))
    if allow is None:
        call, allow = _with_defaults(call)
    named = [value for value in line.values("--tools") if value != "default"]
    is_plain = allow is None and call.request.adopted
    if is_plain:
        allow, offered = plain.tools(call.run.cwd, line, env.inherited_env(), call.inherited)
    elif allow is None and not named:
        raise with_proposal(call, line, "no tool list was given") or Refusal(
            Cause.TOOLS,
            'no tool list was given; add --allowedTools "Read" (or "" for none), '
            f"or allowed_tools to [jobs.{call.run.label}]",
        )
    else:
        allow = allow or []
        offered = rules.offered(allow)
    if granted := call.request.grant.tools:
        allow = list(dict.fromkeys([*allow, *granted]))
        offered = list(dict.fromkeys([*offered, *rules.offered(granted)]))
    if named:
        allow, offered = _only_named(call, allow, named)
    narrowed = permissions_of(call, allow, line.values("--disallowedTools"))
    scope = reads.scope(allow, call.inherited.reads)
    if is_plain:
        # A Read rule in the settings only adds a folder.
        scope = call.inherited.reads
        narrowed = narrowed._replace(reads=scope)
    else:
        plain.check_mode(call.run.cwd, line, narrowed, offered if named else None)
    offered = [tool for tool in offered if tool not in narrowed.deny]
    if call.settings.limits.subagent_depth == 0 and "Agent" in offered:
        offered.remove("Agent")
        if not is_plain:
            call.notices.append("Agent is not offered, because subagent_depth is 0")
    # What `--tools` leaves out, plain `claude` does not offer either.
    implied = [] if named else plain.implied(offered, narrowed)
    return Tools(narrowed, offered, implied, scope, is_plain)


def _only_named(call: Call, allow: list[str], named: list[str]) -> tuple[list[str], list[str]]:
    """The rules and the tools that `--tools` leaves."""
    offered = rules.parse(named)
    if rule := next((name for name in offered if name not in rules.offered(offered)), None):
        raise UsageError(f"--tools takes built-in tools' names; put {rule} in --allowedTools")
    # A Read rule also narrows Grep, Glob and Bash.
    kept = ("mcp__", "Read(") if "Read" not in allow else ("mcp__",)
    allow = [r for r in allow if r.startswith(kept) or {*offered} & {*rules.offered([r])}]
    permissions.require_offerable(call.inherited, offered, allow)
    return allow, offered
