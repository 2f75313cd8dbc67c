"""From a request to a frozen plan: its place in the tree, its limits, its permissions and its
checks. Every step may raise a Refusal, and none writes anything."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from nestguard.claude import arguments, launch, plain, program
from nestguard.claude import permissions as claude_permissions
from nestguard.claude.arguments import CommandLine, Flag
from nestguard.claude.launch import Launch
from nestguard.config import paths, prompts
from nestguard.config.settings import Model, Settings
from nestguard.config.text import decode, read_text
from nestguard.ledger import notices, runs
from nestguard.ledger.database import Ledger
from nestguard.policy import permissions, units
from nestguard.policy.outcomes import Refusal, RunError, UsageError, Verdict, one_line
from nestguard.policy.runs import Kind, Run, Work
from nestguard.supervisor import parent, prompt, sandboxing, status
from nestguard.supervisor.bounds import bounded, max_depth_of
from nestguard.supervisor.call import Call, callers_folder, locate, new_run
from nestguard.supervisor.git import worktrees
from nestguard.supervisor.process import env
from nestguard.supervisor.proposing import with_proposal
from nestguard.supervisor.request import Prompt, Request, StopHandle
from nestguard.supervisor.tool_lists import listed_tools, permissions_of, tools_of, with_list_of_job
from nestguard.supervisor.work import asked_by, default_task, whole_prompt, work_of


class Plan(NamedTuple):
    request: Request
    settings: Settings
    # Root first.
    ancestors: Sequence[Run]
    # The row to register.
    run: Run
    checks: tuple[str, ...]
    require_status: bool
    notices: tuple[str, ...] = ()
    # For `claude` only.
    launch: Launch | None = None
    prompt: Prompt = Prompt()
    attempts: int = 1
    # For a resumed run: the earlier failure that counts again if it reports no STATUS.
    standing: Verdict | None = None

    @property
    def billing(self) -> str | None:
        """The route that the run's job, or else the nearest job above it, insists on."""
        labels = (each.label for each in (self.run, *self.ancestors[::-1]))
        return next(filter(None, (self.settings.job(label).billing for label in labels)), None)


def make_plan(ledger: Ledger, request: Request, ancestors: Sequence[Run], stop: StopHandle) -> Plan:
    """Refusals come in the order in which a caller should hear of them."""
    if request.verdict:
        raise RunError(request.verdict)
    call = locate(ledger, request, ancestors)
    if parent.is_from_hook(ancestors):
        # It must not fail the run, not even by using up `max_runs`.
        request = request._replace(is_counted=False)
        call = call._replace(run=call.run._replace(optional=True))
    if not os.path.isdir(call.run.cwd):
        raise UsageError(f"the working folder {call.run.cwd} does not exist; create or correct it")
    run = call.run._replace(
        status_file=_status_file(call, ledger.home), max_depth=max_depth_of(call)
    )
    call = call._replace(run=run)
    required = call.options.require_status or call.job.require_status
    plan = Plan(request, call.settings, ancestors, run, _checks(call), required)
    plan = _for_claude(call, plan, stop) if run.kind is Kind.CLAUDE else _for_command(call, plan)
    plan = _with_sandbox(call, _with_worktree(call, plan, ledger.home))
    if plan.launch and (call.options.dry_run or not runs.label_has_run(ledger, run.label)):
        call.notices.extend(claude_permissions.hidden_by_list(plan.launch))
    if plan.launch and (notice := _left_out(ledger, call, plan.launch)):
        call.notices.append(notice)
    return plan._replace(notices=tuple(call.notices))


