"""A tree and its continuations are shown, counted and pruned as one piece of work."""

import re
import time

from helpers import call, configure, ledger_runs, run_args, script, write

from nestguard.ledger.database import Ledger
from nestguard.testing import say


def backdate(offline, root, days):
    with Ledger(str(offline.state)) as ledger:
        ledger.rows(
            "UPDATE runs SET ended = ? WHERE id = ?", (time.time() - days * 86_400, root.id)
        )


def test_reports_show_one_piece_of_work_and_what_was_reused(offline):
    offline.api.script("w", say("chapter", usd=0.25))
    lines = call("one", "[[w]] 1"), call("two", "[[w]] 2", "--verify", "test -f fix")
    script(offline.project / "go.sh", "\n".join(lines))
    configure(offline, '[jobs.book]\ncommand = "./go.sh"')
    assert offline.nestguard("job", "run", "book").returncode == 1
    write(offline.project / "fix", "")
    assert offline.nestguard("continue").returncode == 0
    first, second = ledger_runs(offline, "book")

    summary = "Continued once, for $0.50 in all. Reusing 2 finished runs saved $0.50."
    for root in (first, second):
        shown = offline.nestguard("tree", root.id).stdout
        for words in (first.id, second.id, summary):
            assert words in shown
        assert re.search(r"one@L1: .* \(kept\).*\n.*two@L1: .* \(checked again\)", shown)
        assert ("FAILED" in shown) == (root is first)
        logs = offline.nestguard("logs", root.id).stdout
        assert logs.index("book@L0 > two@L1: FAILED") < logs.index("is kept")
    top = offline.json("tree")
    assert (top["earlier"][0]["id"], top["later"], top["continues"]) == (first.id, [], first.id)
    assert (top["total_cost_usd"], top["saved_usd"]) == (0.5, 0.5)
    page = offline.nestguard("report", "-o", "-").stdout
    assert page.count('<details id="run-') == 1 and summary in page
    assert '<b>book@L0</b> <span class="status ok">' in page
    assert offline.json("costs")["total_usd"] == 0.5
    assert offline.json("audit")["findings"] == []
    row = offline.nestguard("job", "list").stdout.splitlines()[1].split()
    assert {"ok", "$0.50", "continued"} <= set(row)


def test_a_maps_kept_items_count_as_reused(offline):
    args = run_args("m", "{}", "--verify", "test {} = a -o -f fix")[1:]
    offline.nestguard("map", "a", "b", *args)
    write(offline.project / "fix", "")
    offline.nestguard("continue")
    top = offline.json("tree")
    assert (len(top["reused"]), top["saved_usd"]) == (1, 0.02)


def test_prune_keeps_what_a_newer_continuation_needs_and_says_what_it_ends(offline):
    line = f"{call('w', 'hi')} --output-format stream-json --verbose; false"
    offline.nestguard("exec", "--label", "a", "--", "sh", "-c", line)
    offline.nestguard("continue")
    first, second = ledger_runs(offline, "a")
    backdate(offline, first, 40)
    assert offline.json("prune")["runs"] == 0
    assert (offline.nestguard("continue").returncode, len(offline.api.requests)) == (1, 1)

    for root in ledger_runs(offline, "a"):
        backdate(offline, root, 35)
    assert offline.json("prune", "--dry-run")["cannot_continue"] == [first.id]
    assert f"cannot be continued: {first.id}" in offline.nestguard("prune").stdout
    assert list((offline.state / "runs").iterdir()) == []
    refused = offline.nestguard("continue", second.id)
    assert refused.returncode == 2 and "pruned" in refused.stderr
