"""Old schedules, units and scripts are read as their own programs read them."""

import shutil
import subprocess
from datetime import datetime, timedelta
from itertools import islice

import pytest
from cronsim import CronSim
from helpers import script, write
from hypothesis import assume, example, given
from hypothesis import strategies as st
from strategies import joined

from nestguard.claude.history import ANY
from nestguard.jobs.importing import adopting, calendars, crontabs, units
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.importing.secrets import Secrets
from nestguard.jobs.scripts import shell
from nestguard.policy.schedules import for_launchd, for_systemd
from nestguard.supervisor.process import shell_files

START = datetime(2027, 1, 1)


def field(low, high):
    listed = st.lists(st.integers(low, high).map(str), min_size=1, max_size=4).map(",".join)
    return st.one_of(st.just("*"), listed, st.integers(2, 9).map("*/{}".format))


def firings(schedule, count=100):
    every = (islice(CronSim(line, START), count) for line in schedule.split(";"))
    return sorted({moment for moments in every for moment in moments})[:count]


cron_line = st.tuples(field(0, 59), field(0, 23), field(1, 28), field(1, 12), field(0, 7)).map(
    " ".join
)
schedules = st.lists(cron_line, min_size=1, max_size=2).map("; ".join)


@given(schedules)
def test_a_schedule_comes_back_from_launchd(schedule):
    try:
        entries = for_launchd(schedule)
    except ValueError:
        assume(False)
    assert firings(calendars.from_launchd(entries)) == firings(schedule)


@given(schedules)
def test_a_schedule_comes_back_from_systemd(schedule):
    assert firings(calendars.from_systemd(for_systemd(schedule))) == firings(schedule)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize(
    "form",
    [
        *("minutely", "hourly", "daily", "weekly", "monthly", "quarterly", "semiannually"),
        *("yearly", "Mon..Fri 9:00", "saturday,Sun *-*-* 08..17/3:15,45:00", "*:0/20", "Mon-Wed"),
        *("*-*-2/5 4:5", "03-01", "Fri..Sun *-6..8-* 23:59", "Wed, 17:48"),
    ],
)
def test_on_calendar_fires_when_systemd_says(form):
    command = ["systemd-analyze", "calendar", "--iterations=9", f"--base-time={START} UTC", form]
    said = subprocess.check_output(command, env={"TZ": "UTC", "PATH": "/usr/bin:/bin"}, text=True)
    assert all(f"{moment} UTC" in said for moment in firings(calendars.from_systemd([form]), 9))


@pytest.mark.parametrize(
    ("translate", "old", "why"),
    [
        (calendars.from_interval, 7 * 3600, "divide"),
        (calendars.from_interval, 90, "divide"),
        (calendars.from_launchd, [{"Hour": "9"}], "no valid Hour"),
        (calendars.from_launchd, [{"hour": 9}], "may only have"),
        (calendars.from_launchd, [], "empty"),
        (calendars.from_systemd, ["Mon *-*-1..7"], "together"),
        (calendars.from_systemd, ["*:*:30"], "seconds"),
        (calendars.from_systemd, ["2027-01-01"], "years"),
        (calendars.from_systemd, ["9:00 Pacific/Chatham"], "Pacific/Chatham"),
    ],
)
def test_a_schedule_that_would_differ_is_not_translated(translate, old, why):
    with pytest.raises(ValueError, match=why):
        translate(old)


def test_every_interval_that_divides_a_day_is_kept():
    for minutes in (each for each in range(1, 1441) if 1440 % each == 0):
        expected = [START + timedelta(minutes=minutes * number) for number in range(1, 101)]
        assert firings(calendars.from_interval(minutes * 60)) == expected


def test_a_crontab_is_read_as_cron_reads_it():
    lines = [
        "A = 'b c'",
        r"5 4 * * sun date +\%F%one%two",
        "x",
        "CRON_TZ=Pacific/Chatham",
        "@daily z",
    ]
    first, second = crontabs.read("\n".join(lines), "tab", errors := [])
    assert (first.argv[2], first.stdin, first.env) == ("date +%F", "one\ntwo", {"A": "b c"})
    assert (first.schedule, second.schedule) == ("5 4 * * sun", None)
    assert "Pacific/Chatham" in second.notes[0] and errors[0].startswith("tab, line 3")