def with_late_prompt(ledger: Ledger, plan: Plan) -> Plan:
    """Once a job's `when` has passed, since that may have written its prompt file."""
    request, wrapped = plan.request, plan.request.wrapped
    if not _has_late_prompt(request, plan.settings):
        return plan
    call = (wrapped or request)._replace(when=None, read_prompt=None)
    late = make_plan(ledger, call, plan.ancestors, StopHandle())
    return plan._replace(
        request=request._replace(wrapped=wrapped and wrapped._replace(read_prompt=late.prompt)),
        run=plan.run._replace(work=late.run.work, task=late.run.task),
        prompt=late.prompt,
    )


def _has_late_prompt(request: Request, settings: Settings) -> bool:
    return request.when is not None and bool(settings.job(request.label).prompt_file)


def _with_sandbox(call: Call, plan: Plan) -> Plan:
    run = sandboxing.confined(plan.run, call.ancestors, call.options, call.settings)
    if plan.launch and sandboxing.is_in_one(run):
        plan = plan._replace(launch=sandboxing.fitted(plan.launch, run, call.ancestors))
    return plan._replace(run=run)


def _with_worktree(call: Call, plan: Plan, home: str) -> Plan:
    run, wraps = plan.run, call.request.wraps
    job = call.settings.job(run.label, run.level)
    merges = call.options.merge or job.merge
    if not (merges or call.options.worktree or job.worktree):
        return plan
    if run.kind is Kind.GROUP and not wraps:
        raise UsageError("a tree() block cannot have a worktree; give one to each run inside")
    if plan.launch and plan.launch.may_move:
        raise UsageError(
            "the run would leave the worktree that nestguard makes for it; "
            "remove claude's own --worktree after the --, and the EnterWorktree tool"
        )
    worktree = worktrees.plan(home, run, call.ancestors, merges=merges)
    work = run.work._replace(stays_apart=not merges)
    # A map or a series of attempts leaves the worktrees to its runs.
    return plan._replace(run=run._replace(work=work, worktree=None if wraps else worktree))


def _left_out(ledger: Ledger, call: Call, wanted: Launch) -> str | None:
    """Said once for a label, and again when other tools are left out. Only the owner can act."""
    if parent.calling_model(call.ancestors) or wanted.inherits_list:
        return None
    notice = claude_permissions.left_out_by_list(wanted, env.inherited_env())
    if notice and not call.options.dry_run and notices.was_given(ledger, call.run.label, notice):
        return None
    return notice


def refused_run(ledger: Ledger | None, request: Request, ancestors: Sequence[Run]) -> Run:
    """As much of a row as can be known without a plan, and if need be without a ledger."""
    options = request.options
    run = new_run(request.kind, request.label, ancestors[-1] if ancestors else None, options.task)
    has_folder = False
    with contextlib.suppress(Refusal, OSError):
        run = run._replace(cwd=callers_folder(request))
        # Even a broken configuration or ledger must not leave yesterday's OK standing.
        if options.status_file and not ancestors:
            status.check_replaceable(path := paths.resolved(run.cwd, options.status_file))
            run = run._replace(status_file=path)
        if ledger:
            call = locate(ledger, request, ancestors)
            run = call.run._replace(status_file=run.status_file)
            has_folder = os.path.isdir(run.cwd)
            if not ancestors and not options.dry_run:
                run = run._replace(settings=runs.store_settings(ledger, call.settings.values))
            run = run._replace(status_file=_status_file(call._replace(run=run), ledger.home))
    work = Work(is_named=options.task is not None, asked=asked_by(request), has_folder=has_folder)
    task = options.task or default_task(run.label, run.cwd, work.asked)
    optional = run.optional or parent.is_from_hook(ancestors)
    return run._replace(work=work, task=task, optional=optional)


def _identified(call: Call, plan: Plan, run: Run, content: object) -> Run:
    """With its work and its task."""
    required = ["--require-status"] if plan.require_status else []
    work = work_of(call.request, content, [*plan.checks, *required])
    is_below_claude = call.parent is not None and call.parent.kind is Kind.CLAUDE
    work = work._replace(is_replayed=bool(call.request.continues) and is_below_claude)
    task = call.options.task or default_task(run.label, run.cwd, work.content)
    return run._replace(work=work, task=task)


