"""The workspace: whole answers, a true manifest, and no lost update."""

import json
import multiprocessing
import shlex
from pathlib import Path

import pytest
from helpers import configure, ledger_events, ledger_runs, run, write

from nestguard import Brief, Refusal, VersionConflict, Workspace, run_child
from nestguard.testing import bash, say, tool


def phase(offline, name, *options, prompt="{}"):
    args = ["map", "--label", "book", "--workspace", "ws", "--phase", name, *options]
    return offline.nestguard(*args, "--", "-p", prompt, "--allowedTools", "Read")


def test_the_whole_answer_is_saved_at_the_printed_path(offline):
    report = "長い報告\n" * 50_000
    done = phase(offline, "draft", "ch1", prompt=offline.api.script("a", say(report)) + "{}")
    path = offline.project / "ws/draft/ch1.md"
    assert (done.stdout, path.read_text()) == (f"OK\t{path}\n", report)
    (entry,) = offline.json("workspace", "list", "--workspace", "ws")
    assert [entry[key] for key in ("path", "status", "version", "cost_usd")] == [
        "draft/ch1.md",
        "ok",
        1,
        0.01,
    ]

    single = run(offline, "solo", "[[a]]", "--workspace", "ws", "--phase", "notes")
    assert single.stdout == f"OK\t{offline.project}/ws/notes/solo.md\n"


def test_a_later_phase_does_not_start_on_a_failed_one(offline):
    assert phase(offline, "draft", "a", "b", "--verify", "test {} = a").returncode == 1
    refused = phase(offline, "edit", "a")
    assert refused.returncode == 75 and "draft/b.md is failed" in refused.stderr
    assert phase(offline, "draft", "a", "b", "--resume").returncode == 0
    offline.api.script(
        "edit", tool("Read", file_path=str(offline.project / "ws/draft/a.md")), say("x")
    )
    assert phase(offline, "edit", "a", prompt="[[edit]] {}").returncode == 0
    assert "ok" in offline.api.requests[-1].tool_results[0] and len(offline.api.requests) == 5


def test_a_cut_short_answer_is_saved_as_partial(offline):
    prompt = offline.api.script("a", say("half", usd=5)) + "{}"
    assert phase(offline, "draft", "a", prompt=prompt).returncode == 3
    assert [(e.status, e.version) for e in Workspace("ws").entries()] == [("partial", 1)]
    assert Workspace("ws").get("draft/a") == ("half", 1)


def test_an_answer_that_cannot_be_saved_is_a_failure(offline):
    prompt = offline.api.script("a", bash("touch ws/solo"), say("the answer"))
    done = run(offline, "solo", prompt, "--workspace", "ws")
    assert done.returncode == 1 and done.stdout.startswith("the answer\n")
    assert "its answer was not saved" in ledger_runs(offline)[0].verdict.reason


def test_a_write_based_on_an_old_version_is_refused(offline):
    def workspace(*args, **how):
        return offline.nestguard("workspace", *args, env={"NESTGUARD_WORKSPACE": "ws"}, **how)

    assert workspace("put", "plan", "--if-version", "0", input="one\n").stdout == "1\n"
    got = workspace("get", "plan")
    assert (got.stdout, got.stderr) == ("one\n", "version 1\n")
    write(offline.project / "ws/plan.md", "changed in an editor")
    refused = workspace("put", "plan", "two", "--if-version", "1")
    assert refused.returncode == 75 and "at version 2" in refused.stderr
    assert workspace("put", "plan", "two", "--if-version", "2").stdout == "3\n"
    assert workspace("put", "plan").returncode == 2
    assert json.loads(workspace("get", "ws/plan.md", "--json").stdout)["content"] == "two"


def test_a_file_may_be_named_by_a_path_object(offline):
    assert Workspace("ws").put(Path("draft/a"), "x") == 1
    assert Workspace("ws").get(Path("draft/a.md")) == ("x", 1)


def test_the_ledger_notes_the_version_that_a_run_read(offline):
    Workspace("ws").put("plan", "x")
    run(
        offline,
        "a",
        offline.api.script("a", bash("nestguard workspace get plan"), say("x")),
        "--workspace",
        "ws",
    )
    (read,) = ledger_events(offline, "workspace_read")
    assert (read.run, read.data["name"], read.data["version"]) == (
        ledger_runs(offline)[0].id,
        "plan.md",
        1,
    )


