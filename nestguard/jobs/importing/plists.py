"""Reading a launch agent."""

from __future__ import annotations

import plistlib
from pathlib import Path
from typing import Any

from nestguard.jobs.importing import calendars
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.scheduler import MARK
from nestguard.jobs.scripts.calls import content_of
from nestguard.policy.outcomes import UsageError

_TRIGGERS = ("KeepAlive", "RunAtLoad", "WatchPaths", "QueueDirectories", "StartOnMount")
_LOGS = ("StandardOutPath", "StandardErrorPath")
_KNOWN = {
    *("Label", "Program", "ProgramArguments", "WorkingDirectory", "EnvironmentVariables"),
    *("StartCalendarInterval", "StartInterval", "StandardInPath", "Disabled", *_TRIGGERS, *_LOGS),
    # These change nothing that matters to a job.
    *("Comment", "ExitTimeOut", "LowPriorityIO", "Nice", "ProcessType", "ThrottleInterval"),
    "MaterializeDatalessFiles",  # Our plists set it too.
}


def read(path: Path) -> list[Agent]:
    try:
        data = path.read_bytes()
        plist = plistlib.loads(data if data.startswith(b"bplist") else data.lstrip())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    except Exception as error:  # plistlib passes on the errors of several parsers.
        raise UsageError(f"{path} is no valid plist ({error}); try `plutil -lint`") from None
    if MARK.encode() in data:
        return []
    if not isinstance(plist, dict):
        raise UsageError(f"{path} is no launch agent; it must hold a <dict>")

    def get(key: str, kind: type, default: Any) -> Any:
        if not isinstance(value := plist.get(key, default), kind):
            raise UsageError(f"{path}: {key} has the wrong type; see `man launchd.plist`")
        return value

    argv = [str(word) for word in get("ProgramArguments", list, [])]
    if program := get("Program", str, ""):
        argv[:1] = [program]
    if not argv:
        return []
    variables = get("EnvironmentVariables", dict, {})
    agent = Agent(
        "launchd",
        get("Label", str, path.stem),
        str(path),
        argv,
        get("WorkingDirectory", str, "/"),
        {name: value for name, value in variables.items() if isinstance(value, str)},
        is_disabled=bool(plist.get("Disabled")),
    )
    if stdin := get("StandardInPath", str, ""):
        agent.stdin = content_of(str(Path(agent.folder, stdin)))
    _schedule(agent, plist.get("StartCalendarInterval"), get("StartInterval", int, 0))
    agent.note_triggers(key for key in _TRIGGERS if plist.get(key))
    agent.note_logs(get(key, str, "") for key in _LOGS)
    agent.note_others(map(str, plist.keys() - _KNOWN))
    return [agent]


def _schedule(agent: Agent, calendar: Any, interval: int) -> None:
    if calendar is not None and interval:
        agent.to_do(f"add a schedule. It had both a calendar and a StartInterval of {interval}.")
    elif calendar is not None:
        entries = calendar if isinstance(calendar, list) else [calendar]
        agent.translate_schedule(lambda: calendars.from_launchd(entries), "StartCalendarInterval")
    elif interval:
        written = f"StartInterval {interval}"
        agent.translate_schedule(lambda: calendars.from_interval(interval), written)
        agent.note_interval()
