"""`on_event`: a branch's progress, read from the ledger and the logs, which every process of the
branch writes. So a slow callback holds up no guard."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from nestguard import events as public
from nestguard import supervisor
from nestguard.claude.transcript import blocks
from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.policy.runs import Run
from nestguard.policy.units import to_usd


class Follower:
    def __init__(self, callback: Callable[[public.Event], object], *, may_await: bool) -> None:
        if inspect.iscoroutinefunction(callback) and not may_await:
            raise TypeError("on_event takes an async function only in the two _async calls")
        self._callback = callback
        # The ids of the runs that the call itself makes, and of all below them.
        self._members: set[str] = set()
        self._live: dict[str, tuple[Run, supervisor.LogReader]] = {}
        self._ledger: Ledger | None = None

    def include(self, ledger: Ledger, run: Run) -> None:
        """Called on the run's own thread, before anything is recorded of it."""
        self._members.add(run.id)
        if self._ledger is None:
            self._last_event = events.last_number(ledger)
            self._ledger = Ledger(ledger.home)

    def deliver(self) -> None:
        for event in self._news():
            self._callback(event)

    async def deliver_async(self) -> None:
        for event in self._news():
            if inspect.isawaitable(returned := self._callback(event)):
                await returned

    def _news(self) -> Iterator[public.Event]:
        if (ledger := self._ledger) is None:
            return
        # The run meets the same error, and its verdict says so.
        with contextlib.suppress(LedgerError):
            # Read first, so that nothing overtakes an event that is recorded meanwhile.
            now, live = time.time(), runs.live(ledger)
            for event in events.since(ledger, self._last_event):
                self._last_event = event.seq
                if event.kind == "created":
                    yield from self._created(runs.get(ledger, event.run or ""), ledger.home)
                elif event.run in self._members:
                    yield from self._recorded(ledger, event)
            for run in live:
                if run.id in self._live and run.started:
                    yield from self._logged(run.id, now)
                    yield from self._cost(run, now)

    def _created(self, run: Run, home: str) -> Iterator[public.Event]:
        if not self._members.isdisjoint([run.id, *run.ancestor_ids]):
            self._members.add(run.id)
            self._live[run.id] = run._replace(spent=0), supervisor.LogReader(home, run.id)
        # The tool call that made it comes first.
        if run.parent in self._live:
            yield from self._logged(run.parent, run.created)

    def _recorded(self, ledger: Ledger, event: events.Event) -> Iterator[public.Event]:
        if event.kind not in ("waiting", "running", "notice", "ended"):
            return
        run = runs.get(ledger, event.run or "")
        if run.id in self._live:
            yield from self._logged(run.id, event.at)
        about = _about(run, event.at)
        if event.kind == "waiting":
            yield public.RunWaiting(**about, reason=event.data["reason"])
        elif event.kind == "running":
            yield public.RunStarted(**about, kind=run.kind.value)
        elif event.kind == "notice":
            yield public.Notice(**about, text=event.data["text"].removeprefix(f"{run.key}: "))
        elif run.verdict:
            yield from self._cost(run, event.at)
            del self._live[run.id]
            yield public.RunEnded(
                **about,
                outcome=run.verdict.outcome,
                verdict=run.verdict.line(run.key),
                cost_usd=to_usd(run.spent),
                subtree_cost_usd=to_usd(run.subtree_spent),
            )

    def _cost(self, run: Run, at: float) -> Iterator[public.Event]:
        before, log = self._live[run.id]
        if run.spent > before.spent:
            self._live[run.id] = run, log
            yield public.CostChanged(**_about(run, at), cost_usd=to_usd(run.spent))

    def _logged(self, run_id: str, until: float) -> Iterator[public.Event]:
        run, log = self._live[run_id]
        with contextlib.suppress(OSError):
            for at, kind, data in log.read(until):
                if kind == "claude" and data.get("type") == "assistant" and not data.get("error"):
                    yield from _steps(_about(run, at), data)


def _about(run: Run, at: float) -> dict[str, Any]:
    return {
        "at": datetime.fromtimestamp(at, UTC).astimezone(),
        "run_id": run.id,
        "parent_id": run.parent,
        "label": run.label,
        "level": run.level,
        "item": run.subject or None,
    }


def _steps(about: dict[str, Any], message: dict[str, Any]) -> Iterator[public.Event]:
    about = {**about, "by_subagent": bool(message.get("parent_tool_use_id"))}
    for block in blocks(message):
        match block:
            case {"type": "tool_use", "name": str(name), "input": dict(arguments)}:
                yield public.ToolCalled(**about, tool=name, arguments=arguments)
            case {"type": "text", "text": str(text)}:
                yield public.TextWritten(**about, text=text)
