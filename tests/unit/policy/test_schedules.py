"""A schedule fires at the same minutes in every form. croniter is the independent judge."""

import re
import shutil
import subprocess
from datetime import datetime, timedelta

import pytest
from croniter import croniter
from hypothesis import assume, example, given
from hypothesis import strategies as st

from nestguard.policy.schedules import for_launchd, for_systemd, next_firing, parse_schedule

FIRINGS = 12


def field(low, high):
    number = st.integers(low, high)
    span = st.lists(number, min_size=2, max_size=2, unique=True).map(sorted)
    term = st.one_of(
        number.map(str),
        span.map(lambda ends: "{}-{}".format(*ends)),
        st.tuples(span, st.integers(2, 9)).map(lambda s: "{}-{}/{}".format(*s[0], s[1])),
    )
    listed = st.lists(term, min_size=1, max_size=3).map(",".join)
    return st.one_of(st.just("*"), listed, st.integers(2, 9).map("*/{}".format))


def is_plain(schedule):
    """croniter reads a list that names every day as a star, and cron does not."""
    fields, expanded = schedule.split(), croniter.expand(schedule)[0]
    return all(fields[i] == "*" or expanded[i] not in (["*"], list(range(7))) for i in (2, 4))


lines = (
    st.tuples(field(0, 59), field(0, 23), field(1, 28), field(1, 12), field(0, 7))
    .map(" ".join)
    .filter(is_plain)
)
schedules = st.lists(lines, min_size=1, max_size=2).map("; ".join)
moments = st.datetimes(datetime(2026, 1, 1), datetime(2029, 1, 1)).map(
    lambda moment: moment.replace(second=0, microsecond=0)
)


def by_cron(schedule, start):
    # The flag gives Debian's and Vixie's reading of a day field that starts with a star.
    crons = [croniter(line, start, implement_cron_bug=True) for line in schedule.split(";")]
    return sorted({cron.get_next(datetime) for cron in crons for _ in range(FIRINGS)})[:FIRINGS]


def by_launchd(entries, start):
    """launchd.plist(5): a missing key matches anything."""
    day, firings = start.replace(hour=0, minute=0), []
    while len(firings) < FIRINGS:
        today = {"Day": day.day, "Month": day.month, "Weekday": day.isoweekday() % 7}
        moments = {
            day.replace(hour=hour, minute=minute)
            for entry in entries
            if all(entry.get(key, value) == value for key, value in today.items())
            for hour in ([entry["Hour"]] if "Hour" in entry else range(24))
            for minute in ([entry["Minute"]] if "Minute" in entry else range(60))
        }
        firings += sorted(moment for moment in moments if moment > start)
        day += timedelta(days=1)
    return firings[:FIRINGS]


@given(schedules, moments)
@example("* * * * *", datetime(2027, 1, 1))
@example("0 7 1,15 * 7", datetime(2027, 1, 1))
@example("30 23 29-31 * *", datetime(2028, 1, 30))
def test_launchd_fires_when_cron_does(schedule, start):
    try:
        entries = for_launchd(schedule)
    except ValueError:
        assume(False)
    assert all(entry and not {"Day", "Weekday"} <= entry.keys() for entry in entries)
    assert by_launchd(entries, start) == by_cron(schedule, start)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@given(schedules, moments)
@example("* * * * *", datetime(2027, 1, 1))
@example("0 7 1,15 * 7", datetime(2027, 1, 1))
@example("0 7 */2 3 mon-fri", datetime(2027, 1, 1))
def test_systemd_fires_when_cron_does(schedule, start):
    options = [f"--iterations={FIRINGS}", f"--base-time={start} UTC"]
    said = subprocess.check_output(
        [shutil.which("systemd-analyze"), "calendar", *options, *for_systemd(schedule)],
        env={"TZ": "UTC"},
        text=True,
    )
    firings = {
        datetime.fromisoformat(at) for at in re.findall(r": \w{3} ([-\d]+ [:\d]+) UTC", said)
    }
    assert sorted(firings)[:FIRINGS] == by_cron(schedule, start)


@given(schedules, moments)
def test_the_next_run_is_the_same_as_crons(schedule, start):
    assert next_firing(schedule, start) == by_cron(schedule, start)[0]


@pytest.mark.parametrize(
    ("typed", "same_as"),
    [
        (" 0\t7  * * WED ", "0 7 * * 3"),
        ("00 07 * * 7", "0 7 * * 0"),
        ("@Weekly", "0 0 * * sun"),
        ("0 7 1-31 * 3", "0 7 * * *"),
        ("@daily;0 9 * * * ;\n0 9 * * *;", "0 0,9 * * *"),
    ],
)
def test_other_spellings_give_the_same_schedule(typed, same_as):
    assert for_launchd(typed) == for_launchd(same_as)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (7, "a string"),
        ("0 0 7 * * 3", "five fields"),
        ("@reboot", "five fields"),
        (";", "five fields"),
        ("0 9 * * *; 30 17", "'30 17' does not have five fields"),
        (["0 9 * * *", "30 17 * * *"], "semicolon"),
        ("0 24 * * *", "bad hour"),
        ("0 7 31 2 *", "bad day-of-month"),
        ("0 7 L * *", "L or #"),
        ("0 7 * * 3#1", "L or #"),
    ],
)
def test_an_invalid_schedule_names_its_error(value, cause):
    with pytest.raises(ValueError, match=cause):
        parse_schedule(value)


@given(st.lists(st.text("0137*/,-#LWmon²", min_size=1, max_size=5), min_size=5, max_size=5))
def test_any_text_is_a_schedule_or_a_value_error(fields):
    try:
        schedule = parse_schedule(" ".join(fields))
    except ValueError as error:
        assert repr(" ".join(fields)) in str(error)
    else:
        assert for_systemd(schedule)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [("0 7 * 3 3", "a month"), ("0 7 */2 * 3", "day of the month"), ("*/2 1-22 1-9 * *", "2,000")],
)
def test_what_launchd_cannot_express_is_refused(schedule, cause):
    with pytest.raises(ValueError, match=cause):
        for_launchd(schedule)
