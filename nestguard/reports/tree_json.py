"""Runs and trees as JSON."""

from collections.abc import Sequence
from typing import Any

from nestguard.policy.runs import Run
from nestguard.policy.units import to_usd
from nestguard.reports.periods import iso_time
from nestguard.reports.subjects import Subjects, told_apart
from nestguard.reports.tree import Branch, about_each, reused_by, seconds

# Columns for what a run is about.
JSON_ABOUT = 200


def run_record(run: Run) -> dict[str, Any]:
    verdict = run.verdict
    return {
        **{name: getattr(run, name) for name in ("id", "key", "label", "level", "kind")},
        **{name: getattr(run, name) for name in ("parent", "tree", "task", "attempt", "state")},
        "outcome": verdict and verdict.outcome,
        "exit_code": verdict and verdict.code,
        "cause": verdict and verdict.cause,
        "reason": verdict and verdict.reason,
        "output": verdict and verdict.output,
        "resolution": run.resolution or None,
        "cost_usd": to_usd(run.spent),
        "cost_exact": run.exact,
        "subtree_cost_usd": to_usd(run.subtree_spent),
        "subtree_cost_exact": run.subtree_exact,
        **{name: iso_time(getattr(run, name)) for name in ("created", "started", "ended")},
        "seconds": seconds(run),
        "session_id": run.session_id or None,
        "continues": run.continues or None,
        "action": run.action or None,
    }


def list_as_json(listed: Sequence[Run], subjects: Subjects) -> list[dict[str, Any]]:
    about = told_apart(listed, subjects.of(listed), JSON_ABOUT)
    return [{**run_record(run), "about": about[run.id] or None} for run in listed]


def as_json(top: Branch) -> dict[str, Any]:
    about = about_each(top, JSON_ABOUT)
    return {
        **_branch_record(top, about),
        "earlier": [_branch_record(part, about) for part in top.earlier],
        "later": [_branch_record(part, about) for part in top.later],
        "total_cost_usd": to_usd(sum(part.run.subtree_spent for part in top.parts)),
        "saved_usd": to_usd(sum(reused_by(top.parts[-1]))),
    }


def _branch_record(branch: Branch, about: dict[str, str]) -> dict[str, Any]:
    doing = branch.doing
    return {
        **run_record(branch.run),
        "about": about[branch.run.id] or None,
        "doing": doing and {**doing._asdict(), "since": iso_time(doing.since)},
        "reused": [{"id": id_, "cost_usd": to_usd(paid)} for id_, paid in branch.reused.items()],
        "notices": branch.notices,
        "subagents": [
            {
                **vars(each),
                "started": iso_time(each.started),
                "ended": iso_time(each.ended),
                "seconds": seconds(each),
            }
            for each in branch.subagents
        ],
        "children": [_branch_record(child, about) for child in branch.children],
    }