@pytest.mark.parametrize(
    "name", ["../out", "/tmp/out", "link/out", "manifest.jsonl", ".lock", "", "a\0b"]
)
def test_no_name_leads_out_of_the_folder(offline, name):
    (offline.project / "ws").mkdir()
    (offline.project / "ws/link").symlink_to(offline.home)
    with pytest.raises(Refusal, match="not a workspace file"):
        Workspace("ws").put(name, "x")


def test_a_narrow_model_cannot_write_anywhere_through_a_workspace(offline):
    command = shlex.join(
        ["nestguard", "workspace", "put", "x", "text", "--workspace", str(offline.home)]
    )
    run(offline, "a", offline.api.script("a", bash(command), say("x")), tools="Bash(nestguard *)")
    assert "beyond the parent's permissions" in offline.api.requests[-1].tool_results[0]


def add_five(_):
    workspace, added = Workspace("ws"), 0
    while added < 5:
        text, version = workspace.get("counter")
        try:
            added += bool(workspace.put("counter", str(int(text) + 1), if_version=version))
        except VersionConflict:
            continue


@pytest.mark.load
def test_32_processes_racing_for_one_file_lose_nothing(offline):
    Workspace("ws").put("counter", "0")
    fork = multiprocessing.get_context("fork")
    racers = [fork.Process(target=add_five, args=(n,)) for n in range(32)]
    for step in ("start", "join"):
        for racer in racers:
            getattr(racer, step)()
    assert Workspace("ws").get("counter") == ("160", 161)


def test_a_manifest_line_cut_by_a_crash_is_skipped(offline):
    Workspace("ws").put("a", "1")
    manifest = offline.project / "ws/manifest.jsonl"
    write(manifest, manifest.read_text() + '{"path": "a.md", "ver')
    assert Workspace("ws").put("a", "2", if_version=1) == 2 == Workspace("ws").entries()[0].version


def test_a_manifest_of_a_later_format_is_refused(offline):
    Workspace("ws").put("a", "1")
    manifest = offline.project / "ws/manifest.jsonl"
    write(manifest, '{"format": 2}\n')
    with pytest.raises(Refusal, match="upgrade nestguard"):
        Workspace("ws").get("a")


def test_a_jobs_table_is_a_job_description(offline):
    write(offline.project / "handbook/foundation.md", "FOUNDATION")
    write(offline.project / "handbook/style.md", "STYLE")
    write(offline.project / "handbook/sales.md", "SALES")
    write(
        offline.project / "out.json", {"type": "object", "properties": {"n": {"type": "integer"}}}
    )
    configure(
        offline,
        """handbook = "handbook"
        [jobs.editor]
        allowed_tools = ["Read"]
        responsibilities = ["KEEP THE VOICE"]
        escalate = "A FACT IS IN DOUBT"
        chapters = ["style", "review-comments"]
        output_schema = "out.json"
        brief = {goal = "G", scope = "S", output = "O", do_not = "D", stop_when = "W"}""",
    )
    offline.api.script("", tool("StructuredOutput", n=1))
    assert run_child("editor").structured_output == {"n": 1}
    (request,) = offline.api.requests
    assert request.prompt == str(Brief("G", "S", "O", "D", "W"))
    assert request.prompt.endswith("## Do not\nD\n\n## Stop when\nW")
    system = str(request.body["system"])
    parts = [
        "FOUNDATION",
        "STYLE",
        "Otherwise change nothing",
        "KEEP THE VOICE",
        "A FACT IS IN DOUBT",
    ]
    assert sorted(parts, key=system.index) == parts and "SALES" not in system


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('chapters = ["none"]', "set handbook"),
        ('brief = {goal = "G"}', "jobs.a.brief.scope: this key is required"),
    ],
)
def test_an_incomplete_job_description_is_refused(offline, toml, words):
    configure(offline, f"[jobs.a]\n{toml}")
    done = run(offline, "a", "hi")
    assert done.returncode == 2 and words in done.stderr
