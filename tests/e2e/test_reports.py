"""`tree`, `logs` and `report` on real trees, in pipes, terminals and a browser."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import call, ledger_runs, on_terminal, run, run_args, wait_for, write
from rich.cells import cell_len

from nestguard.testing import Offline, ScriptedAPI, agent, bash, error, say, tool
from nestguard.testing.offline import bundled_claude

HOSTILE = "[red]<script>document.title='run'</script><img src=x>\x1b[2J\x9b\u202e"
CHROMIUM = shutil.which("chromium")
PAGE = Path(__file__).parents[2] / "docs" / "costs-and-reports.md"
CHAIN = "dept-publishing@L1 > 翻訳[b]@L2: FAILED: [red]<script>"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """One ended tree, whose second subagent and whose child have failed."""
    with ScriptedAPI() as api:
        world = Offline(tmp_path_factory.mktemp("reports"), api, bundled_claude())
        write(world.project / "fail.sh", shlex.join(["nestguard", "status", "failed", HOSTILE]))
        child = api.script(
            "child",
            bash("true", usd=0.1),
            tool("Write", file_path="x", content="y", usd=0),
            bash("sh fail.sh"),
            say(HOSTILE + "\nline" * 20),
        )
        root = api.script(
            "root",
            agent(
                api.script("good", say("read")), api.script("bad", error(400, "too long")), usd=0.3
            ),
            bash(call("翻訳[b]", child, "--verify", "true") + " | tail"),
            say("all fine"),
        )
        assert run(world, "dept-publishing", root, tools="Bash,Agent").returncode == 1
        yield world


def test_tree_shows_everything_below_the_root(world):
    top = world.json("tree")
    (child,) = top["children"]
    assert (top["level"], child["level"], child["outcome"]) == (1, 2, "failed")
    assert child["cost_usd"] == 0.12
    assert top["subtree_cost_usd"] == world.api.billed_usd == world.json("costs")["total_usd"]
    assert sorted(each["status"] for each in top["subagents"]) == ["failed", "ok"]
    drawn = world.nestguard("tree").stdout
    assert re.search(r"├─ subagent general-purpose +failed", drawn)
    assert re.search(r"└─ 翻訳\[b\]@L2: \[\[child\]\] +failed +\$0.12 +\$0.12", drawn)
    assert re.search("subagent general-purpose: FAILED: .*too long", drawn) and CHAIN in drawn


def test_a_level_starts_at_the_price_of_its_first_response(world):
    rows = world.json("costs", "--by", "level")["rows"]
    assert [(row["key"], row["start_usd"]) for row in rows] == [("L1", 0.3), ("L2", 0.1)]


def test_a_run_is_named_by_label_or_by_the_start_of_its_id(world):
    child = world.json("tree", "翻訳[b]")
    assert child["level"] == 2
    assert world.json("tree", child["id"][:8]) == child
    assert len(world.json("runs", "--tree", child["id"])) == 2


def test_a_map_with_attempts_is_shown_as_one_group(offline):
    options = ["--label", "m", "--attempts", "2", "--verify", "false", "ch1", "ch2"]
    prompt = ["--", "-p", "Edit {}", "--allowedTools", "Read"]
    assert offline.nestguard("map", *options, *prompt).returncode == 1
    table, failures = offline.nestguard("tree", "m").stdout.split("\n\n")
    assert table.splitlines()[1].startswith("m@L0 (group) ")
    assert "└─ m@L1: ch2 (attempt 2) " in table
    assert re.fullmatch(r"(m@L1 \(ch[12]\): FAILED: .* \(2 times\)\n){2}", failures)
    assert len(offline.json("report", "--label", "m")["trees"]) == 1
    last = ledger_runs(offline)[-1]
    assert offline.json("tree", last.id)["id"] == last.id


def test_a_stopped_branch_has_one_failure_line(offline):
    inner = "nestguard exec --label b -- sh -c 'touch began; exec sleep 60'"
    with offline.start("exec", "--label", "a", "--", "sh", "-c", inner):
        wait_for((offline.project / "began").exists)
        offline.nestguard("stop", "a")
    (failure,) = offline.nestguard("tree").stdout.split("\n\n")[1].splitlines()
    assert failure.startswith("a@L0: FAILED: stopped by")


def test_logs_merge_the_levels_in_time_order(world):
    entries = world.json("logs")
    assert [entry["at"] for entry in entries] == sorted(entry["at"] for entry in entries)
    steps = iter((entry["level"], entry["kind"]) for entry in entries)
    story = [
        (1, "prompt"),
        (1, "tool"),
        (2, "prompt"),
        (2, "denial"),
        (2, "verdict"),
        (1, "verdict"),
    ]
    assert all(step in steps for step in story)
    assert any(entry["text"] == "read" and entry["by_subagent"] for entry in entries)
    shown = world.nestguard("logs").stdout
    (good,) = re.findall(r"\(subagent (\d)\) says: read", shown)
    (bad,) = re.findall(r"\(subagent (\d)\) subagent: failed", shown)
    assert {good, bad} == {"1", "2"} and f"(subagent {good}) subagent: completed" in shown
    assert world.nestguard("logs", "翻訳[b]").stdout.count("| line") == 5
    assert world.nestguard("logs", "翻訳[b]", "--full").stdout.count("| line") == 20


def test_logs_outlive_a_damaged_or_pruned_file(offline):
    offline.nestguard("exec", "--label", "check", "--", "echo", "hello")
    (log,) = offline.state.glob("runs/*/log.jsonl")
    log.write_bytes(b"\xff{\n" + log.read_bytes() + b'{"at":')
    logs = offline.nestguard("logs").stdout
    assert "damaged" in logs and "stdout: hello" in logs
    log.unlink()
    logs = offline.nestguard("logs").stdout
    assert "was pruned" in logs and "verdict: check@L0: OK" in logs


@pytest.mark.parametrize("args", [["tree"], ["logs"], ["logs", "--json"]])
def test_a_models_text_stays_text(world, args):
    piped, drawn = world.nestguard(*args).stdout, on_terminal(world, *args, columns=400)
    for output in (piped, re.sub(r"\x1b\[[\d;]*m", "", drawn)):
        assert "[red]<script>" in output
        assert not set(output) & set("\x1b\x9b\u202e")
    assert "\x1b" not in piped


@pytest.mark.parametrize("command", ["costs", "runs", "tree"])
def test_tables_fit_a_narrow_terminal_without_colour(world, command):
    drawn = on_terminal(world, command, columns=48, NO_COLOR="1")
    plain = re.sub(r"\x1b\[[012]m", "", drawn)
    assert "\x1b" not in plain and "翻訳[b]@L2" in plain and "$0.12" in plain
    assert max(map(cell_len, plain.splitlines())) <= 48


def test_the_job_list_keeps_names_whole_on_a_narrow_terminal(offline):
    jobs = '[jobs.dept-publishing-weekly]\nschedule = "@daily"\nprompt = "hi"\n[jobs.helper]'
    write(offline.project / "nestguard.toml", jobs)
    drawn = on_terminal(offline, "job", "list", columns=44, NO_COLOR="1")
    assert "dept-publishing-weekly" in drawn and "outcome" not in drawn
    assert re.search("helper .*settings only", drawn) and drawn.count("never run") == 1


def test_japanese_lines_up_in_a_pipe(world):
    table = world.nestguard("costs", env={"COLUMNS": "20"}).stdout.splitlines()[1:5]
    assert len({cell_len(line) for line in table}) == 1


def test_live_views_go_on_until_the_run_ends(offline):
    late = call("late", "hi")
    waits = bash(f"until [ -e go ]; do sleep 0.05; done; {late}")
    with offline.start(*run_args("slow", offline.api.script("a", waits, say("done")))):
        wait_for(lambda: offline.api.requests)
        with (
            offline.start("tree", "--watch", "--json") as watch,
            offline.start("logs", "--follow") as follow,
        ):
            try:
                assert json.loads(watch.stdout.readline())["state"] == "running"
                assert any("tool: Bash(until" in line for line in follow.stdout)
            finally:
                write(offline.project / "go", "")
            drawn = on_terminal(offline, "tree", "--watch")
            last = json.loads(watch.stdout.readlines()[-1])
            rest = follow.stdout.read()
    assert (last["outcome"], last["children"][0]["label"]) == ("ok", "late")
    assert rest.count("late@L2 prompt: hi") == 1 and "tool: Bash(until" not in rest
    assert "verdict: slow@L1: OK" in rest.splitlines()[-1]
    assert "└─ late@L2" in drawn
    assert (watch.returncode, follow.returncode) == (0, 0)


def test_the_report_shows_the_whole_tree(world):
    page = world.nestguard("report", "-o", "-").stdout
    assert CHAIN in html.unescape(page)
    assert all(f"Spend by {part}" in page for part in ("day", "job", "level"))
    bars = re.findall(r"margin-left:([\d.]+)%;width:([\d.]+)%.*?width:([\d.]+)%", page)
    assert len(bars) == 4 and all(sum(map(float, bar)) < 100.1 for bar in bars)


def test_the_report_loads_nothing(world):
    page = world.nestguard("report", "-o", "-").stdout
    assert not re.search(r'<script|<img|<link|url\(|@import|https?:|href="[^#]', page)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_chromium_shows_the_report_as_text(world, tmp_path, dead_end_proxy):
    world.nestguard("report", "-o", str(tmp_path / "r.html"))
    flags = ["--headless", "--no-sandbox", "--dump-dom", "--enable-logging=stderr"]
    flags += ["--disable-background-networking", f"--proxy-server={dead_end_proxy.url}"]
    shown = subprocess.run(
        [CHROMIUM, *flags, (tmp_path / "r.html").as_uri()],
        env={"HOME": str(tmp_path), "PATH": os.defpath},
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert "<title>nestguard report</title>" in shown.stdout
    assert html.escape(CHAIN) in shown.stdout
    assert "Content Security Policy" not in shown.stderr


def test_a_run_cannot_write_a_report_over_a_file(offline):
    kept = write(offline.project / "spec.md", "mine")
    done = offline.nestguard(
        "exec", "--label", "a", "--", "sh", "-c", "nestguard report -o spec.md"
    )
    assert (done.returncode, kept.read_text()) == (77, "mine")


def test_a_model_reaches_no_file_through_these_commands(offline):
    private = write(offline.home / "private.jsonl", {"task_id": "private words"})
    offline.nestguard("exec", "--label", "other", "--", "cat", str(private))
    (offline.project / "nestguard-report.html").symlink_to(private)
    refused = [
        *(f"{words} {private}" for words in ("audit --log", "compare --from", "compare")),
        *("report", "logs other"),
    ]
    calls = [bash(f"nestguard {words}") for words in (*refused, "logs")]
    run(offline, "a", offline.api.script("a", *calls, say("done")), tools="Bash(nestguard *)")
    *refusals, own_log = offline.api.requests[-1].tool_results
    assert [said.split("\n")[0] for said in refusals] == ["Exit code 77"] * len(refused)
    assert "a@L1 prompt" in own_log and "private words" in private.read_text()


def test_the_examples_in_the_manual_run(world):
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    before = len(ledger_runs(world))
    for example in "".join(blocks).splitlines():
        done = world.nestguard(*shlex.split(example, comments=True)[1:])
        assert (done.returncode, done.stderr, bool(done.stdout)) == (0, "", True), example
    assert blocks and len(ledger_runs(world)) == before