def test_a_unit_is_read_as_systemd_reads_it(tmp_path):
    line = "-claude -p \"%i: 5%% of $$1\\n'${A}'\" \\\n# a comment\n $B"
    text = "[Service]\nExecStart=old\nEnvironment=\"A=x y\" 'B=--model m'\nUser=me\n"
    service = write(tmp_path / "ask@.service", text + "TimeoutStartSec=1h 30min")
    write(tmp_path / "ask@.service.d/new.conf", f"[Service]\nExecStart=\nExecStart={line}\n")
    write(tmp_path / "other.timer", "[Timer]\nUnit=ask@news.service\nOnUnitActiveSec=15min\n")
    (agent,) = units.read(service)
    assert agent.argv == ["claude", "-p", "news: 5% of $1\n'x y'", "--model", "m"]
    assert (agent.label, agent.schedule, agent.timeout) == ("other.timer", "*/15 * * * *", 5400)
    assert "User" in agent.notes[-1]


def test_a_units_variables_stay_in_their_file_and_its_condition_is_kept(tmp_path):
    file = write(tmp_path / "my env", "# a note\nA=hunter2\nB='x y'\n\n")
    lines = f"EnvironmentFile={file}\nExecCondition=test -f go\nExecStart=printenv A B"
    service = write(tmp_path / "a.service", f"[Service]\n{lines}\n")
    (agent,) = units.read(service)
    assert "hunter2" not in repr(agent) and agent.when == "test -f go || exit 1"
    assert subprocess.check_output(agent.argv, text=True) == "hunter2\nx y\n"
    for text in ("A=x y\n", "A=$B\n", "A=x\r\n", 'A="`x`"\n'):
        file.write_bytes(text.encode())
        (agent,) = units.read(service)
        assert agent.argv[0] == "printenv" and "A" in agent.env and "secrets" in agent.notes[0]


