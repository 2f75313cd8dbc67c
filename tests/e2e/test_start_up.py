"""What keeps a run quick, checked without a clock."""

import pytest
from helpers import call, configure, run

from nestguard.testing import bash, say

SLOW = {"click", "dataclasses", "filelock", "pydantic", "rich", "structlog", "tomllib"}


def imported(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


@pytest.mark.no_ledger
def test_no_run_in_a_tree_loads_a_slow_module(offline):
    configure(offline, "[limits]\nmax_runs = 50")
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    assert "pydantic" in imported(run(offline, "a", "hi", env=env).stderr)
    prompt = offline.api.script("a", bash(call("b", "hi")), say("ok"))
    for stderr in (
        run(offline, "a", prompt, env=env).stderr,
        offline.api.requests[-1].tool_results[0],
    ):
        assert "psutil" in imported(stderr) and imported(stderr) & SLOW == set()


@pytest.mark.parametrize("tools", ["Read,Bash", "Read,Bash(git *)"])
def test_siblings_share_a_cacheable_prompt_prefix(offline, tools):
    run(offline, "a", "one", tools=tools)
    run(offline, "b", "two", "--timeout", "59m", "--protect", "x", tools=tools)
    # The first system block is a billing line that varies with the prompt.
    one, two = ((r.body["tools"], r.body["system"][1:]) for r in offline.api.requests)
    assert one == two
