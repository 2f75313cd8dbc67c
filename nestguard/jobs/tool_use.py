"""Compares each job's tool list with what its latest runs did."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence

from nestguard import supervisor
from nestguard.claude import history
from nestguard.claude.calls import Call
from nestguard.claude.transcript import blocks
from nestguard.config import paths, prompts
from nestguard.config.settings import Settings
from nestguard.jobs import catalog
from nestguard.ledger import events, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy import permissions, rules, suggestions
from nestguard.policy.outcomes import Refusal
from nestguard.policy.runs import Kind, Run

# A tool counts as unused only after MIN_RUNS.
MIN_RUNS, MAX_RUNS = 5, 30
MAX_LOG_BYTES_PER_JOB = 10 * 2**20
MAX_DENIALS_SHOWN = 3


def find(ledger: Ledger, settings: Settings) -> Iterator[tuple[str, str, str]]:
    """The topic, the text and the fix of each warning."""
    for name in settings.job_names:
        latest = [run for run in queries.latest(ledger, MAX_RUNS, label=name) if run.started]
        for text, fix in (*_denied(ledger, settings, latest), *_unused(ledger, settings, latest)):
            yield f"job {name}", text, fix
    for name, proposal in _proposals(settings).items():
        text = " ".join([f"it has no tool list. {proposal.summary}", *proposal.note_lines])
        yield f"job {name}", text, f"add to [jobs.{name}]: {proposal.as_toml}"


def _proposals(settings: Settings) -> dict[str, history.Proposal]:
    """A scheduled job's proposal is part of the error that it cannot run."""
    jobs = {}
    for name in settings.job_names:
        job = settings.job(name)
        has_flag = any(word.startswith(("--allowed", "--tools")) for word in job.claude_args)
        if job.allowed_tools is None and not (has_flag or job.schedule):
            with contextlib.suppress(Refusal):
                jobs[name] = history.Job(
                    [prompts.prompt_of(job)], catalog.folder_of(settings, name)
                )
    return history.proposals(jobs, supervisor.inherited_env())


def _denied(ledger: Ledger, settings: Settings, latest: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Of older runs, only the denials that today's list would repeat."""
    calls: dict[str, str] = {}
    for run in latest:
        listed = settings.job(run.label, run.level).allowed_tools
        for event in events.of_branch(ledger, run.id, "denial"):
            needed, call = event.data.get("rules"), str(event.data.get("call"))
            if event.run == run.id and needed and listed is not None:
                anchored = _anchored(listed, run)
                if not all(rules.within(rule, anchored) for rule in _anchored(needed, run)):
                    names = ", ".join(json.dumps(rule, ensure_ascii=False) for rule in needed)
                    calls.setdefault(f"if it needs that, add {names} to its allowed_tools", call)
            elif run is latest[0]:
                where = "" if event.run == run.id else f" in {runs.get(ledger, str(event.run)).key}"
                calls.setdefault(str(event.data.get("why", "")), call + where)
    for fix, call in list(calls.items())[:MAX_DENIALS_SHOWN]:
        yield f"a recent call was denied: {call}", fix


def _unused(ledger: Ledger, settings: Settings, latest: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Only of the job's own list, since a default serves other jobs too."""
    listed = settings.stated(latest[0].label).get("allowed_tools", []) if latest else []
    # Taking a Read rule with a path away could widen what it reads.
    unused = [rule for rule in listed if not rule.startswith("Read(")]
    count, size = 0, 0
    for run in latest:
        if run.kind is not Kind.CLAUDE or not (run.permissions and run.verdict):
            continue
        log = paths.log_file(ledger.home, run.id)
        had_them = {*_anchored(unused, run)} <= {*(run.permissions.tools or ())}
        if not (unused and had_them and os.path.isfile(log)):
            break
        if (size := size + os.path.getsize(log)) > MAX_LOG_BYTES_PER_JOB:
            break
        unused = _not_used_by(ledger, run, unused)
        # A run that failed early says little about what the job needs.
        count += run.verdict.ok
    if unused and count >= MIN_RUNS:
        text = f"it has not used {', '.join(unused)} in its last {count} OK runs"
        yield text, "take what it does not need off its allowed_tools"


def _not_used_by(ledger: Ledger, run: Run, listed: Sequence[str]) -> list[str]:
    """In doubt, a rule counts as used. So does one that a child was given."""
    unused = dict(zip(listed, _anchored(listed, run), strict=True))
    needed: list[str] = []
    for child in runs.ended_children(ledger, run.id):
        ceiling = child.permissions and child.permissions.ceiling
        needed += ["Bash(nestguard run *)", permissions.DELEGATE_TOOL, *(ceiling or ())]
    for tool, arguments, _ in _calls(ledger, run):
        needed += _anchored(suggestions.rules_for(tool, arguments, run.cwd, ()), run)
        # Also a rule that the call matches without needing it.
        while rule := permissions.matching_rule(tool, arguments, list(unused)):
            del unused[rule]
    needed = list(dict.fromkeys(needed))
    return [rule for rule, anchored in unused.items() if not rules.common([anchored], needed)]


def _calls(ledger: Ledger, run: Run) -> Iterator[Call]:
    for _, kind, event in supervisor.LogReader(ledger.home, run.id).read():
        for block in blocks(event) if kind == "claude" else ():
            if block.get("type") == "tool_use":
                yield Call.of(block.get("name"), block.get("input"), None)


def _anchored(listed: Sequence[str], run: Run) -> list[str]:
    return rules.anchored(listed, run.cwd, os.path.expanduser("~"))
