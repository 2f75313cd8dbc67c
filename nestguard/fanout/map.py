"""A map: one run for each item, as threads over the engine, in one tree with one budget."""

import contextlib
import functools
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from nestguard import supervisor, workspace
from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.fanout.items import Item
from nestguard.fanout.map_template import MapTemplate, Supply
from nestguard.ledger import continuations, events, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.reservations import Account
from nestguard.policy import units
from nestguard.policy.outcomes import OK, Cause, Outcome, Refusal, Verdict, partial, worst
from nestguard.policy.runs import Action, Kind, Run, Work
from nestguard.policy.units import format_usd
from nestguard.supervisor import (
    Listener,
    Recheck,
    Request,
    Result,
    Saved,
    StopHandle,
    Worker,
    parsed,
    result_of,
    spoken_for,
)

if TYPE_CHECKING:
    from nestguard.workspace.phases import Phase

MAX_JOBS = 256
ANSWER_BYTES = 30_000
MAX_NAMED = 5
# Every other item would end the same way.
_HOPELESS = (Cause.LOGIN, Cause.USAGE_LIMIT, Cause.LEDGER)


class MapOptions(NamedTuple):
    jobs: int | str | None = None
    fail_fast: bool = False
    resume: bool = False


class Size(NamedTuple):
    concurrency: int
    statement: str
    # What cannot fit.
    warnings: list[str]
    # Whether the items count against `max_runs`.
    is_counted: bool = True


NOTHING = Size(0, "no item is left to run", [])


class Progress(Listener):
    """Hears of a map. Calls about items come one at a time."""

    def begins(self, count: int, statement: str, warnings: list[str]) -> None:
        """Before anything is spent."""

    def item_ended(self, item: Item, result: Result, skipped: bool) -> None:
        """`skipped` is for an item that an earlier map finished."""


def run_map(
    request: Request, supply: Supply, options: MapOptions, stop: StopHandle, progress: Progress
) -> Result:
    """`request` is that of one item, with its templates unfilled."""
    own = request.options
    shared = own.for_group()._replace(max_budget_usd=own.max_budget_usd, dry_run=own.dry_run)
    group = request._replace(kind=Kind.GROUP, options=shared, wraps=True)
    if request.verdict:
        return supervisor.supervise(group, stop, progress)
    try:
        work = _Map(request, supply, options, progress)
        items = [item.values for item in work.template.items]
        call = {"items": items, "options": options._asdict()}
        given = work.template.with_prompt()._replace(map=call)
        group = group._replace(work=_work_of(request, work.template, options), wrapped=given)
        if own.dry_run:
            return work.preview(group)
    except Refusal as refusal:
        return supervisor.supervise(group._replace(verdict=refusal.verdict), stop, progress)
    return supervisor.supervise(group._replace(body=work.do, prepare=work.prepare), stop, progress)


def _work_of(request: Request, template: MapTemplate, options: MapOptions) -> Work:
    own, items = request.options, sorted(template.items, key=lambda item: item.name)
    content = [(item.name, template.request_for(item).prompt, own.data) for item in items]
    required = ["--require-status"] if own.require_status else []
    series = supervisor.long_digest([item.name for item in items], own.workspace, own.phase)
    work = supervisor.work_of(request, content, [*own.verify, *required])
    return work._replace(series=series, resumes=options.resume)


