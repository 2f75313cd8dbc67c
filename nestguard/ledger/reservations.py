"""The money that live runs hold for their requests, and the prices that trees have seen."""

import json
from collections.abc import Sequence

from nestguard.config.settings import Settings
from nestguard.ledger import runs, spend
from nestguard.ledger.database import Ledger
from nestguard.policy import budget
from nestguard.policy.admission import Wait
from nestguard.policy.budget import FIRST, LATER, Ask, Limit, Purpose, RequestKind, Reservation
from nestguard.policy.runs import Kind, Run


class Account:
    """One run's standing against every limit above it. Use it inside a transaction."""

    def __init__(self, ledger: Ledger, lineage: Sequence[Run], settings: Settings) -> None:
        """`lineage` is the run's ancestors, and then the run."""
        self._ledger, self._lineage, self._settings = ledger, lineage, settings
        *above, self._run = lineage
        self._is_top = all(run.kind is not Kind.CLAUDE for run in above)
        #: A series of attempts at the root is its attempts.
        self.is_root = not above or (
            len(above) == 1 and above[0].kind is Kind.GROUP and self._run.max_attempts > 1
        )
        self._branch = json.dumps([run.id for run in lineage])
        self._labels = [run.label for run in lineage]
        self.own = Reservation(self._run.id, self._run.created, is_firm=self.is_root)

    def limits(self) -> list[Limit]:
        """Those that it shares with other runs."""
        ledger, own_id = self._ledger, self._run.id
        rows = ledger.rows("SELECT * FROM reservations WHERE run != ?", (own_id,))

        def under(column: str, name: str) -> list[Reservation]:
            quoted = json.dumps(name)
            return [Reservation(*row[:6]) for row in rows if not name or quoted in row[column]]

        limits = []
        for top in self._lineage:
            if top.budget is not None:
                sql = "SELECT subtree_spent + subtree_lost FROM runs WHERE id = ?"
                spent = ledger.value(sql, (top.id,)) or 0
                what, others = f"budget of {top.key}", under("branch", top.id)
                limits.append(Limit(what, "--tree-budget", top.budget, spent, others, top.id))
        for label, key, period, cap in spend.calendar_caps(self._settings, self._labels):
            what = f"{key} cap of {label}" if label else f"{key} cap"
            spent = spend.spent_this(ledger, period, label, with_lost=True)
            limits.append(Limit(what, key, cap, spent, under("labels", label)))
        return limits

    def own_cap(self, spent: int) -> Limit:
        run = self._run
        return Limit(
            f"cap of {run.key}", "--max-budget-usd or level_usd", run.cap, spent, (), run.id
        )

    def decide(self, purpose: Purpose, kind: RequestKind, spent: int) -> int | Limit | Wait:
        """The price to reserve for a request, else the limit that is spent or a reason to wait."""
        run = self._run
        price = self.own.kept if purpose is Purpose.ANSWER else self.expected_price(kind)
        minimum = min(self._settings.limits.min_usd, run.cap) if purpose is Purpose.START else 0
        ask = Ask(
            purpose, price, self.own, run.ancestor_ids, kind.by_subagent, minimum, self._is_top
        )
        limits = self.limits()
        obstacle = budget.decide(ask, [*limits, self.own_cap(spent)])
        is_in_line = purpose is Purpose.WORK and type(obstacle) is Wait
        if is_in_line and budget.decide(ask, limits):
            # Younger runs leave room for it, but not while only its own cap holds it.
            self.own = self.own._replace(waiting=price)
        return obstacle or max(price, 1)

    def too_tight(self, kind: RequestKind) -> Limit | None:
        """For a run that cannot wait: a limit with no room for a further round of requests."""
        price = self._seen_price(kind, of_label=True) or 0
        tight = (each for each in self.limits() if each.left <= 2 * price * len(each.reservations))
        return next(tight, None)

    def _seen_price(self, kind: RequestKind, *, of_label: bool) -> int | None:
        price: int | None = self._ledger.value(
            "SELECT max(price) FROM prices WHERE tree = ? AND level = ? AND by_subagent = ? "
            "AND is_first = ? AND (label = ? OR NOT ?)",
            (self._run.tree, self._run.level, *kind, self._run.label, of_label),
        )
        return price

    def expected_price(self, kind: RequestKind) -> int:
        """Another label may have another model, so its prices can only raise the guess."""
        seen = self._seen_price(kind, of_label=True)
        return seen or max(budget.UNSEEN_PRICE, self._seen_price(kind, of_label=False) or 0)

    def answer_price(self) -> int:
        return self._seen_price(LATER, of_label=True) or self.expected_price(FIRST)

    def learn(self, kind: RequestKind, price: int) -> None:
        self._ledger.rows(
            "INSERT INTO prices VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET price = max(price, excluded.price)",
            (self._run.tree, self._run.level, *kind, self._run.label, price),
        )

    def save(self) -> None:
        self._ledger.rows(
            "INSERT OR REPLACE INTO reservations VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*self.own, self._branch, json.dumps(self._labels)),
        )


def total_in_flight(ledger: Ledger) -> int:
    return int(ledger.value("SELECT total(in_flight) FROM reservations"))


def in_flight(ledger: Ledger, run_id: str) -> int:
    return int(ledger.value("SELECT in_flight FROM reservations WHERE run = ?", (run_id,)) or 0)


def may_spend(ledger: Ledger, run_id: str) -> bool:
    """From a run's admission until the last reading of its cost."""
    return bool(ledger.value("SELECT 1 FROM reservations WHERE run = ?", (run_id,)))


def is_held(ledger: Ledger, run_id: str) -> bool:
    """Whether it does nothing but wait for money that other runs have reserved."""
    sql = "SELECT waiting AND NOT in_flight FROM reservations WHERE run = ?"
    return bool(ledger.value(sql, (run_id,)))


def any_below(ledger: Ledger, run_id: str) -> bool:
    """Whether a descendant has yet to take the last reading of its cost."""
    sql = "SELECT 1 FROM reservations WHERE run != ? AND instr(branch, ?) LIMIT 1"
    return bool(ledger.value(sql, (run_id, json.dumps(run_id))))


def release(ledger: Ledger, run_id: str) -> None:
    """For a run that will spend no more, and whose cost is booked."""
    with ledger.write():
        ledger.rows("DELETE FROM reservations WHERE run = ?", (run_id,))


def close(ledger: Ledger, run: Run, *, exact: bool) -> None:
    """At a run's end. What it never settled counts against the limits for good."""
    if not exact and (lost := in_flight(ledger, run.id)):
        runs.update_upwards(ledger, run, "subtree_lost = subtree_lost + ?", lost)
        spend.add_to_calendar(ledger, run, lost=lost)
    release(ledger, run.id)
    if not run.ancestor_ids:
        ledger.rows("DELETE FROM prices WHERE tree = ?", (run.id,))
