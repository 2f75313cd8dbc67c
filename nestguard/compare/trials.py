"""Running one variant on one task, and measuring all levels of it."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence

from nestguard import supervisor
from nestguard.claude.transcript import Transcript, blocks
from nestguard.compare import folders
from nestguard.compare.store import TrialRecord
from nestguard.compare.suite import PROMPT, Task, Variant
from nestguard.config import paths
from nestguard.config.models import ModelTable
from nestguard.config.settings import Settings, argv_of
from nestguard.ledger import events, lifecycle, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.policy import rules
from nestguard.policy.outcomes import Cause, Outcome, RunError, Verdict, partial
from nestguard.policy.permissions import STATUS_TOOL
from nestguard.policy.runs import Kind, Run
from nestguard.policy.usage import Meter, Usage
from nestguard.supervisor import DEFAULT_TREE_USD, Listener, Options, Request, Result, StopHandle

# At any level, these are not caused by the variant.
_OUTAGES = (Cause.API, Cause.USAGE_LIMIT, Cause.LOGIN, Cause.PAUSE, Cause.LEDGER)
_UNFINISHED = (Cause.STOPPED, Cause.SIGNAL, Cause.NOT_FOUND, Cause.NOT_EXECUTABLE, Cause.CALL)
OUT_OF_BUDGET = partial(Cause.MONEY, "too little is left of the budget; raise --budget")
_MAIN_ARGUMENTS = ("command", "file_path", "notebook_path", "url", "skill")


class Halt(RunError):
    """The comparison cannot go on, and the step in hand has to be done again."""


def verdict_of(result: Result) -> Verdict:
    reason = f"{result.label}: {result.reason}"
    return Verdict.of(result.outcome, result.cause, reason, result.exit_code)


class TrialRunner(Listener):
    """Starts a comparison's runs, and halts on an end that says nothing about the variant."""

    def __init__(self, ledger: Ledger, settings: Settings, group: Run, stop: StopHandle) -> None:
        self.ledger, self.settings, self.group, self.stop = ledger, settings, group, stop

    def started(self, run: Run) -> None:
        # A failed trial is a measurement, which must not fail the tree or alert anyone.
        # A job's `attempts` put a group around the run, and that is then the trial.
        line = [*run.ancestor_ids, run.id]
        top = line[line.index(self.group.id) + 1]
        runs.update(
            self.ledger, run if top == run.id else runs.get(self.ledger, top), optional=True
        )

    def dry_run(self, request: Request) -> None:
        """Raise what would refuse this run, without starting it."""
        dry = request.with_options(dry_run=True)._replace(parent=self.group.id)
        if not (result := supervisor.supervise(dry)).ok:
            raise Halt(verdict_of(result))

    def run(self, request: Request) -> tuple[Result, list[Run]]:
        """A run that had a fair chance, and its branch."""
        if self.stop.verdict:
            raise Halt(self.stop.verdict)
        result = supervisor.supervise(request._replace(parent=self.group.id), self.stop, self)
        branch = runs.branch(self.ledger, result.run_id)
        if halt := self._outside_cause(result, branch):
            raise Halt(halt)
        return result, branch

    def _outside_cause(self, result: Result, branch: Sequence[Run]) -> Verdict | None:
        if starved := self._starved(branch):
            return starved
        if result.ok:
            return None
        if stopped := self.stop.verdict or lifecycle.stop_reason(self.ledger, self.group.id):
            return stopped
        began = branch and branch[0].started and result.outcome is not Outcome.REFUSED
        if not began or result.cause in _UNFINISHED:
            return verdict_of(result)
        if result.cause is Cause.CLAUDE and not result.subtree_cost_usd:
            # No model was reached: a wrong flag or model name.
            return verdict_of(result)
        return next((r.verdict for r in branch if r.verdict and r.verdict.cause in _OUTAGES), None)

    def _starved(self, branch: Sequence[Run]) -> Verdict | None:
        """Whether a run lacked money that all trials share, as against the trial's own."""
        own = {run.id for run in branch}
        for event in events.of_branch(self.ledger, branch[0].id, "out_of_money") if branch else ():
            if event.data["owner"] == self.group.id:
                return OUT_OF_BUDGET
            if event.data["owner"] not in own:
                return partial(Cause.MONEY, f"{event.data['limit']} has run out")
        return None


