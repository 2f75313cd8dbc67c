"""What a continuation does with an earlier run. Deciding changes nothing."""

import contextlib
import glob
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from nestguard.claude import permissions as claude_permissions
from nestguard.config import paths
from nestguard.ledger import continuations, events
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import OK, Cause
from nestguard.policy.runs import Action, Kind, Run, unresolved
from nestguard.supervisor import stored
from nestguard.supervisor.end_state import EndStates
from nestguard.supervisor.fingerprints import digest_of, snapshot_files
from nestguard.supervisor.git.earlier import can_go_on_in, has_arrived, last_worktree


class Step(NamedTuple):
    action: Action
    why: str
    # The latest run of the chain that has an answer or a session.
    source: Run
    # Nothing of the earlier work is built on: no worktree, and no child before it is called.
    starts_over: bool = False


def start_over(source: Run, why: str) -> Step:
    action = Action.RESTART if source.kind is Kind.CLAUDE else Action.RERUN
    return Step(action, why, source, starts_over=True)


def step_for(ledger: Ledger, earlier: Run, env: Mapping[str, str]) -> Step:
    worktree = last_worktree(ledger, earlier)
    needs_new_worktree = worktree is not None and not can_go_on_in(worktree)
    if worktree and worktree.target and worktree.tip == worktree.base and earlier.is_ok:
        # A kept run has nothing to merge. Its work is in its base, which may have been dropped.
        needs_new_worktree = needs_new_worktree or not has_arrived(worktree)
    if worktree and needs_new_worktree and not has_arrived(worktree):
        return start_over(earlier, "its worktree is gone, or cannot be merged")
    if earlier.kind is not Kind.CLAUDE:
        return Step(Action.RERUN, "", earlier, starts_over=earlier.is_ok or needs_new_worktree)
    # A continuation that was refused, or died early, leaves the work where it was.
    worked = (run for run in continuations.chain(ledger, earlier) if run.is_ok or _talked(run))
    source = next(worked, earlier)
    assert source.verdict is not None
    output = stored.output_of(ledger.home, source.id)
    has_answer = os.path.exists(paths.answer_file(ledger.home, source.id))
    is_saved = output is not None and output.is_whole and has_answer
    if source.verdict.ok:
        stale = EndStates(ledger).change_since(source) if is_saved else "its answer is not saved"
        return start_over(source, stale) if stale else Step(Action.KEEP, "", source)
    if needs_new_worktree and is_saved:
        merged = source._replace(verdict=OK)
        return Step(Action.CHECK, "its work has been merged", merged, starts_over=True)
    if needs_new_worktree:
        return start_over(source, "its worktree is gone")
    if is_saved and is_untouched(source):
        return Step(Action.CHECK, source.verdict.reason, source)
    return resume_or_restart(source, source.verdict.line(source.key), env)


def resume_or_restart(source: Run, why: str, env: Mapping[str, str]) -> Step:
    if not source.session_id:
        return Step(Action.RESTART, why, source)
    projects = os.path.join(claude_permissions.user_folder(env), "projects")
    files = glob.glob(f"{glob.escape(projects)}/*/{glob.escape(source.session_id)}.jsonl")
    if not files:
        return Step(Action.RESTART, "its session is gone", source)
    # Stopped early, a session may lack its prompt. Resumed, it would end OK with nothing done.
    was_answered = source.spent or source.action in (Action.KEEP, Action.CHECK, Action.RESUME)
    if not (was_answered and any(map(_holds_a_response, files))):
        return Step(Action.RESTART, f"its session has no response yet; {why}", source)
    return Step(Action.RESUME, why, source)


def _holds_a_response(session_file: str) -> bool:
    """One of the model's. Claude Code writes its own errors in the same form."""
    with contextlib.suppress(OSError), open(session_file, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                if entry["type"] == "assistant" and entry["message"]["model"] != "<synthetic>":
                    return True
    return False


def _talked(run: Run) -> bool:
    # The billing route is recorded just before the prompt is sent.
    return bool(run.billing and run.session_id)


def is_untouched(run: Run) -> bool:
    """Whether its protected files are as they were at its start."""
    return digest_of(snapshot_files(run.protect)) == run.work.protected


def still_tampered(ledger: Ledger, earlier: Run) -> bool:
    """Files that a run changed against `--protect` must not become the next one's baseline."""
    ends = EndStates(ledger)
    for run in continuations.chain(ledger, earlier):
        if run.worktree and run.worktree.is_outdated:
            return False  # The next one gets a new worktree.
        was_caught = run.verdict is not None and run.verdict.cause is Cause.PROTECT
        if run.action is not Action.REFUSE and run.started:
            return (was_caught or ends.has_tampered(run)) and not is_untouched(run)
    return False


def last_denied(ledger: Ledger, earlier: Run) -> Run | None:
    """The latest run of a chain that had a call denied, or was refused for its tools."""
    for run in continuations.since_ok(ledger, earlier):
        is_own = run.verdict and run.verdict.cause is Cause.TOOLS and run.kind is not Kind.GROUP
        if is_own or events.of_run(ledger, run.id, "denial"):
            return run
    return None


def children_to_replay(ledger: Ledger, parent: Run) -> list[Run]:
    """For a model's run: what it is owed before it goes on, in the order of the first calls.

    A script that ended OK is left alone, since running it again would repeat its effects.
    """
    children = continuations.open_children(ledger, parent)
    by_end = sorted(children, key=lambda run: run.ended or 0, reverse=True)
    # Of several attempts at one task, the latest.
    unfinished = {child.task: child for child, _ in reversed(list(unresolved(by_end)))}
    finished = [run for run in children if run.is_ok and _has_no_effects(run)]
    every = [*finished, *unfinished.values()]
    return sorted(every, key=lambda run: continuations.original(ledger, run).created)


def _has_no_effects(run: Run) -> bool:
    return run.kind is not Kind.EXEC and not run.work.is_block
