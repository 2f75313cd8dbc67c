"""A map: one run for each item, as threads over the engine, in one tree with one budget."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nestguard.config import places
from nestguard.config.settings import Settings
from nestguard.ledger import lifecycle, maps, runs
from nestguard.ledger.database import Ledger
from nestguard.policy import admission, units
from nestguard.policy.digests import digest
from nestguard.policy.outcomes import OK, Cause, Outcome, Refusal, Verdict, partial, worst
from nestguard.policy.runs import Kind, Run
from nestguard.supervisor import engine
from nestguard.supervisor.plan import draft, parsed
from nestguard.supervisor.process import Worker
from nestguard.supervisor.request import Listener, Request, StopHandle, split_options
from nestguard.supervisor.result import Result, result_of, spoken_for
from nestguard.teamwork.items import Item
from nestguard.teamwork.single import uses_workspace
from nestguard.teamwork.spread import Spread, Supply

if TYPE_CHECKING:
    from nestguard.teamwork.phases import Phase

MAX_WIDTH = 256
# Every other item would end the same way.
_HOPELESS = (Cause.LOGIN, Cause.USAGE_LIMIT, Cause.LEDGER)


class Manner(NamedTuple):
    jobs: int | str | None = None
    fail_fast: bool = False
    resume: bool = False


class Progress(Listener):
    """Hears of a map. Calls about items come one at a time."""

    def begins(self, count: int, statement: str, warnings: list[str]) -> None:
        """Before anything is spent."""

    def item_ended(self, index: int, result: Result, skipped: bool) -> None:
        """`skipped` is for an item that an earlier map finished."""


def run_map(
    request: Request, supply: Supply, manner: Manner, stop: StopHandle, progress: Progress
) -> Result:
    """`request` is that of one item, with its templates unfilled."""
    group = request._replace(kind=Kind.GROUP, options=split_options(request.options)[0], wraps=True)
    try:
        work = _Map(request, supply, manner, progress)
    except Refusal as refusal:
        dry_run = request.options.get("dry_run", False)
        refused = group._replace(refusal=refusal, options={**group.options, "dry_run": dry_run})
        return engine.run(refused, stop, progress)
    if request.options.get("dry_run"):
        return work.preview(stop)
    # A resume with a mended prompt is still the same task, and so makes up for the failure.
    task = f"{request.label[:60]}-{digest([item.name for item in work.spread.items])}"
    group.options["task"] = group.options.get("task") or task
    group.options["max_budget_usd"] = request.options.get("max_budget_usd")
    return engine.run(group._replace(body=work.do), stop, progress)


class _Map:
    def __init__(
        self, request: Request, supply: Supply, manner: Manner, progress: Progress
    ) -> None:
        self._request, self._manner, self._progress = request, manner, progress
        self._jobs = parsed("--jobs", manner.jobs, lambda n: units.parse_count(n, 1, MAX_WIDTH))
        self._notices: list[str] = []
        self.spread = Spread(request, supply, self._notices)
        self._phase: Phase | None = None
        if uses_workspace(request):
            from nestguard.teamwork import phases

            self._phase = phases.Phase(request)
            self._phase.check_earlier()
        self._reporting = threading.Lock()
        self._outcomes: Counter[Outcome] = Counter()
        self._worst = OK

    def preview(self, stop: StopHandle) -> Result:
        item = next(iter(self.spread.items), Item("item", {"": "ITEM"}))
        first = self.spread.request_for(item)
        result = engine.run(
            first._replace(options={**self._request.options, **first.options}), stop
        )
        plan = result.plan and {"items": len(self.spread.items), **result.plan}
        return result._replace(plan=plan, notices=(*self._notices, *result.notices))

    def do(self, group: Run, handle: StopHandle) -> Verdict:
        spread = self.spread
        with Ledger() as ledger:
            done = self._done(ledger, group) if self._manner.resume else {}
            todo = deque(
                (index, item)
                for index, item in enumerate(spread.items)
                if spread.task_of(item) not in done
            )
            cap = width = 0
            if todo:
                first = spread.request_for(todo[0][1], group.id)
                trial = engine.run(first._replace(options={**first.options, "dry_run": True}))
                if trial.plan is None:
                    return spoken_for(trial)
                level_cap = units.to_micro(trial.plan["cap_usd"])
                cap, width = self._announce(ledger, group, len(todo), level_cap)
            else:
                self._progress.begins(len(spread.items), "no item is left to run", self._notices)
            maps.begin(ledger, group, resumes=self._manner.resume)
            if self._phase:
                self._phase.expect([(item.name, spread.task_of(item)) for _, item in todo])
            for index, item in enumerate(spread.items):
                if (run_id := done.get(spread.task_of(item))) is not None:
                    self._report(index, item, self._earlier(ledger, group, item, run_id), True)

        def work() -> None:
            for index, item in _taken(todo):
                self._report(index, item, result := self._one(group, item, cap, handle), False)
                if not result.ok and (self._manner.fail_fast or result.cause in _HOPELESS):
                    handle.request(partial(Cause.STOPPED, f"stopped, as {item.name} was not OK"))

        workers = [Worker(work) for _ in range(width)]
        for worker in workers:
            worker.join()
        for worker in workers:
            if worker.error:
                raise worker.error
        return self._verdict()

    def _done(self, ledger: Ledger, group: Run) -> dict[str, str]:
        if self._phase:
            return {task: entry.run_id for task, entry in self._phase.done().items()}
        return maps.finished_tasks(ledger, group.label, group.cwd)

    def _announce(self, ledger: Ledger, group: Run, count: int, level_cap: int) -> tuple[int, int]:
        """Fix each item's cap and the map's width, and say whether the items can fit."""
        limits = Settings(runs.stored_settings(ledger, group.settings)).limits
        branch = [runs.get(ledger, ident) for ident in (*group.path, group.id)]
        slots = min(run.max_parallel for run in branch if run.max_parallel)
        width = min(self._jobs or slots, slots, count)
        free = max(0, admission.within_reach(group, lifecycle.purses_of(ledger, group)))
        # With nothing free, each item is refused, and says by which limit.
        cap = min(level_cap, free // width) or level_cap
        runs_left = min(run.max_runs - run.subtree_runs for run in branch if run.max_runs)
        usd, warnings = units.format_usd, list(self._notices)
        if self._jobs and self._jobs > slots:
            warnings.append(f"--jobs {self._jobs} is held to {slots} by max_parallel")
        if count > runs_left:
            warnings.append(
                f"{count} items cannot fit the {runs_left} runs that max_runs leaves; the rest "
                "will be refused (raise --max-runs, or --resume later)"
            )
        if count * min(limits.min_usd, level_cap) > free:
            warnings.append(
                f"{count} items cannot fit the pool of {usd(free)} if a start costs "
                f"{usd(limits.min_usd)} (raise --tree-budget, or --resume later)"
            )
        statement = f"{count} items, {width} at a time, at most {usd(cap)} each, from {usd(free)}"
        self._progress.begins(len(self.spread.items), statement, warnings)
        return cap, width

    def _one(self, group: Run, item: Item, cap: int, handle: StopHandle) -> Result:
        if handle.verdict:
            return self._unstarted(group, item, partial(Cause.STOPPED, "not started"))
        request = self.spread.request_for(item, group.id, cap)
        if self._phase:
            return self._phase.run(item.name, request, handle, Listener())
        return engine.run(request, handle)

    def _unstarted(self, group: Run, item: Item, verdict: Verdict) -> Result:
        run = draft(Kind.CLAUDE, group)
        run.id, run.label, run.task = "", group.label, self.spread.task_of(item)
        return result_of(run, verdict, None)

    def _earlier(self, ledger: Ledger, group: Run, item: Item, run_id: str) -> Result:
        path = self._phase.workspace.locate(self._phase.path(item.name)) if self._phase else None
        text = ""
        # `prune` may have removed it.
        with contextlib.suppress(OSError):
            source = path or places.answer_file(ledger.home, run_id)
            with open(source, encoding="utf-8", errors="replace") as file:
                text = file.read()
        return self._unstarted(group, item, OK)._replace(run_id=run_id, text=text, path=path)

    def _report(self, index: int, item: Item, result: Result, skipped: bool) -> None:
        with self._reporting:
            self._outcomes[result.outcome] += 1
            verdict = spoken_for(result)
            if not result.ok and result.cause not in _HOPELESS:
                failed = result.outcome is Outcome.FAILED
                outcome = Outcome.FAILED if failed else Outcome.PARTIAL
                verdict = verdict._replace(
                    outcome=outcome, code=1 if failed else 3, cause=Cause.CHILD
                )
            named = verdict._replace(reason=f"{item.name}: {verdict.reason}")
            self._worst = worst([self._worst, OK if result.ok else named])
            self._progress.item_ended(index, result._replace(item=item.name), skipped)

    def _verdict(self) -> Verdict:
        total = self._outcomes.total()
        count = f" ({total - self._outcomes[Outcome.OK]} of {total} items are not OK)"
        return OK if self._worst.ok else self._worst._replace(reason=self._worst.reason + count)


def _taken(queue: deque[tuple[int, Item]]) -> Iterator[tuple[int, Item]]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()