def model_options(model: ModelTable) -> Options:
    return Options(model=model.model, fallback_model=model.fallback_model, effort=model.effort)


def request_for(
    name: str, variant: Variant, task: Task, settings: Settings, here: str, hidden: Sequence[str]
) -> Request:
    """A trial has the limits that it would have as a tree of its own."""
    label = variant.label or f"compare-{name}"
    limits = settings.for_tree(label).limits
    default_budget = max(DEFAULT_TREE_USD, variant.max_budget_usd or 0)
    denied = (rules.path_rule(tool, path) for path in hidden for tool in ("Read", "Edit"))
    options = model_options(variant)._replace(
        allowed_tools=None if variant.allowed_tools is None else tuple(variant.allowed_tools),
        delegate_tools=tuple(variant.delegate_tools),
        disallowed_tools=tuple(map(str, denied)),
        max_budget_usd=variant.max_budget_usd,
        tree_budget=variant.tree_usd or limits.tree_usd or default_budget,
        max_depth=variant.max_depth or limits.max_depth,
        max_parallel=limits.max_parallel,
        max_runs=limits.max_runs,
        timeout=variant.timeout or limits.timeout,
    )
    prompt = variant.prompt.replace(PROMPT, task.prompt)
    if variant.command:
        argv = [*argv_of(variant.command), label, prompt]
        return Request(Kind.EXEC, label, argv, options._replace(env={"SUITE": here}))
    return Request(Kind.CLAUDE, label, ["-p", *variant.claude_args], options, prompt)


def run_trial(
    runner: TrialRunner, request: Request, folder: str, keep_in: str, setup: str
) -> TrialRecord:
    """Run in `folder`, and keep what is left there for the checks."""
    result, branch = runner.run(request.with_options(cwd=folder))
    shutil.rmtree(keep_in, ignore_errors=True)
    paths.make_private_folder(keep_in)
    # A run may have removed its own folder.
    with contextlib.suppress(FileNotFoundError):
        folders.copy(folder, keep_in)
    top, ledger = branch[0], runner.ledger
    usages = [usage for run in branch for usage in spend.usage_of(ledger, run.id).values()]
    tokens = {name: sum(getattr(usage, name) for usage in usages) for name in Usage._fields[1:]}
    claudes = [run for run in branch if run.kind is Kind.CLAUDE and run.started]
    timed = (call for run in claudes for call in _tool_calls(ledger.home, run, folder))
    tool_calls = [call for _, call in sorted(timed, key=lambda pair: pair[0])]
    assert top.started and top.ended
    measures = {
        "seconds": top.ended - top.started,
        "cost_usd": result.subtree_cost_usd,
        "cost_exact": result.cost_exact,
        "calls": len(claudes),
        "tool_calls": len(tool_calls),
        "tokens": sum(tokens.values()),
        **tokens,
        "run_id": result.run_id,
        "outcome": result.outcome,
    }
    return TrialRecord(
        setup, measures, "" if result.ok else result.verdict, result.text, tool_calls
    )


def _tool_calls(home: str, run: Run, folder: str) -> Iterator[tuple[float, list[str]]]:
    """The calls that were not denied, with their times."""
    transcript, calls = Transcript(Meter()), {}
    for at, kind, event in supervisor.LogReader(home, run.id).read():
        if kind == "claude":
            transcript.feed(event)
            uses = (block for block in blocks(event) if block.get("type") == "tool_use")
            calls.update({block.get("id"): (at, block) for block in uses})
    for ident, (at, block) in calls.items():
        if str(ident) not in transcript.calls.denied and block.get("name") != STATUS_TOOL:
            given = block["input"] if isinstance(block.get("input"), dict) else {}
            argument = next((str(given[key]) for key in _MAIN_ARGUMENTS if key in given), "")
            tool = "Agent" if block.get("name") == "Task" else str(block.get("name"))
            yield at, [tool, argument.removeprefix(f"{folder}/")]
