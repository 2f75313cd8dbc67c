"""The cron schedule that fires when an old one does. A ValueError says why there is none."""

from __future__ import annotations

import itertools
import re
import time
import zoneinfo
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from nestguard.policy.schedules import SEPARATOR, parse_schedule

# Minutes, hours, days, months and weekdays. It fires when all match.
Pattern = tuple[frozenset[int], ...]

_RANGES = (range(60), range(24), range(1, 32), range(1, 13), range(7))
_ALL = tuple(map(frozenset, _RANGES))
_DAY, _WEEKDAY = 2, 4
_DAY_SECONDS = 86_400
_LAUNCHD_KEYS = ("Minute", "Hour", "Day", "Month", "Weekday")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_NAMED = {
    "minutely": "*:*",
    "hourly": "*:0",
    "daily": "0:0",
    "weekly": "Mon",
    "monthly": "*-1",
    "quarterly": "1/3-1",
    "semiannually": "1,7-1",
    "yearly": "1-1",
    "annually": "1-1",
}
_ON_CALENDAR = re.compile(
    r"(?i)(?P<weekdays>(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*(?:,|\.\.|-)?)+ )?"
    r"(?:(?:\*-)?(?P<month>[\d*,./]+)-(?P<day>[\d*,./]+) )?"
    r"(?:(?P<hour>[\d*,./]+):(?P<minute>[\d*,./]+)(?::0+)? )?"
    r"(?P<zone>[a-z][\w/+-]* )?"
)


def from_interval(seconds: float) -> str:
    if seconds == 7 * _DAY_SECONDS:
        return parse_schedule("@weekly")
    if seconds <= 0 or seconds % 60 or _DAY_SECONDS % seconds:
        raise ValueError("cron can only repeat at whole minutes that divide a day")
    starts = range(0, _DAY_SECONDS // 60, int(seconds) // 60)
    return from_launchd([{"Hour": start // 60, "Minute": start % 60} for start in starts])


def from_launchd(entries: Sequence[Mapping[str, object]]) -> str:
    patterns = []
    for entry in entries:
        if not isinstance(entry, Mapping) or entry.keys() - {*_LAUNCHD_KEYS}:
            raise ValueError(f"an entry may only have {', '.join(_LAUNCHD_KEYS)}")
        fields = list(_ALL)
        for at, key in enumerate(_LAUNCHD_KEYS):
            if key in entry:
                value = 0 if (key, entry[key]) == ("Weekday", 7) else entry[key]
                if not isinstance(value, int) or value not in _ALL[at]:
                    raise ValueError(f"{value!r} is no valid {key}")
                fields[at] = frozenset([value])
        pattern = tuple(fields)
        if "Day" in entry and "Weekday" in entry:  # Either one will do.
            patterns += [_opened(pattern, _DAY), _opened(pattern, _WEEKDAY)]
        else:
            patterns.append(pattern)
    return _in_few_lines(patterns)


def from_systemd(expressions: Sequence[str]) -> str:
    return _in_few_lines(map(_on_calendar, expressions))


def from_cron(fields: str, zone: str | None) -> str:
    schedule = parse_schedule(fields)
    _require_local(zone)
    return schedule


def _require_local(zone: str | None) -> None:
    if not zone:
        return
    try:
        other = zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{zone} is no time zone known here") from None
    for moment in (time.time() + day * _DAY_SECONDS for day in range(366)):
        local = timedelta(seconds=time.localtime(moment).tm_gmtoff)
        if datetime.fromtimestamp(moment, other).utcoffset() != local:
            raise ValueError(f"it is in {zone} time, and a schedule is in local time")


def _on_calendar(expression: str) -> Pattern:
    words = [_NAMED.get(word.lower(), word) for word in expression.split()]
    found = _ON_CALENDAR.fullmatch(" ".join(words) + " ")
    if found is None:
        raise ValueError("cron has no seconds, no years and no days from a month's end")
    _require_local((found["zone"] or "").strip())
    fields = (found["minute"] or "0", found["hour"] or "0", found["day"], found["month"])
    numbers = [_values(text or "*", every) for text, every in zip(fields, _RANGES, strict=False)]
    names = (found["weekdays"] or "*").lower().replace("-", "..").strip(" ,")
    counted = re.sub("[a-z]+", lambda name: str(_WEEKDAYS.index(name[0][:3]) + 1), names)
    return (*numbers, frozenset(day % 7 for day in _values(counted, range(1, 8))))


def _values(text: str, every: range) -> frozenset[int]:
    values: set[int] = set()
    for term in text.split(","):
        found = re.fullmatch(r"(?:\*|(\d+)(?:\.\.(\d+))?)(?:/0*([1-9]\d*))?", term)
        if found is None:
            raise ValueError(f"{term!r} is not valid")
        first = int(found[1] or every[0])
        last = int(found[2] or (every[-1] if found[3] or not found[1] else first))
        if first not in every or last not in every or last < first:
            raise ValueError(f"{term!r} is out of range")
        values.update(range(first, last + 1, int(found[3] or 1)))
    return frozenset(values)


def _opened(pattern: Pattern, at: int) -> Pattern:
    return (*pattern[:at], _ALL[at], *pattern[at + 1 :])


def _in_few_lines(patterns: Iterable[Pattern]) -> str:
    merged = list(patterns)
    for at in (*range(5), *range(5)):
        groups: dict[Pattern, frozenset[int]] = {}
        for pattern in merged:
            others = _opened(pattern, at)
            groups[others] = groups.get(others, frozenset()) | pattern[at]
        merged = [(*each[:at], values, *each[at + 1 :]) for each, values in groups.items()]
    if not merged:
        raise ValueError("it is empty")
    return parse_schedule(SEPARATOR.join(map(_line, merged)))


def _line(pattern: Pattern) -> str:
    fields = [_field(values, every) for values, every in zip(pattern, _RANGES, strict=True)]
    if "*" in (fields[_DAY][0], fields[_WEEKDAY][0]):
        return " ".join(fields)
    # Both must match only if one of the two starts with a star.
    for at in (_DAY, _WEEKDAY):
        if starred := _starred(pattern[at], _RANGES[at]):
            return " ".join([*fields[:at], starred, *fields[at + 1 :]])
    raise ValueError("cron cannot ask for a weekday and a day of the month together")


def _field(values: frozenset[int], every: range) -> str:
    starred = _starred(values, every)
    return starred if starred and len(values) > 2 else _listed(values)


def _starred(values: frozenset[int], every: range) -> str | None:
    for step in range(1, len(every) + 1):
        if values == set(every[::step]):
            return "*" if step == 1 else f"*/{step}"
    return None


def _listed(values: frozenset[int]) -> str:
    terms = []
    for _, pairs in itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0]):
        run = [str(value) for _, value in pairs]
        terms += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ",".join(terms)
