"""The one blocking engine behind the command line and the library."""

from __future__ import annotations

import contextlib
import os
import shlex

from nestguard.claude import ceiling, launch
from nestguard.config import places
from nestguard.config.settings import Settings, find_files, load_files
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.policy import rights, units
from nestguard.policy.outcomes import OK, Refusal, WrongCall
from nestguard.policy.runs import Kind, Run
from nestguard.supervisor import environment, lineage, plan_claude, reaper, settlement, status_file
from nestguard.supervisor.node import Node, verdict_for
from nestguard.supervisor.plan import Plan, draft, parsed
from nestguard.supervisor.process import CannotStart
from nestguard.supervisor.request import Listener, Request, StopHandle
from nestguard.supervisor.result import Result, result_of


def run(
    request: Request, stop: StopHandle | None = None, listener: Listener | None = None
) -> Result:
    """Plan, admit, supervise and settle one run. Every end, a refusal too, is a Result."""
    stop, listener = stop or StopHandle(), listener or Listener()
    record = draft(request.kind, None)
    try:
        with Ledger() as ledger:
            reaper.settle_dead(ledger)
            try:
                parent = lineage.enclosing_run(ledger, request.parent)
                record = draft(request.kind, parent)
                plan = _plan(ledger, record, request, parent, stop, listener)
            except Refusal as refusal:
                return _refuse(ledger, record, request, refusal)
            if request.options.get("dry_run"):
                return _dry_run(plan)
            with Node(ledger, plan, stop, listener) as node:
                return _supervise(node)
    except LedgerError as error:
        with contextlib.suppress(ValueError):
            record.label = units.parse_label(request.label)
        if record.started is None:
            return result_of(record, error.verdict, None)
        record.subtree_spent, record.subtree_exact = record.spent, False
        return result_of(record, verdict_for(error), None)


def _plan(
    ledger: Ledger,
    run: Run,
    request: Request,
    parent: Run | None,
    stop: StopHandle,
    listener: Listener,
) -> Plan:
    caller = _calling_model(ledger, parent)
    listener.planned(run, caller is not None)
    run.label = run.task = parsed("--label", request.label, units.parse_label) or run.label
    try:
        run.cwd = os.path.abspath(request.options.get("cwd") or ".")
    except FileNotFoundError:
        raise WrongCall("the current folder no longer exists; change to one that does") from None
    notices: list[str] = []
    if parent:
        settings = Settings(runs.stored_settings(ledger, parent.settings))
    else:
        outer = os.environ.get(environment.DEPTH) or None
        run.level += parsed(environment.DEPTH, outer, lambda v: units.parse_count(v, 0)) or 0
        files, notices = find_files(run.cwd)
        settings = load_files(files).for_tree(run.label)
    plan = Plan(run, request, settings, parent, ledger.home)
    plan.notices += notices
    if caller:
        _check_files(plan, caller)
    plan.set_status_file()
    if request.mistake:
        raise WrongCall(request.mistake)
    plan.set_depth()
    if run.kind is Kind.CLAUDE:
        plan_claude.complete(plan, stop)
    else:
        plan.complete_for_command()
    dry_run = request.options.get("dry_run")
    if plan.launch and (dry_run or not runs.label_has_run(ledger, run.label)):
        plan.notices += ceiling.hidden_by_list(plan.launch)
    return plan


def _calling_model(ledger: Ledger, parent: Run | None) -> Run | None:
    """The `claude` run whose shell this call comes from, if it comes from one."""
    while parent and parent.kind is Kind.GROUP:
        parent = runs.get(ledger, parent.parent) if parent.parent else None
    return parent if parent and parent.kind is Kind.CLAUDE else None


def _check_files(plan: Plan, caller: Run) -> None:
    """nestguard must not read or replace for a model what its tools could not."""
    granted = plan.parent_rights
    if path := plan.path(plan.options.get("prompt_file"), None):
        rights.require_file(granted, caller.cwd, path, "Read", "--prompt-file")
    if path := plan.path(plan.options.get("status_file"), None):
        rights.require_file(granted, caller.cwd, path, "Write", "--status-file")
        if os.path.isfile(path) and os.path.getsize(path) > len("PARTIAL\r\n"):
            rights.require_all_of_bash(granted, f"replacing {path}")


def _refuse(ledger: Ledger, run: Run, request: Request, refusal: Refusal) -> Result:
    if isinstance(refusal, LedgerError):
        raise refusal
    with contextlib.suppress(ValueError):
        run.label = units.parse_label(request.label)
    if request.options.get("dry_run"):
        return result_of(run, refusal.verdict, None)
    if not run.path and not run.status_file and (path := request.options.get("status_file")):
        # Even a broken configuration must not leave yesterday's OK standing.
        with contextlib.suppress(OSError, WrongCall):
            status_file.check_replaceable(path := os.path.realpath(os.path.join(run.cwd, path)))
            run.status_file = path
    return result_of(settlement.settle(ledger, run, refusal.verdict), refusal.verdict, ledger.home)


def _dry_run(plan: Plan) -> Result:
    run = plan.run
    assert run.rights is not None
    argv = plan.request.argv
    if plan.launch:
        started = ceiling.with_owner_rules(plan.launch, environment.inherited())
        argv = launch.command(started, run.id, run.cap)
    facts = {
        "run": run.key,
        "level": run.level,
        "max_depth": run.max_depth,
        "cap_usd": units.to_usd(run.cap),
        "tree_usd": run.pool and units.to_usd(run.pool),
        "timeout": units.format_seconds(run.deadline - run.created),
        "folder": run.cwd,
        "tools": plan.launch.tools if plan.launch else None,
        "allow": run.rights.tools,
        "hands_down": run.rights.ceiling,
        "deny": run.rights.deny,
        "verify": plan.checks,
        "command": shlex.join(argv),
    }
    return result_of(run, OK, None)._replace(plan=facts, notices=tuple(plan.notices))


def _supervise(node: Node) -> Result:
    # Not needed for a refusal, which should be quick.
    from nestguard.supervisor import judging

    ledger, run = node.ledger, node.run
    work = judging.Work(node)
    interruption: BaseException | None = None
    try:
        node.enter()
        node.admit()
        for notice in node.plan.notices:
            node.notice(notice)
        verdict = node.stopping or work.do()
    except BaseException as error:
        if isinstance(error, LedgerError) and run.started is None:
            raise
        verdict = verdict_for(error)
        interruption = None if isinstance(error, Refusal | CannotStart) else error
        if run.started is not None:
            node.stop_for(error)
            node.clear()
    output = work.output()
    if output["text"]:
        with contextlib.suppress(OSError):
            answer = node.log.mask.text(output["text"]).encode(errors="replace")
            places.write_atomically(places.answer_file(ledger.home, run.id), answer)
    ended = settlement.settle(ledger, run, verdict, exact=node.cost_is_final)
    if interruption:
        raise interruption
    verdict = ended.verdict or verdict
    others = (
        f.line(run.key)
        for f in work.faults
        if f.reason != verdict.reason or f.below != verdict.below
    )
    return result_of(ended, verdict, ledger.home)._replace(
        **output,
        other_failures=judging.at_most(others),
        notices=judging.at_most(judging.notices(node)),
    )
