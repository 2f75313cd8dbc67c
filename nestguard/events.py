"""What `on_event` is called with. Secrets in the texts are masked."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from nestguard.policy.outcomes import Outcome


@dataclass(frozen=True)
class Event:
    """Something that one run of the branch did."""

    at: datetime
    run_id: str
    parent_id: str | None
    label: str
    level: int
    #: Its item in a map, or the task that it was given.
    item: str | None


@dataclass(frozen=True)
class RunWaiting(Event):
    reason: str


@dataclass(frozen=True)
class RunStarted(Event):
    #: "claude", "exec", or "group" for a map or a `tree()` block.
    kind: str


@dataclass(frozen=True)
class ToolCalled(Event):
    tool: str
    arguments: dict[str, Any]
    by_subagent: bool


@dataclass(frozen=True)
class TextWritten(Event):
    text: str
    by_subagent: bool


@dataclass(frozen=True)
class CostChanged(Event):
    """The run's own cost so far."""

    cost_usd: float


@dataclass(frozen=True)
class Notice(Event):
    text: str


@dataclass(frozen=True)
class RunEnded(Event):
    """The last event of every run, and the only one of a run that was refused."""

    outcome: Outcome
    verdict: str
    cost_usd: float
    subtree_cost_usd: float
