"""nestguard's own words, on stderr."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Literal

from nestguard.policy.outcomes import Refusal

Level = Literal["info", "warning", "error"]

FORMAT_VARIABLE = "NESTGUARD_LOG_FORMAT"
_as_json = os.environ.get(FORMAT_VARIABLE, "").lower() == "json"


def configure(*, as_json: bool) -> None:
    global _as_json
    _as_json = as_json


@contextlib.contextmanager
def reporting_refusals() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        say("error", str(refusal))
        sys.exit(refusal.verdict.code)


def is_watched() -> bool:
    """Whether someone wants to hear of runs that go well, too."""
    return _as_json or os.isatty(2)


def say(level: Level, message: str, /, **fields: object) -> None:
    """`fields` appear in JSON only; the message must stand alone."""
    with contextlib.suppress(OSError):
        if not is_watched():
            # For models and log files. structlog takes longer to load than a refusal may take.
            os.write(2, f"nestguard: {message}\n".encode(errors="replace"))
            return

        import structlog
        from structlog.typing import Processor

        processors: list[Processor] = [structlog.processors.add_log_level]
        if _as_json:
            processors += [
                structlog.processors.TimeStamper("iso"),
                structlog.processors.JSONRenderer(),
            ]
        else:
            colors = not os.environ.get("NO_COLOR")
            processors += [
                structlog.processors.TimeStamper("%H:%M:%S", utc=False),
                structlog.dev.ConsoleRenderer(pad_event_to=0, colors=colors),
            ]
        logger = structlog.wrap_logger(structlog.PrintLogger(sys.stderr), processors)
        getattr(logger, level)(message, **({"run": fields} if _as_json and fields else {}))