def _status_file(call: Call, home: str) -> str:
    if call.options.status_file is not None:
        path = paths.resolved(call.here, call.options.status_file)
        parent.require_access(call.ancestors, path, "Write", "--status-file")
        is_document = os.path.isfile(path) and os.path.getsize(path) > len("PARTIAL\r\n")
        if is_document and parent.calling_model(call.ancestors):
            permissions.require_all_of_bash(call.inherited, f"replacing {path}")
    elif call.job.status_file is not None:
        path = paths.resolved(call.run.cwd, call.job.status_file)
    else:
        return os.path.join(paths.run_folder(home, call.run.id), "STATUS")
    status.check_replaceable(path)
    return path


def checks_of(ledger: Ledger, request: Request, ancestors: Sequence[Run]) -> tuple[str, ...]:
    return _checks(locate(ledger, request, ancestors))


def _checks(call: Call) -> tuple[str, ...]:
    for command in call.options.verify:
        sandboxing.refuse_below_a_model(
            call.ancestors, "verify", "leave it out, and check it yourself"
        )
        permissions.require_command(call.inherited, command, "--verify")
    of_job = [call.job.verify] if call.job.verify else []
    return tuple(dict.fromkeys([*of_job, *call.options.verify]))


def _for_command(call: Call, plan: Plan) -> Plan:
    """For an `exec` or a group."""
    request, command = call.request, shlex.join(call.request.argv)
    if request.kind is Kind.EXEC:
        if not request.argv:
            raise UsageError("no command was given; put it after --")
        sandboxing.refuse_below_a_model(call.ancestors, "the command", "run it with Bash")
        permissions.require_command(call.inherited, command, "the command")
    run = bounded(call, arguments.parse(request.argv if request.wraps else ()))._replace(
        permissions=permissions_of(call, listed_tools(call))._replace(
            serves_model=request.serves_model
        ),
    )
    return plan._replace(run=_identified(call, plan, run, command))


def _for_claude(call: Call, plan: Plan, stop: StopHandle) -> Plan:
    job, limits = call.job, call.settings.limits
    line = _command_line(call)
    run = bounded(call, line)
    tools = tools_of(call, line)
    if tools.is_plain:
        line = plain.with_plan_mode(run.cwd, line, env.inherited_env())
    if not plan.checks and limits.verify_from_level and run.level >= limits.verify_from_level:
        raise UsageError(
            f"from L{limits.verify_from_level} down every run needs a check; "
            "add --verify COMMAND, or do the work yourself"
        )
    asked = _prompt(call, line, run.deadline, stop)
    if asked.stream_start is None:
        if not asked.text and (retried := _command_line(call, lacks_prompt=True)).prompt:
            line, asked = retried, prompt.of_text(retried.prompt)
        prompt.check(asked, call.ancestors, run.cwd)
    attempts, max_attempts = _attempts(call, asked)
    choices = (
        line.last(f"--{name.replace('_', '-')}")
        or getattr(call.options, name)
        or getattr(job, name)
        for name in Model._fields
    )
    return plan._replace(
        run=_identified(call, plan, run, whole_prompt(asked, line))._replace(
            permissions=tools.permissions,
            max_attempts=max_attempts,
        ),
        prompt=asked,
        attempts=attempts,
        launch=Launch(
            program=program.locate(job.claude),
            line=line,
            cwd=run.cwd,
            tools=sorted([*tools.offered, *tools.implied]),
            implied=tools.implied,
            allow=tools.permissions.tools or [],
            deny=tools.permissions.deny,
            protect=tools.permissions.protect,
            inherits_list=tools.is_plain,
            reads=tools.reads,
            model=Model(*choices),
            role=prompts.describe(job),
            requires_status=plan.require_status,
            has_level_left=run.level < run.max_depth,
        ),
    )