class _Map:
    def __init__(
        self, request: Request, supply: Supply, options: MapOptions, progress: Progress
    ) -> None:
        self._request, self._options, self._progress = request, options, progress
        self._jobs = parsed("--jobs", options.jobs, lambda n: units.parse_count(n, 1, MAX_JOBS))
        self._notices: list[str] = []
        self.template = MapTemplate(request, supply, self._notices)
        self._phase: Phase | None = None
        if workspace.is_used_by(request):
            from nestguard.workspace import phases  # filelock is slow to load

            self._phase = phases.Phase(request)
            self._phase.check_earlier()
        self._reporting = threading.Lock()
        self._outcomes: Counter[Outcome] = Counter()
        self._worst = OK
        # By task, the items that an earlier map finished, and that need not run again.
        self._kept: dict[str, Saved] = {}
        # Those whose work is only in a worktree. A run of their own checks and merges it there.
        self._unmerged: set[str] = set()
        self._wants_schema = False

    def preview(self, request: Request) -> Result:
        """The dry run of the first item that is left, with the map's own figures."""
        if not (whole := supervisor.supervise(request)).ok:
            return whole
        with Ledger() as ledger:
            above = supervisor.ancestors(ledger, request.parent)
            plan = supervisor.make_plan(ledger, request, above, StopHandle())
            group, settings = plan.run, plan.settings
            # A dry run starts nothing, so it takes the checks to pass.
            self._choose_kept(ledger, group, settings, lambda *_: True)
            if not (left := self._left()):
                return whole._replace(plan={"items": NOTHING.statement})
            if self._phase:
                self._phase.check_replaceable([item.name for item in left])
            first = self.template.request_for(left[0])
            trial = supervisor.supervise(
                first._replace(options=first.options.within(request.options))
            )
            if trial.plan is None:
                return trial
            size = self._size(ledger, settings, group, len(left), trial.plan)
        facts = {"items": size.statement, **trial.plan}
        return trial._replace(plan=facts, notices=(*size.warnings, *trial.notices))

    def prepare(self, group: Run, recheck: Recheck) -> None:
        with Ledger() as ledger:
            self._choose_kept(ledger, group, runs.settings_of(ledger, group), recheck)

    def do(self, group: Run, handle: StopHandle) -> Verdict:
        with Ledger() as ledger:
            return self._do(ledger, group, handle)

    def _do(self, ledger: Ledger, group: Run, handle: StopHandle) -> Verdict:
        template, size = self.template, NOTHING._replace(warnings=self._notices)
        self._home, self._answers = ledger.home, paths.answer_file(ledger.home, group.id)
        todo = self._left()
        if todo:
            if self._phase:
                self._phase.check_replaceable([item.name for item in todo])
            first = template.request_for(todo[0], group.id)
            trial = supervisor.supervise(first.with_options(dry_run=True))
            if trial.plan is None:
                return spoken_for(trial)
            settings = runs.settings_of(ledger, group)
            size = self._size(ledger, settings, group, len(todo), trial.plan)
        self._progress.begins(len(template.items), size.statement, size.warnings)
        queries.begin_map(ledger, group, resumes=self._options.resume or bool(group.continues))
        if self._kept:
            events.add(ledger, group.id, "kept", runs=[each.run_id for each in self._kept.values()])
        if self._phase:
            self._phase.expect([(item.name, template.task_of(item)) for item in todo])
        for item in template.items:
            if saved := self._kept.get(template.task_of(item)):
                self._report(item, self._earlier(ledger, group, item, saved), True)

        def work() -> None:
            for item in _taken(todo):
                result = self._one(ledger, group, item, size, handle)
                self._report(item, result, False)
                if not result.ok and (self._options.fail_fast or result.cause in _HOPELESS):
                    handle.request(partial(Cause.STOPPED, f"stopped, as {item.name} was not OK"))

        workers = [Worker(work) for _ in range(size.concurrency)]
        for worker in workers:
            worker.join()
        for worker in workers:
            worker.result()
        return self._verdict()

    def _done(self, ledger: Ledger, group: Run) -> dict[str, str]:
        if not (self._options.resume or group.continues):
            return {}
        if self._phase:
            return {task: entry.run_id for task, entry in self._phase.done().items()}
        latest = {run.task: run for run in reversed(continuations.open_children(ledger, group))}
        return {task: run.id for task, run in latest.items() if run.is_ok}

    def _choose_kept(
        self, ledger: Ledger, group: Run, settings: Settings, recheck: Recheck
    ) -> None:
        done, again, ends = self._done(ledger, group), [], supervisor.EndStates(ledger)
        self._wants_schema = self.template.wants_schema(settings)
        for item in self.template.items:
            if (task := self.template.task_of(item)) not in done:
                continue
            request = self.template.request_for(item)
            saved = Saved(done[task], paths.answer_file(ledger.home, done[task]))
            if self._phase:
                request = self._phase.with_variable(request)
                saved = saved._replace(answer_file=self._phase.file(item.name))
            is_unmerged = supervisor.is_unmerged(ledger, saved.run_id)
            check: Recheck = (lambda *_: True) if is_unmerged else recheck
            passes = functools.partial(check, request, saved.answer_file)
            if why := supervisor.why_not_reusable(
                ledger, ends, saved, self._wants_schema, request, passes
            ):
                again.append(f"{item.name} runs again, as {why}")
            elif is_unmerged:
                self._unmerged.add(task)
            else:
                self._kept[task] = saved
        self._notices += again[:MAX_NAMED]
        if len(again) > MAX_NAMED:
            self._notices.append(f"{len(again) - MAX_NAMED} more finished items run again")

    def _left(self) -> deque[Item]:
        template = self.template
        return deque(item for item in template.items if template.task_of(item) not in self._kept)

    def _size(
        self, ledger: Ledger, settings: Settings, group: Run, count: int, plan: dict[str, Any]
    ) -> Size:
        """How many items run at a time, and whether they can all fit. `plan` is one item's."""
        jobs, options = self._jobs, self._request.options
        branch = runs.lineage(ledger, group)
        slots = min(run.max_parallel for run in branch if run.max_parallel)
        runs_left = min(run.max_runs - run.subtree_runs for run in branch if run.max_runs)
        tightest = min(Account(ledger, branch, settings).limits(), key=lambda limit: limit.left)
        free = tightest.left
        cap = min([units.to_micro(plan["cap_usd"]), *(run.budget for run in branch if run.budget)])
        concurrency, start = min(jobs or slots, slots, count), settings.limits.min_usd
        # The default is there to end a runaway, and the owner's own list of items is not one.
        is_stated = options.max_runs is not None or "max_runs" in settings.values["limits"]
        is_counted = is_stated or bool(group.ancestor_ids)
        warnings = list(self._notices)
        if jobs and jobs > slots:
            warnings.append(f"--jobs {jobs} is held to {slots} by max_parallel")
        if is_counted and count > runs_left:
            warnings.append(
                f"{count} items cannot fit the {runs_left} runs that max_runs leaves; the rest "
                "will be refused (raise --max-runs, or --resume later)"
            )
        if count * min(start, cap) > free:
            warnings.append(
                f"{count} items cannot fit the budget of {format_usd(free)} if a start costs "
                f"{format_usd(start)} (raise {tightest.setting}, or --resume later)"
            )
        items = "1 item" if count == 1 else f"{count} items"
        money = f"at most {format_usd(cap)} each, from {format_usd(free)}"
        return Size(concurrency, f"{items}, {concurrency} at a time, {money}", warnings, is_counted)

    def _one(
        self, ledger: Ledger, group: Run, item: Item, size: Size, handle: StopHandle
    ) -> Result:
        if handle.verdict:
            return self._unstarted(group, item, partial(Cause.STOPPED, "not started"))
        request = self.template.request_for(item, group.id)
        is_done = self.template.task_of(item) in self._unmerged
        request = request._replace(ledger=ledger, is_counted=size.is_counted, may_be_kept=is_done)
        if self._phase:
            return self._phase.run(item.name, request, handle, Listener())
        return supervisor.supervise(request, handle)

    def _unstarted(self, group: Run, item: Item, verdict: Verdict) -> Result:
        run = supervisor.new_run(Kind.CLAUDE, group.label, group, self.template.task_of(item))
        return result_of(run._replace(id=""), verdict, None)

    def _earlier(self, ledger: Ledger, group: Run, item: Item, saved: Saved) -> Result:
        return self._unstarted(group, item, OK)._replace(
            run_id=saved.run_id,
            action=Action.KEEP,
            text=saved.text(),
            structured_output=saved.structured_output(ledger) if self._wants_schema else None,
            path=saved.answer_file if self._phase else None,
        )

    def _report(self, item: Item, result: Result, skipped: bool) -> None:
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
            self._progress.item_ended(item, result._replace(item=item.name), skipped)
            self._add_to_answer(item, result)

    def _add_to_answer(self, item: Item, result: Result) -> None:
        """The map's own answer, for its notification. The items' copies have secrets masked."""
        copy = paths.answer_file(self._home, result.run_id)
        with contextlib.suppress(OSError), open(self._answers, "ab", opener=paths.private) as file:
            line = f"{item.name}: {result.outcome.upper()} {result.path or ''}".rstrip()
            file.write(f"{line}\n".encode(errors="replace"))
            if result.run_id and not result.path and file.tell() < ANSWER_BYTES:
                with open(copy, "rb") as answer:
                    file.write(answer.read(ANSWER_BYTES) + b"\n\n")

    def _verdict(self) -> Verdict:
        total = self._outcomes.total()
        count = f" ({total - self._outcomes[Outcome.OK]} of {total} items are not OK)"
        return OK if self._worst.ok else self._worst._replace(reason=self._worst.reason + count)


def _taken(queue: deque[Item]) -> Iterator[Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()