def read(tmp_path, text):
    path = write(tmp_path / "job.sh", text)
    return shell.read(["/bin/bash", str(path), "one"], str(tmp_path), {"HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("text", "prompt", "is_all"),
    [
        ('A=x B=y\nclaude -p "$A $B \\"$1\\"\n\n \\$C 日本"', 'x y "one"\n\n $C 日本', True),
        (
            "ARGS=(-p)\nARGS+=('a b')\ncaffeinate -i timeout -k 5 9m claude \"${ARGS[@]}\"",
            "a b",
            True,
        ),
        ("cat <<-'E' | claude -p\n\t$x\n\tE", "$x\n", True),
        ('P=$(cat <<E\nin ~ $HOME.\nE\n)\nenv A=1 claude -p "${Q:-$P}"', "in ~ HOME.", True),
        ("flock -n lock -c 'claude -p \"$(<job.sh)\"'", None, True),
        ('f() { shift; "$(which claude)" "$@"; }\ncd . || exit 1\nf x -p $\'a\\nb\'', "a\nb", True),
        ("read -r -d '' P <<E\nhi\nE\nclaude -p \"$P\"", "hi", False),
        ('for f in *.md; do claude -p "Read $f"; done', f"Read {ANY}", False),
        ("git diff | claude -p Review", f"Review{ANY}", False),
        ("claude -p hi > report.md", "hi", False),
        ("claude -p hi &", "hi", False),
        ("unset ANTHROPIC_API_KEY; claude -p hi", "hi", False),
        ("case $1 in a) claude -p a;; b|o*) claude -p hi;; *) claude -p c;; esac", "hi", False),
        ("case $1 in one) shift;; --run) claude -p hi;; esac", "hi", False),
        ("case $(date +%u) in 1) claude -p hi;; *) date;; esac", "hi", False),
        ("claude -p hi || mail me", "hi", False),
        ("if true; then claude -p hi; fi", "hi", False),
        ("test -e x && claude -p hi", "hi", False),
        ("trap clean EXIT; claude -p hi", "hi", False),
        ('. missing.sh; claude_run a -p "hi"', "hi", False),
        ("f() { f; f; }; f; ls | xargs claude -p hi", f"hi{ANY}", False),
    ],
)
def test_a_scripts_prompt_is_found_and_other_work_is_noticed(tmp_path, text, prompt, is_all):
    reading = read(tmp_path, text)
    (call,) = reading.calls
    assert call.prompt.replace(str(tmp_path), "HOME") == (prompt or text)
    assert reading.does_more is not is_all


@pytest.mark.parametrize(
    "choice",
    [
        "if [ -x ~/claude ]; then C=~/claude; else C=/no/claude; fi",
        "for c in /no/claude ~/claude /none/claude; do [ -x $c ] && C=$c; done",
    ],
)
def test_of_several_places_for_claude_the_one_that_exists_counts(tmp_path, choice):
    claude = write(tmp_path / "claude", "")
    assert [call.program for call in read(tmp_path, f"{choice}\n$C -p hi").calls] == [str(claude)]


@pytest.mark.parametrize(
    "loop", ['f in "$HOME"/jobs/*.sh; do . "$f"', "f in a b; do sh jobs/$f.sh"]
)
def test_a_loop_over_scripts_is_followed_into_each(tmp_path, loop):
    for name in "ab":
        write(tmp_path / f"jobs/{name}.sh", f"claude -p {name}")
    assert [call.prompt for call in read(tmp_path, f"for {loop}; done").calls] == ["a", "b"]


@pytest.mark.parametrize(("text", "is_all"), [("GH=abc", False), ("PATH=/opt/bin", True)])
def test_a_sourced_file_of_variables_stays_in_use(tmp_path, text, is_all):
    write(tmp_path / ".env", text)
    assert read(tmp_path, "set -a; . ./.env; claude -p hi").does_more is not is_all


@pytest.mark.parametrize("name", [name for name in ("bash", "zsh") if shutil.which(name)])
@pytest.mark.parametrize("launcher", ["", "nice"])
def test_a_nested_scripts_call_by_path_becomes_a_plain_one(tmp_path, name, launcher):
    claude = script(tmp_path / "real/claude", "echo by path")
    shims = script(tmp_path / "shims/claude", 'echo plain "$@"').parent
    for file, text in shell_files.files(str(shims)).items():
        write(shims / file, text)
    write(tmp_path / "shared.sh", f'C={claude}\nask() {{ {launcher} "$C" -p "$1"; }}')
    write(tmp_path / "inner.sh", ". ./shared.sh\nask hi")
    write(tmp_path / "outer.sh", f"{name} inner.sh")
    command = adopting.adopted(Agent("cron", "", "", [name, "outer.sh"], str(tmp_path), {}))
    assert command.argv == [name, "outer.sh"] and not command.reading.bypasses
    env = {"HOME": str(tmp_path), **command.env, **shell_files.variables(str(shims), {})}
    options = {"cwd": tmp_path, "env": env, "stdin": subprocess.DEVNULL, "text": True}
    assert subprocess.check_output(command.argv, **options) == "plain -p hi\n"


def test_the_agent_sdk_is_found_with_its_prompt_and_its_fix(tmp_path):
    write(
        tmp_path / "a.py", "from claude_agent_sdk import query\nP = 'Hi'\nquery(prompt=f'{P} {x}')"
    )
    (call,) = read(tmp_path, "uv run python a.py").calls
    assert call.prompt == f"Hi {ANY}" and "a.py, line 1" in call.bypass.problem


PIECES = (
    *("claude", "-p", " ", " ", "\n", "'", '"', "$(", ")", "(", "${", "}", "{", "$A", "A=", "`"),
    *(
        "|",
        "&&",
        "||",
        "<",
        "<<E",
        "E",
        "<<<",
        ">",
        "cd",
        ".",
        "env",
        "bash -c",
        "eval",
        "f()",
        "\\",
    ),
    *("é", "shift", "export", "timeout", "flock", "$@", "for", "nestguard", "claude_run", ";"),
)


@given(joined(*PIECES, most=14))
@example("${${4\U000eedcc")
def test_any_text_can_be_read_and_one_without_claude_calls_nothing(text):
    reading = shell.read(["/bin/sh", "-c", text], "/nowhere", {})
    assert "claude" in text or not reading.calls


@pytest.mark.parametrize(
    "text",
    [
        "See https://github.com/a/b/commit/0123456789abcdef0123456789abcdef01234567",
        "The key: be brief. Use the token budget well --max-thinking-tokens 900",
        'curl -H "Authorization: Bearer $TOKEN" GIT_AUTHOR_NAME=someone KEY_FILE=/a/b',
        "Bash(API_TOKEN=* make), Bash(git status *)",
        "mysql -p db | claude -p Sum; PAGE_ID=0123456789abcdef0123456789abcdef",
    ],
)
def test_ordinary_text_is_not_taken_for_a_secret(text):
    assert Secrets({}, [text]).hidden(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "mysql -uroot -phunter2 db",
        "sshpass -p 'hunter2' ssh host",
        "DB_PW=hunter2",
        "SENTRY=https://hunter2hunter2hunter2@o1.example/1",
        "WEATHER=hunter2hunter2hunter2hunter2",
    ],
)
def test_a_secret_is_hidden(text):
    assert "hunter2" not in Secrets({}, [text]).hidden(text)
