"""Time zones, moments as people type them, and calendar days, weeks and months."""

from __future__ import annotations

import contextlib
import re
import time
import unicodedata
import zoneinfo
from datetime import UTC, date, datetime, timedelta, tzinfo

from nestguard.ledger.totals import ALL_TIME, Period
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import read_duration
from nestguard.reports.terminal import Styled

# None is the machine's own zone.
Zone = tzinfo | None
KEY_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}

_DATE = re.compile(r"(\d{4})[-/.年](\d\d?)(?:[-/.月](\d\d?)日?|月)?(?:[ t](\d.*))?")
_DAYS_BACK = {"today": 0, "yesterday": 1}
_HALF_A_YEAR = 182 * 86_400


def parse_zone(name: str | None) -> Zone:
    if name is None or name.lower() == "local":
        return None
    if name.upper() == "UTC":
        return UTC
    with contextlib.suppress(ValueError):
        return datetime.strptime(name, "%z").tzinfo

    with contextlib.suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    for known in zoneinfo.available_timezones():
        if known.lower() == name.lower():
            return zoneinfo.ZoneInfo(known)
    raise UsageError(f"--timezone: {name!r} is not known; write it like Asia/Tokyo, UTC or +09:00")


def parse_period(since: str | None, until: str | None, zone: Zone) -> Period:
    """A day or month given as `until` is included whole."""
    start = ALL_TIME[0] if since is None else parse_moment("--since", since, zone)[0]
    end = ALL_TIME[1] if until is None else parse_moment("--until", until, zone)[1]
    if since and until and start >= end:
        raise UsageError(f"--since {since} is not before --until {until}; swap them")
    # Far enough out, a time has no date to show.
    start, end = (min(max(at, ALL_TIME[0]), ALL_TIME[1]) for at in (start, end))
    return start, end


def parse_moment(option: str, typed: str, zone: Zone) -> Period:
    """The day or month that the text names, or an instant as a period of no length."""
    text = unicodedata.normalize("NFKC", typed).strip()
    try:
        age = read_duration(re.sub(r"(?i) ago$", "", text))
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if age is not None:
        at = time.time() - age
        return at, at
    text = text.lower()
    if text in _DAYS_BACK:
        return _around(datetime.now(zone).date() - timedelta(_DAYS_BACK[text]), "day", zone)
    with contextlib.suppress(ValueError, OverflowError):
        if found := _DATE.fullmatch(text):
            day = date(int(found[1]), int(found[2]), int(found[3] or 1))
            if not found[4]:
                return _around(day, "day" if found[3] else "month", zone)
            clock = re.sub(r"^\d:", r"0\g<0>", found[4].upper())
            moment = datetime.fromisoformat(f"{day}T{clock}")
            at = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
            return at, at
    raise UsageError(
        f"{option}: {typed!r} is not a time; put the year first, as in 2026-03-01 or "
        "'2026-03-01 09:30', or write today, yesterday, 12h, 30d or 3mo"
    )


def _around(day: date, unit: str, zone: Zone) -> Period:
    if unit == "month":
        first = day.replace(day=1)
        following = (first + timedelta(31)).replace(day=1)
    else:
        first = day - timedelta(day.weekday() if unit == "week" else 0)
        following = first + timedelta(7 if unit == "week" else 1)
    start, end = (datetime(d.year, d.month, d.day, tzinfo=zone) for d in (first, following))
    return start.timestamp(), end.timestamp()


def calendar(used: Period, within: Period, unit: str, zone: Zone) -> dict[str, Period]:
    """The days, ISO weeks or months that touch `used`, each cut to `within`."""
    periods = {}
    at = used[0]
    while at < used[1]:
        day = datetime.fromtimestamp(at, zone).date()
        start, at = _around(day, unit, zone)
        periods[day.strftime(KEY_FORMATS[unit])] = (max(start, within[0]), min(at, within[1]))
    return periods


def days_before(at: float, days: int, zone: Zone) -> float:
    """At the same time on the clock, so that a change to summer time adds or drops no daily run."""
    return (datetime.fromtimestamp(at, zone) - timedelta(days)).timestamp()


def describe(period: Period, zone: Zone) -> str:
    since, until = (format_minute(at, zone) for at in period)
    start = "the first run" if period[0] == ALL_TIME[0] else since
    return f"{start} to {'now' if period[1] == ALL_TIME[1] else until}"


def zone_name(zone: Zone) -> str:
    return str(zone or time.strftime("%Z"))


def as_json(period: Period) -> dict[str, str | None]:
    """`until` is the first moment after the period. An open end is None."""
    ends = zip(period, ALL_TIME, strict=True)
    since, until = (None if at == open_end else iso_time(at) for at, open_end in ends)
    return {"since": since, "until": until}


def format_minute(at: float, zone: Zone) -> str:
    return datetime.fromtimestamp(at, zone).strftime("%Y-%m-%d %H:%M")


def format_time(at: float, zone: Zone = None) -> str:
    return datetime.fromtimestamp(at, zone).strftime("%Y-%m-%d %H:%M:%S")


def time_cell(at: float, zone: Zone = None, form: str = "%Y-%m-%d %H:%M:%S") -> Styled:
    """A narrow table leaves out the seconds, and the year where it goes without saying."""
    moment = datetime.fromtimestamp(at, zone)
    is_near = abs(time.time() - at) < _HALF_A_YEAR
    short = moment.strftime("%b %d %H:%M" if is_near else "%Y-%m-%d %H:%M")
    return Styled(moment.strftime(form), short=short)


def iso_time(at: float | None) -> str | None:
    if at is None:
        return None
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
