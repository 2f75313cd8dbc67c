"""What earlier maps have finished."""

from __future__ import annotations

from nestguard.ledger import events
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run


def begin(ledger: Ledger, group: Run, *, resumes: bool) -> None:
    events.add(ledger, group.id, "map_started", resumes=resumes)


def finished_tasks(ledger: Ledger, label: str, cwd: str) -> dict[str, str]:
    """Run ids by task, of the items that are OK since this label's last fresh map in `cwd`.

    What last week's map finished says nothing of this week's.
    """
    maps = ledger.each(
        """SELECT runs.id, json_extract(events.data, '$.resumes') AS resumes
        FROM runs CROSS JOIN events ON events.run = runs.id AND events.kind = 'map_started'
        WHERE label = ? AND cwd = ? AND runs.kind = 'group' ORDER BY runs.seq DESC""",
        (label, cwd),
    )
    latest: dict[str, str | None] = {}
    for ident, resumes in maps:
        sql = "SELECT task, id, outcome FROM runs WHERE parent = ? ORDER BY seq DESC"
        for task, run_id, outcome in ledger.each(sql, (ident,)):
            latest.setdefault(task, run_id if outcome == "ok" else None)
        if not resumes:
            break
    return {task: run_id for task, run_id in latest.items() if run_id}
