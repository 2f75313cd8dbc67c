"""`tree`, `runs` and `logs` tell namesakes apart, and say what a live run is doing."""

import re

from helpers import call, files_holding, on_terminal, run, run_args, wait_for, write
from rich.cells import cell_len

from nestguard.testing import bash, say, stall

SECRET = "hunter2-hunter2"
COMMON = (
    f"あなたは編集者です。\x1b[2J\n{SECRET} Read the style guide with great care, and then edit"
)


def held(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def doing(offline):
    top = offline.json("tree")
    every = [top, *top["children"]] if top else []
    return [each["doing"] and each["doing"]["kind"] for each in every]


def test_live_namesakes_show_their_prompts_and_what_they_wait_for(offline):
    mark = offline.api.script("w", bash(f": {SECRET}; {held('go')}"), say("done"))
    first, second = (
        call("writer", f"{mark} {COMMON} chapter {number}", "--verify", held("checked"))
        for number in (1, 2)
    )
    line = f"{first} & {held('second')}; {second}; wait"
    args = ["exec", "--label", "book", "--max-parallel", "1", "--", "sh", "-c", line]
    with offline.start(*args, env={"DB_PASSWORD": SECRET}) as root:
        wait_for(lambda: doing(offline) == ["children", "tool"])
        write(offline.project / "second", "")
        wait_for(lambda: doing(offline) == ["children", "tool", "slot"])
        drawn = re.sub(r"\x1b\[[\d;]*m", "", on_terminal(offline, "tree", columns=80))
        ids = [child["id"][:8] for child in offline.json("tree")["children"]]
        for number, ident in enumerate(ids, 1):
            assert re.search(rf"writer@L1: .*…chapter {number} +\w+ .* {ident}", drawn)
        assert re.search(r"» Bash: : \[secret\]; until .*\(\d+s\)", drawn)
        assert "» waiting for a free slot (" in drawn and "book@L0: sh -c" in drawn
        assert {cell_len(row) for row in drawn.splitlines()} <= {78, 79, 80}
        assert "\x1b" not in drawn and len(drawn.splitlines()) == 7
        assert not files_holding(offline.state, SECRET)
        write(offline.project / "go", "")
        wait_for(lambda: doing(offline) == ["children", "check", "slot"])
        write(offline.project / "checked", "")
        assert root.wait() == 0
    logs = offline.nestguard("logs").stdout
    assert all(f" writer@L1 ({ident}) says: done" in logs for ident in ids)
    assert " book@L0 command: " in logs
    assert offline.json("runs")[0]["about"].endswith("edit chapter 2")
    assert "style guide" not in offline.nestguard("report", "--json").stdout
    offline.nestguard("prune", "--older-than", "0s")
    assert not files_holding(offline.state, "style guide")
    assert re.search(rf"└─ writer@L1 +ok .* {ids[1]}", offline.nestguard("tree").stdout)


def test_a_model_sees_no_prompt_or_call_of_another_branch(offline):
    with offline.start(*run_args("other", offline.api.script("private", stall()))) as other:
        wait_for(lambda: offline.api.requests)
        assert doing(offline) == ["model"]
        looks = bash("nestguard tree other; nestguard runs")
        run(offline, "a", offline.api.script("mine", looks, say("done")))
        other.terminate()
    (seen,) = offline.api.requests[-1].tool_results
    assert "other@L1" in seen and "[[mine]]" in seen and "private" not in seen