def _command_line(call: Call, *, lacks_prompt: bool = False) -> CommandLine:
    """The caller's, after the job's flags."""
    job, attempt = call.job, call.request.attempt
    own = arguments.parse(call.request.argv, lacks_prompt=lacks_prompt)
    schema = [Flag("--json-schema", (read_text(job.output_schema),))] if job.output_schema else []
    line = CommandLine([*schema, *arguments.parse(job.claude_args).flags, *own.flags], own.words)
    if attempt and attempt.is_retry:
        line = line.for_another_start()
    line = with_list_of_job(call, line)
    if flag_text := arguments.bypassing_flag(line):
        problem = f"{flag_text} bypasses the tool list, so remove it"
        if refusal := with_proposal(call, line, problem):
            raise refusal
    arguments.check(line)
    for flag in own.flags:
        if flag.name in arguments.NEED_ALL_OF_BASH:
            permissions.require_all_of_bash(call.inherited, flag.name)
            sandboxing.refuse_below_a_model(call.ancestors, f"what {flag.name} loads", "remove it")
    return line


def _prompt(call: Call, line: CommandLine, deadline: float, stop: StopHandle) -> Prompt:
    request = call.request
    if request.attempt:
        return request.attempt.prompt
    if request.read_prompt:
        return request.read_prompt
    if _has_late_prompt(request, call.settings):
        return prompt.of_text(f"(the text of {call.job.prompt_file}, after `when` has run)")
    given, piped = prompt.given_prompt(request, line, call.ancestors), ""
    if given is None and prompt.may_stream(request, line):
        data, is_complete = prompt.start_stream(call.inherited)
        if not is_complete:
            return Prompt(stream_start=data)
        piped = decode(data, "stdin", call.options.encoding)
    elif request.reads_stdin and not (given is not None and call.options.dry_run):
        data = prompt.read_stdin(given is not None, deadline, stop, call.notices)
        piped = decode(data, "stdin", call.options.encoding)
    return prompt.assemble(request, given, piped, line, call.job)


def _attempts(call: Call, asked: Prompt) -> tuple[int, int]:
    """How many this call makes, and the limit to record: 0 where none was asked for."""
    limit = call.options.attempts or call.job.attempts or 0
    if call.request.attempt:
        return 1, call.request.attempt.limit
    if limit > 1 and any(above.max_attempts > 1 for above in call.ancestors):
        call.notices.append("one attempt only, because a run above it retries")
        return 1, 0
    if limit > 1 and asked.stream_start is not None:
        call.notices.append("one attempt only, because stdin stays open and cannot be replayed")
        return 1, 0
    return limit or 1, limit


def describe(plan: Plan) -> dict[str, Any]:
    """What a dry run shows."""
    run, argv = plan.run, plan.request.argv
    assert run.permissions is not None
    if plan.launch:
        fitted = claude_permissions.with_owner_rules(plan.launch, env.inherited_env())
        argv = launch.command(fitted, run.id, run.cap)
    worktree = {}
    if run.worktree:
        worktree = {
            "worktree_of": run.worktree.callers_top,
            "merge_into": run.worktree.target or None,
        }
    return {
        "run": run.key,
        "level": run.level,
        "max_depth": run.max_depth,
        "cap_usd": units.to_usd(run.cap),
        "tree_usd": run.budget and units.to_usd(run.budget),
        "timeout": units.format_seconds(run.deadline - run.created),
        "folder": run.cwd,
        **worktree,
        "tools": plan.launch.tools if plan.launch else None,
        "allow": run.permissions.tools,
        "ceiling": run.permissions.ceiling,
        "deny": run.permissions.deny,
        "sandbox_domains": run.permissions.domains,
        "when": plan.request.when,
        "verify": list(plan.checks),
        "prompt": one_line(plan.prompt.text, 200) or None,
        "command": shlex.join(argv),
    }
