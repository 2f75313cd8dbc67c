"""Reads a live run's cost, saves it, and holds a parent to what it has not lent."""

from __future__ import annotations

from collections.abc import Callable

from nestguard.claude import protocol
from nestguard.claude.endings import out_of_money
from nestguard.claude.transcript import Transcript
from nestguard.ledger import lifecycle, runs, spend
from nestguard.policy.outcomes import Verdict
from nestguard.policy.usage import ByModel
from nestguard.supervisor.channel import Answer, Channel
from nestguard.supervisor.node import Node

LAST_WORD = "The budget is spent. Call no more tools, and write your final answer now."


class Spending:
    def __init__(self, node: Node, channel: Channel, seen: Transcript) -> None:
        self._node, self._channel, self._seen = node, channel, seen
        self._booked: ByModel = {}
        self._overdrawn_at = 0
        self.exact_readings = False
        #: Set once the allowance is gone. The run may then make one more response.
        self.overdrawn: Verdict | None = None

    def read(self, then: Callable[[], None] = lambda: None) -> None:
        if self.exact_readings:
            self.read_exactly(lambda taken: then() if taken else self._read_roughly(then))
        else:
            self._read_roughly(then)

    def read_exactly(self, then: Callable[[bool], None]) -> None:
        def take(answer: Answer) -> None:
            totals = protocol.usage_totals(answer)
            if totals is not None:
                self._seen.meter.read(totals)
                self.book()
            if totals is None or (answer or {}).get("rate_limits_available"):
                self.exact_readings = False
            then(totals is not None)

        self._channel.ask(take, "get_usage", skip_behaviors=True)

    def _read_roughly(self, then: Callable[[], None]) -> None:
        def take(answer: Answer) -> None:
            if (floor := protocol.cost_floor(answer)) is not None:
                self._seen.meter.read_floor(floor, self._seen.model)
                self.book()
            else:
                self._forbid_lending()
            then()

        self._channel.ask(take, "get_session_cost")

    def _forbid_lending(self) -> None:
        """A run that cannot be metered keeps its whole cap reserved."""
        node = self._node
        if node.run.dearest < node.run.cap:
            self._seen.meter.dearest = node.run.cap
            runs.update(node.ledger, node.run, dearest=node.run.cap)
            node.notice("this claude gives no live cost, so the run lends none of its cap")

    def book(self) -> None:
        node, meter = self._node, self._seen.meter
        if meter.own == self._booked:
            return
        with node.ledger.write():
            if not self._booked:
                node.event("first_response", cost=meter.spent)
            spend.book(node.ledger, node.run, meter.own, meter.dearest)
        self._booked = meter.own
        allowance = runs.get(node.ledger, node.run.id).allowance
        if meter.spent >= allowance:
            allowance = lifecycle.reclaim(node.ledger, node.run.id)
        if meter.spent < allowance:
            return
        if self.overdrawn is None:
            self._overdrawn_at = meter.spent
        self.overdrawn = out_of_money(meter.spent, allowance)
        if meter.spent > self._overdrawn_at and self._seen.in_turn:
            node.stop(self.overdrawn)
