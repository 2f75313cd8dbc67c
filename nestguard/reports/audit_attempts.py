"""Putting a task's lines together into attempts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nestguard.reports.audit_lines import Line, Sense, sense


def time_of(line: Line) -> float | None:
    return next((at for at in (line.ended, line.at, line.started) if at is not None), None)


class Attempt:
    """What one agent did on one occasion, as its lines leave it."""

    def __init__(self, first: Line) -> None:
        self.agent, self.number = first.agent, first.attempt
        self.lines: list[Line] = []
        self.status: str | None = None
        self.stop_reason: str | None = None
        self.counted_as: str | None = None
        #: The first time that it is known to have been at work, and whether that was its start.
        self.start: float | None = None
        self.start_is_known = False
        #: Infinite until a line says that it has ended, and when.
        self.end = math.inf
        #: How it stood when it was first counted as a success that it was not.
        self.miscounted: str | None = None

    def take(self, line: Line) -> None:
        self.lines.append(line)
        if line.status is not None and line.status != self.status:
            self.status, self.stop_reason, self.counted_as = line.status, None, None
        self.stop_reason = line.stop_reason or self.stop_reason
        self.counted_as = line.counted_as or self.counted_as
        if self.is_unfinished and sense(self.counted_as) is Sense.SUCCESS:
            self.miscounted = self.miscounted or self.standing()
        is_running = sense(self.status) is Sense.RUNNING
        if known := [t for t in (self.start, line.started, line.at, line.ended) if t is not None]:
            self.start = min(known)
        self.start_is_known |= line.started is not None or (is_running and line.at is not None)
        if line.ended is not None:
            self.end = line.ended
        elif line.at is not None and not is_running and (line.status or not self.has_ended):
            # A later line that only counts the result is the parent's, not more work.
            self.end = line.at

    @property
    def has_ended(self) -> bool:
        return self.status is not None and sense(self.status) is not Sense.RUNNING

    @property
    def is_unfinished(self) -> bool:
        return Sense.UNFINISHED in (sense(self.status), sense(self.stop_reason))

    @property
    def succeeded(self) -> bool:
        return sense(self.status or self.counted_as) is Sense.SUCCESS and not self.is_unfinished

    def is_over_before(self, line: Line) -> bool:
        """Whether this line of the same agent and number is a new occasion, like a daily job's."""
        if not self.has_ended:
            return False
        if line.started is not None and self.start is not None and self.start_is_known:
            return line.started > self.start
        is_unnumbered_result = line.attempt is None and line.status is not None
        return sense(line.status) is Sense.RUNNING or is_unnumbered_result

    def standing(self) -> str:
        named = {name: getattr(self, name) for name in ("status", "stop_reason", "counted_as")}
        return ", ".join(f"{name} {word}" for name, word in named.items() if word)


def attempts_of(lines: Sequence[Line]) -> list[Attempt]:
    """In order of time where every line has one, since logs get merged, else as written."""
    if all(time_of(line) is not None for line in lines):
        lines = sorted(lines, key=lambda line: time_of(line) or 0)
    attempts: list[Attempt] = []
    # Under None too, for lines that leave out the agent or the number.
    latest: dict[tuple[str | None, int | None], Attempt] = {}
    for line in lines:
        attempt = latest.get((line.agent, line.attempt))
        if attempt is None or attempt.is_over_before(line):
            attempts.append(attempt := Attempt(line))
        attempt.take(line)
        for agent in (attempt.agent, None):
            latest[agent, attempt.number] = latest[agent, None] = attempt
    return attempts
