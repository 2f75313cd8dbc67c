"""Cron schedules, and the same minutes in launchd's and systemd's terms.

Times are naive and local, as they are for both schedulers.
"""

import itertools
import math
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from cronsim import CronSim, CronSimError

MAX_SCHEDULE_CHARS = 500
MAX_LAUNCHD_ENTRIES = 2000
SEPARATOR = "; "

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = (
    'write minute, hour, day, month and weekday, such as "0 7 * * 3" for Wednesdays at 7:00, '
    "with a semicolon between several schedules"
)
_WEEKDAYS = ("Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat")


class _Pattern(NamedTuple):
    """Fires when all fields match. An empty field matches anything. The names are launchd's."""

    Minute: list[int]
    Hour: list[int]
    Day: list[int]
    Month: list[int]
    Weekday: list[int]


def parse_schedule(value: object) -> str:
    """Cron lines with semicolons between them. It fires whenever one of them does."""
    if not isinstance(value, str) or len(value) > MAX_SCHEDULE_CHARS:
        raise ValueError(
            f"a schedule is a string of up to {MAX_SCHEDULE_CHARS} characters; {_FORM}"
        )
    lines = [line.strip() for line in value.split(";") if line.strip()] or [value]
    return SEPARATOR.join(dict.fromkeys(map(_parse_line, lines)))


def _parse_line(value: str) -> str:
    """Five cron fields, from those or from a name such as `@daily`."""
    schedule = " ".join(_NAMED.get(value.lower(), value).split())
    if len(schedule.split()) != 5:
        raise ValueError(f"{value!r} does not have five fields; {_FORM}")

    try:
        cron = CronSim(schedule, datetime.min)
    except CronSimError as error:
        raise ValueError(f"{value!r} has a {str(error).lower()}; {_FORM}") from None
    if not all(isinstance(day, int) and day >= 0 for day in (*cron.days, *cron.weekdays)):
        raise ValueError(f"{value!r} uses L or #, which cron and launchd lack; name the days")
    return schedule


def next_firing(schedule: str, after: datetime) -> datetime:
    return min(next(CronSim(line, after)) for line in schedule.split(SEPARATOR))


def _patterns(schedule: str) -> list[_Pattern]:
    lines = parse_schedule(schedule).split(SEPARATOR)
    return [pattern for line in lines for pattern in _patterns_of_line(line)]


def _patterns_of_line(line: str) -> list[_Pattern]:
    def unless_all(values: Iterable[int], count: int) -> list[int]:
        distinct = sorted(set(values))
        return distinct if len(distinct) < count else []

    cron = CronSim(line, datetime.min)
    both = _Pattern(
        unless_all(cron.minutes, 60),
        unless_all(cron.hours, 24),
        unless_all(cron.days, 31),
        unless_all(cron.months, 12),
        unless_all((day % 7 for day in cron.weekdays if isinstance(day, int)), 7),
    )
    if cron.day_and:
        return [both]
    # Cron fires on the day or on the weekday, unless one of the two fields starts with a star.
    if both.Day and both.Weekday:
        return [both._replace(Weekday=[]), both._replace(Day=[])]
    return [both._replace(Day=[], Weekday=[])]


def for_launchd(schedule: str) -> list[dict[str, int]]:
    """The entries of `StartCalendarInterval`, which knows no lists, ranges or steps."""
    entries: list[dict[str, int]] = []
    for pattern in _patterns(schedule):
        if pattern.Weekday and (pattern.Day or pattern.Month):
            other = "day of the month" if pattern.Day else "month"
            raise ValueError(
                f"launchd cannot match a weekday and a {other} together, as {schedule!r} asks; "
                "put * for one of them"
            )
        # An entry with no key at all is not documented.
        fields = {key: values for key, values in pattern._asdict().items() if values}
        fields = fields or {"Minute": range(60)}
        if len(entries) + math.prod(map(len, fields.values())) > MAX_LAUNCHD_ENTRIES:
            raise ValueError(
                f"{schedule!r} needs over {MAX_LAUNCHD_ENTRIES:,} launchd entries; "
                "put * in more of its fields"
            )
        for values in itertools.product(*fields.values()):
            entries.append(dict(zip(fields, values, strict=True)))
    return entries


def for_systemd(schedule: str) -> list[str]:
    """The values of `OnCalendar=`."""
    lines = []
    for *numbers, weekdays in _patterns(schedule):
        minute, hour, day, month = (",".join(f"{n:02d}" for n in each) or "*" for each in numbers)
        names = ",".join(_WEEKDAYS[weekday] for weekday in weekdays)
        lines.append(f"{names} *-{month}-{day} {hour}:{minute}:00".lstrip())
    return lines
