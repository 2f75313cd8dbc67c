import pytest

from nestguard.ledger import events
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Kind, Run, State, Work, Worktree
from nestguard.reports import activity

WORKTREE = Worktree("", "", "", "", "", "", target="main")
RUN = Run("a", Kind.EXEC, "a", 0, 0, "/", started=0.1, work=Work(checks=["1", "2"]))


def kind_of(tmp_path, run, *steps, **data):
    with Ledger(str(tmp_path)) as ledger:
        for step in steps:
            events.add(ledger, run.id, step, **data)
        return activity.of_run(ledger, run, [], has_subagents=False, may_read=True).kind


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ("running", "working"),
        ("running committed cost_final verified", "check"),
        ("running committed cost_final verified verified", "merge"),
        ("running committed cost_final verified verified cost_final", "check"),
    ],
)
def test_checks_and_a_merge_follow_the_work(tmp_path, steps, kind):
    assert kind_of(tmp_path, RUN._replace(worktree=WORKTREE), *steps.split()) == kind


@pytest.mark.parametrize(
    ("data", "kind"),
    [({"cause": "money"}, "money"), ({"cause": "usage_limit"}, "usage_reset"), ({}, "queue")],
)
def test_a_queued_run_says_what_it_waits_for(tmp_path, data, kind):
    assert kind_of(tmp_path, RUN._replace(started=None), "waiting", reason="full", **data) == kind


def test_stopping_comes_before_all_else(tmp_path):
    stopping = RUN._replace(state=State.STOPPING)
    assert kind_of(tmp_path, stopping, "running", "stopping", "cost_final") == "stopping"
