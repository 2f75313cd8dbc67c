"""`nestguard init` writes files that work."""

import re
import shlex
import subprocess

import pytest
from helpers import configure, ledger_runs, script, write

from nestguard.testing import error, say

pytestmark = pytest.mark.no_ledger

SKILL = ".claude/skills/nestguard/SKILL.md"
KEEPS_THE_CODE = """. ./claude-run.sh
set -o pipefail
RESULT=$(claude_run weekly -p "[[weekly]]" --allowedTools Read --max-budget-usd 2 \\
  --model sonnet --fallback-model haiku 2>/dev/null | tail -20) && code=0 || code=$?
echo "$RESULT"
exit "$code"
"""


def test_init_overwrites_nothing(offline):
    assert offline.nestguard("init").stdout.count("wrote") == 2
    assert (offline.project / "nestguard.toml").stat().st_mode & 0o777 == 0o600
    assert offline.json("job", "list") == {"jobs": []}
    mine = [write(offline.project / name, "# mine") for name in ("nestguard.toml", SKILL)]
    assert offline.nestguard("init").stdout.count("kept") == 2
    assert [path.read_text() for path in mine] == ["# mine"] * 2
    assert offline.nestguard("init", "--user").returncode == 0 and (offline.home / SKILL).exists()
    (below := offline.project / "below").mkdir()
    assert "instead of" in offline.nestguard("init", cwd=below).stderr


def test_what_init_writes_works(offline):
    offline.nestguard("init")
    (call,) = re.findall(r"(?m)^nestguard (run .*)", (offline.project / SKILL).read_text())
    script(offline.project / "check-links.sh", "exit 0")
    assert offline.nestguard(*shlex.split(call)).returncode == 0
    commented = (offline.project / "nestguard.toml").read_text()
    configure(offline, re.sub(r"(?m)^# (?=[\w.-]+ = )", "", commented))
    assert [job["name"] for job in offline.json("job", "list")["jobs"]] == ["dept-publishing"]


def test_the_example_jobs_cap_is_its_own(offline):
    offline.nestguard("init")
    commented = (offline.project / "nestguard.toml").read_text()
    configure(offline, re.sub(r"(?m)^# (?=.*daily_usd = 10$)", "", commented))
    caps = {cap["label"]: cap["cap_usd"] for cap in offline.json("costs")["caps"]}
    assert caps == {None: 100, "dept-publishing": 10}


def test_the_wrapper_is_written_on_request_and_replaces_nothing(offline):
    old = write(offline.project / "claude-run.sh", "# mine")
    assert "claude-run.sh" not in offline.nestguard("init").stdout
    assert "mv claude-run.sh" in offline.nestguard("init", "--wrapper").stdout
    assert old.read_text() == "# mine"


def test_the_wrapper_works_under_a_bare_path_and_keeps_the_exit_code(offline):
    offline.nestguard("init", "--wrapper")
    env = {**offline.env, "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    offline.api.script(
        "weekly",
        lambda asked: say("hi") if "haiku" in asked.body["model"] else error(404, "no model"),
    )
    for variables, code in (({}, 0), ({"CLAUDE_NEST_DEPTH": "1", "CLAUDE_MAX_DEPTH": "1"}, 75)):
        done = subprocess.run(
            ["/bin/bash", "-euc", KEEPS_THE_CODE],
            env=env | variables,
            cwd=offline.project,
            input="",
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout
    assert "sonnet" in offline.api.requests[0].body["model"]
    assert ledger_runs(offline)[0].cap == 2_000_000 and "REFUSED: depth=1" in done.stdout
