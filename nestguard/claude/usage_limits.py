"""What Claude Code reports about a subscription's usage, and what a reached limit covers."""

import re
import time
from typing import NamedTuple

from nestguard.claude.protocol import Json, table

WINDOWS = {"five_hour": "five-hour", "seven_day": "weekly"}
# The model of a run that names none.
DEFAULT_MODEL = "default"


class UsageReport(NamedTuple):
    """One `rate_limit_event`."""

    # The kind of limit that is reached. Server throttling is rejected too, but has no kind.
    reached: str = ""
    resets_at: float | None = None
    # The request was paid for on top of the subscription.
    is_extra_usage: bool = False
    # Each window's name, how full it is in percent, and when it resets.
    windows: tuple[tuple[str, float, float | None], ...] = ()

    def limited_family(self, model: str) -> str:
        """The family of models that the limit covers, or "" for all. `model` ran into it."""
        if self.reached in WINDOWS:
            return ""
        if self.reached in ("seven_day_opus", "seven_day_sonnet"):
            return self.reached.removeprefix("seven_day_")
        # Of any other kind, only this much is known.
        family = re.search(r"claude-([a-z]+)", model)
        return family[1] if family else model


def _number(value: object, below: float) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < below else None


def _time(value: object) -> float | None:
    return _number(value, below=1e11) or None


def read_report(info: Json) -> UsageReport:
    reported, windows = table(info.get("unifiedWindows")), []
    for name in WINDOWS:
        window = table(reported.get(name))
        if (used := _number(window.get("utilization"), 100)) is not None:
            windows.append((name, round(used * 100, 2), _time(window.get("resetsAt"))))
    is_rejected = info.get("status") == "rejected"
    return UsageReport(
        reached=str(info.get("rateLimitType") or "") if is_rejected else "",
        resets_at=_time(info.get("resetsAt")),
        is_extra_usage=info.get("isUsingOverage") is True,
        windows=tuple(windows),
    )


def is_of_family(model: str, family: str) -> bool:
    """For an alias such as `opus[1m]`, and for a full name."""
    return model == family or family in re.split(r"[^a-z]+", model.lower())


def format_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at))


def limit_text(resets_at: float | None, family: str = "") -> str:
    text = f"the usage limit for {family} is reached" if family else "the usage limit is reached"
    return f"{text}; it resets at {format_time(resets_at)}" if resets_at else text
