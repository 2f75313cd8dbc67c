"""`nestguard costs` and `runs` agree with the ledger's rows, however they are cut."""

import csv
import functools
import io
import json
import runpy
import time
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner
from helpers import configure
from hypothesis import given, settings
from hypothesis import strategies as st

from nestguard.cli.group import cli
from nestguard.ledger import events, lifecycle, queries, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Totals
from nestguard.policy.outcomes import OK, Cause, Outcome, Refusal, UsageError, failed
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.usage import Usage
from nestguard.reports import costs, periods, trends

fill = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "big_ledger.py"))["fill"]
TOKYO = ZoneInfo("Asia/Tokyo")
ZONES = ["UTC", "Asia/Kathmandu", "America/Santiago", "Australia/Lord_Howe", "-03:07"]


def begin(ledger, label, usage=None, *, at=None, kind=Kind.CLAUDE):
    ident = f"{ledger.value('SELECT count(*) FROM runs'):012x}"
    run = Run(ident, kind, label, 1, at or time.time(), "/", state=State.RUNNING)
    run = run._replace(started=run.created)
    runs.insert(ledger, run)
    if usage:
        events.add(ledger, run.id, "first_response", cost=usage.cost // 2)
        spend.book(ledger, run, {"opus": usage})
    return run


def record(ledger, label, usage=None, verdict=OK, *, exact=True, **more):
    return lifecycle.end(ledger, begin(ledger, label, usage, **more).id, verdict, exact=exact)


def shown(*args):
    done = CliRunner().invoke(cli, args, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture
def ledger(offline):
    with Ledger() as opened:
        yield opened


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """A year of trees, some of them changed after their end, and a live run."""
    home = str(tmp_path_factory.mktemp("year"))
    fill(home, 1200)
    with Ledger(home) as ledger:
        for run in queries.latest(ledger, 20, outcome="ok"):
            spend.book(ledger, run, {"late": Usage(7, 1, 2, 3, 4)})
        some = "SELECT tree FROM runs WHERE seq % 40 = 0"
        ledger.rows(f"UPDATE runs SET created = created - 99999 WHERE tree IN ({some})")
        ledger.rows("UPDATE runs SET label = 'moved' WHERE seq % 40 = 0 AND level > 1")
        ledger.rows("DELETE FROM runs WHERE seq % 97 = 0 AND level = 3")
        begin(ledger, "moved", Usage(5, 5), at=time.time() - 86_400)
        every = [(run, spend.usage_of(ledger, run.id)) for run in queries.latest(ledger, None)]
        yield ledger, every


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Two ledgers of one moment, the second with ten times the runs."""
    homes = {str(tmp_path_factory.mktemp("crowded")): count for count in (400, 4000)}
    for home, count in homes.items():
        fill(home, count, days=0)
    return list(homes)


@settings(max_examples=120)
@given(
    by=st.sampled_from(costs.GROUPINGS),
    days_back=st.lists(st.floats(-1, 370), min_size=2, max_size=2),
    label=st.sampled_from([None, None, "moved", "dept-経理"]),
    zone=st.sampled_from(ZONES).map(periods.parse_zone),
)
def test_every_grouping_equals_the_sum_of_its_runs(year, by, days_back, label, zone):
    ledger, every = year
    since, until = sorted(time.time() - days * 86_400 for days in days_back)
    counts, dollars, tokens, on_failed = Counter(), Counter(), Counter(), Counter()
    labels = {run.id: run.label for run, _ in every}
    for run, usage in every:
        chosen_by = labels[run.tree if by in ("job", "tree") else run.id]
        if run.started and since <= run.created < until and label in (None, chosen_by):
            when = datetime.fromtimestamp(run.created, zone)
            keys = {"key": run.key, "label": run.label, "level": f"L{run.level}", "tree": run.tree}
            keys |= {unit: when.strftime(form) for unit, form in periods.KEY_FORMATS.items()}
            keys["job"] = labels[run.tree]
            counts.update(list(usage) if by == "model" else [keys[by]])
            for model, used in usage.items():
                key = keys.get(by, model)
                dollars[key] += used.cost
                tokens[key] += used.cache_read_tokens
                on_failed[key] += used.cost * bool(run.verdict and run.verdict.outcome == "failed")
    found = costs.gather(ledger, by, (since, until), label, zone)
    assert {
        key.split(" ")[-1]: (row.runs, row.cost, row.cache_read_tokens, row.failed_cost)
        for key, row in found.rows.items()
    } == {key: (counts[key], dollars[key], tokens[key], on_failed[key]) for key in counts}
    assert found.total.cost == dollars.total()


@settings(max_examples=30)
@given(
    by=st.lists(st.sampled_from(costs.GROUPINGS), min_size=2, max_size=3, unique=True),
    label=st.sampled_from([None, "dept-経理"]),
)
def test_several_groupings_add_up_to_each_one(year, by, label):
    ledger, period = year[0], (time.time() - 45 * 86_400, time.time())
    found = costs.break_down(ledger, tuple(by), period, label, TOKYO, None)
    assert sum(sums.cost for sums in found.rows.values()) == found.total.cost
    for at, each in enumerate(by if label is None else ()):
        summed = Counter()
        for keys, sums in found.rows.items():
            summed[keys[at]] += sums.cost
        alone = costs.gather(ledger, each, period, None, TOKYO).rows
        assert summed == Counter({key: sums.cost for key, sums in alone.items()})


def test_only_the_table_by_tree_says_when_each_ran(ledger):
    for day in (2, 9):
        record(ledger, "a", Usage(10**6), at=datetime(2026, 3, day, 12).timestamp())
    args = ("costs", "--by", "tree", "--limit", "1")
    assert "2026-03-09 12:00" in shown(*args).partition("a@L")[2].splitlines()[0]
    assert shown(*args, "--csv").startswith('"key","runs",')


def test_two_groupings_are_two_columns(ledger):
    for label, day in (("a", 2), ("a", 9), ("b", 9)):
        record(ledger, label, Usage(10**6), at=datetime(2026, 3, day, 12).timestamp())
    keys = [["a", "2026-W10"], ["a", "2026-W11"], ["b", "2026-W11"]]
    args = ("costs", "--by", "job", "--by", "week")
    rows = list(csv.reader(io.StringIO(shown(*args, "--csv"))))
    assert [row[:2] for row in rows] == [["job", "week"], *keys]
    table = shown("costs", "--by", "week", "--by", "job").partition("All labels.\n")[2]
    rows = [line.split() for line in table.splitlines()]
    assert [[job, week] for week, job, *_ in rows[:4]] == [["job", "week"], *keys]
    assert [[row["job"], row["week"]] for row in json.loads(shown(*args, "--json"))["rows"]] == keys


@pytest.mark.parametrize("by", ["key", "job", "level", "day", "model", "tree"])
@pytest.mark.parametrize("label", [None, "dept-ops"])
def test_the_work_does_not_grow_with_the_runs(crowded, by, label):
    steps = []
    for home in crowded:
        with Ledger(home) as ledger:
            taken = []
            ledger._db.set_progress_handler(functools.partial(taken.append, 1), 100)
            costs.gather(ledger, by, (1.5, time.time() + 86_400), label, limit=3)
            queries.latest(ledger, 3, label=label, level=5 if label is None else None)
        steps.append(len(taken))
    assert steps[1] < 2 * steps[0] + 30


@pytest.mark.parametrize("by", costs.GROUPINGS)
def test_rows_past_the_limit_are_summed(year, by):
    found = costs.gather(year[0], by, limit=2)
    assert len(found.rows) == 3 and list(found.rows)[-1] == "(others)"
    assert sum(row.cost for row in found.rows.values()) == sum(run.spent for run, _ in year[1])


@given(
    label=st.sampled_from([None, "moved"]),
    level=st.sampled_from([None, 1, 3]),
    outcome=st.sampled_from([None, *Outcome]),
    live=st.booleans(),
    roots=st.booleans(),
)
def test_runs_are_filtered_latest_first(year, label, level, outcome, live, roots):
    ledger, every = year
    wanted = [
        run.created
        for run, _ in every
        if label in (None, run.label)
        and level in (None, run.level)
        and outcome in (None, run.verdict and run.verdict.outcome)
        and not (live and run.verdict)
        and not (roots and run.ancestor_ids)
    ]
    filters = {"label": label, "level": level, "outcome": outcome, "live": live, "roots": roots}
    found = queries.latest(ledger, 9, **filters)
    assert [run.created for run in found] == sorted(wanted, reverse=True)[:9]


def test_a_row_has_every_documented_figure(offline, ledger):
    configure(offline, "[limits]\nmonthly_usd = 50\n[jobs.dept]\ndaily_usd = 1\n")
    record(ledger, "dept", Usage(1_000_000, 10, 20, 60, 30))
    record(ledger, "dept", Usage(500_000), failed(Cause.STATUS, "no"))
    record(ledger, "dept", verdict=Refusal(Cause.TOOLS, "none given").verdict)
    record(ledger, "fan", kind=Kind.GROUP)
    found = offline.json("costs")
    assert found["total_usd"] == 1.5
    assert found["rows"] == [
        {
            "key": "dept@L1",
            "runs": 2,
            "cost_usd": 1.5,
            "exact": True,
            "start_usd": 0.375,
            "failed_runs": 1,
            "failed_usd": 0.5,
            "input_tokens": 10,
            "output_tokens": 20,
            "cache_read_tokens": 60,
            "cache_write_tokens": 30,
            "cache_share": 0.6,
        }
    ]
    assert [cap["left_usd"] for cap in found["caps"]] == [98.5, 48.5, 0]
    assert "monthly cap: $48.50 left of $50.00\ndaily cap of dept: $0.00" in shown("costs")


def test_a_jobs_unused_cap_is_shown_only_when_asked_for(offline, ledger):
    configure(offline, "[jobs.idle]\ndaily_usd = 1\n")
    assert "idle" not in shown("costs") and "daily cap: " in shown("costs")
    assert "daily cap of idle" in shown("costs", "--by", "job", "--label", "idle")


def test_an_unknown_cost_is_never_zero(ledger):
    record(ledger, "cut", Usage(200_000), failed(Cause.SIGNAL, "killed"), exact=False)
    record(ledger, "lost", None, failed(Cause.SIGNAL, "killed"), exact=False)
    for output in (shown("costs"), shown("runs"), shown("tree", "cut") + shown("tree", "lost")):
        assert "at least $0.20" in output and "unknown" in output and "$0.00" not in output


def test_a_broken_configuration_does_not_hide_the_costs(offline, ledger):
    record(ledger, "dept", Usage(10_000))
    configure(offline, "[limits")
    done = offline.nestguard("costs")
    assert (done.returncode, "$0.01" in done.stdout) == (0, True)
    assert "caps are not shown" in done.stderr


def test_until_includes_its_day_in_the_given_time_zone(ledger):
    record(ledger, "a", Usage(10_000), at=datetime(2026, 3, 1, 8, 59, tzinfo=TOKYO).timestamp())
    asked = ["costs", "--by", "day", "--until", "2026-02-28", "--timezone"]
    assert "2026-02-28" in shown(*asked, "utc")
    assert "No runs match" in shown(*asked, "asia/tokyo")


def test_csv_is_safe_in_a_spreadsheet(ledger):
    for label in ('=SUM(1,"2")', "-1+1", "a;=1", "経理"):
        record(ledger, label, Usage(10_000))
    output = shown("costs", "--by", "label", "--csv")
    rows = list(csv.DictReader(io.StringIO(output.removeprefix("\ufeff"))))
    assert [row["key"] for row in rows] == ["'-1+1", '\'=SUM(1,"2")', "a;=1", "経理"]
    assert output.startswith("\ufeff") and '"a;=1",1,0.01,' in output
    assert shown("costs", "--by", "level", "--csv").startswith('"key"')


@pytest.mark.parametrize(
    "typed",
    [
        *("2026-03-01", "2026/3/1", "2026年3月1日", "２０２６-０３", " 2026.03.01 0:00 "),
        *("2026-03-01T00:00:00", "2026-02-28t15:00z", "2026-02-28 16:00+01:00"),
    ],
)
def test_a_time_may_be_written_in_many_ways(typed):
    midnight = datetime(2026, 3, 1, tzinfo=TOKYO).timestamp()
    assert periods.parse_period(typed, None, TOKYO)[0] == midnight


@given(
    st.text() | st.from_regex(r"\d{4}-\d\d?(-\d\d?( \d\d?:\d\d)?)?|\d{1,12}[dw]", fullmatch=True)
)
def test_any_text_is_a_time_or_a_usage_error(year, typed):
    try:
        period = periods.parse_period(typed, None, None)
    except UsageError as error:
        assert "put the year first" in str(error)
    else:
        assert costs.gather(year[0], "month", period).total.runs <= len(year[1])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["costs", "--since", "03/04/2026"], "put the year first"),
        (["costs", "--since", "today", "--until", "30d"], "swap them"),
        (["costs", "--timezone", "../Tokyo"], "like Asia/Tokyo"),
        (["costs", "--json", "--csv"], "choose one"),
        (["runs", "--label", "dept@L1"], "holds '@'"),
        (["runs", "--tree", "nobody"], "no run is named"),
        (["tree", "nobody"], "no run is named"),
        (["report", "-o", "no/such/folder.html"], "give another --output"),
    ],
)
def test_bad_input_names_the_fix(offline, capfd, args, words):
    done = CliRunner().invoke(cli, args, catch_exceptions=False)
    assert done.exit_code == 2
    assert words in done.output + capfd.readouterr().err


@pytest.mark.parametrize("command", ["costs", "runs", "tree", "logs", "report"])
def test_an_empty_ledger_says_how_to_begin(offline, command):
    assert "nestguard demo" in shown(command)
    done = offline.nestguard(command, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout[0] in "{[n" and "nestguard.reports.terminal" in done.stderr
    assert " rich" not in done.stderr


def test_costs_states_its_period_and_filter(ledger):
    assert shown("costs").startswith("Period: all time (")
    record(ledger, "a", Usage(10_000), at=datetime(2026, 3, 2, 9, tzinfo=TOKYO).timestamp())
    assert "all time, 2026-03-02 00:00 to now (UTC). All" in shown("costs", "--timezone", "utc")
    asked = ["costs", "--since", "2026-03", "--until", "2026-03", "--timezone", "Asia/Tokyo"]
    stated = "Period: 2026-03-01 00:00 to 2026-04-01 00:00 (Asia/Tokyo). Only the label"
    assert all(shown(*asked, "--label", label).startswith(stated) for label in ("a", "nobody"))
    assert json.loads(shown(*asked, "--json"))["period"] == {
        "since": "2026-02-28T15:00:00.000+00:00",
        "until": "2026-03-31T15:00:00.000+00:00",
        "timezone": "Asia/Tokyo",
    }
    for far in ("--since=999999999w", "--until=999999999w", "--until=9998-12"):
        assert "Period: " in shown("costs", "--by", "job", "--by", "month", far)


def test_the_job_that_grew_most_is_first_and_each_change_has_its_reason(ledger):
    days = {"dearer": (20, 9, 2), "busier": (9, 3, 2), "new": (1,), "gone": (9,), "same": (9, 2)}
    for job, ages in days.items():
        for age in ages:
            cost = {("dearer", 2): 4, ("new", 1): 9}.get((job, age), 1) * 10**6
            record(ledger, job, Usage(cost), at=time.time() - age * 86_400, exact=job != "busier")
    skipped = Run("f" * 12, Kind.CLAUDE, "same", 1, time.time() - 60, "/", state=State.ENDED)
    runs.insert(ledger, skipped._replace(verdict=OK))
    lines = shown("costs", "--by", "job", "--by", "week").splitlines()[3:8]
    assert [" ".join(line.split()) for line in lines] == [
        "dearer $1.00 $4.00 +$3.00 +300% 1 → 1 $4.00 +300% per run",
        "busier at least $1.00 at least $2.00 about +$1.00 +100% 1 → 2 at least $1.00 more runs",
        "new $0.00 $9.00 +$9.00 - 0 → 1 $9.00 new",
        "same $1.00 $1.00 - +0% 1 → 1 $1.00",
        "gone $1.00 $0.00 -$1.00 -100% 1 → 0 - did not run",
    ]


@pytest.mark.parametrize("until", ["2026-03-09 07:30", "2025-11-03 06:30", "2026-01-01 07:30"])
def test_a_steady_job_does_not_change_with_the_clocks_or_in_a_new_week(ledger, until):
    zone, end = ZoneInfo("America/New_York"), datetime.fromisoformat(until)
    for age in range(20):
        at = (end - timedelta(age)).replace(hour=7, minute=0, tzinfo=zone)
        record(ledger, "daily", Usage(10**6), at=at.timestamp())
    moment = end.replace(tzinfo=zone).timestamp()
    (job,) = trends.compare(ledger, "week", moment, None, zone).jobs
    assert job.previous == job.latest == (7, 7 * 10**6, True)


@settings(max_examples=25)
@given(
    unit=st.sampled_from(sorted(trends.DAYS)),
    days_back=st.lists(st.floats(-1, 370), min_size=2, max_size=2),
    zone=st.sampled_from(ZONES).map(periods.parse_zone),
)
def test_a_trend_adds_up_to_the_plain_total(year, unit, days_back, zone):
    ledger, period = year[0], tuple(sorted(time.time() - days * 86_400 for days in days_back))
    compared = trends.compare(ledger, unit, period[1], None, zone)
    for part in ("previous", "latest"):
        plain = costs.gather(ledger, "key", getattr(compared, part)).total.cost
        assert sum(getattr(job, part).cost for job in compared.jobs) == plain
    history, plain = (
        trends.history(ledger, unit, period, None, zone),
        costs.gather(ledger, unit, period, None, zone),
    )
    assert Totals.of(history.total.values()) == plain.total
    for name, jobs in history.columns.items():
        assert Totals.of(jobs.values()) == plain.rows.get(name, Totals())
