"""Each job's last run and next one."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any, NamedTuple

from nestguard.config.settings import Settings
from nestguard.jobs import catalog, installing
from nestguard.ledger import continuations, holds, notices, queries
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause
from nestguard.policy.runs import Run
from nestguard.policy.schedules import next_firing
from nestguard.policy.units import to_usd
from nestguard.reports import terminal, tree, tree_text
from nestguard.reports.periods import iso_time, time_cell
from nestguard.reports.tree import styled

# A Mac that has just woken needs a moment to catch up.
GRACE_SECONDS = 300


class JobStatus(NamedTuple):
    name: str
    schedule: str | None
    # Its last run, and those that this one continues: latest first.
    chain: list[Run]
    next_run: datetime | None
    # The first firing that did not happen.
    overdue_since: datetime | None
    scheduler: str | None
    paused: bool
    has_work: bool
    # Of its last run.
    notices: tuple[str, ...]
    # The latest skip, if it came after the last real run.
    skip: Run | None

    @property
    def last(self) -> Run | None:
        return self.chain[0] if self.chain else None

    @property
    def spent(self) -> int:
        return sum(run.subtree_spent for run in self.chain)

    @property
    def is_exact(self) -> bool:
        return all(run.subtree_exact for run in self.chain)

    @property
    def remarks(self) -> list[str]:
        facts = {
            "overdue": self.overdue_since,
            "never run": self.has_work and self.last is None,
            "settings only": not self.has_work,
            "later runs skipped": self.skip and self.skip is not self.last,
            "continued": len(self.chain) > 1,
            "paused": self.paused,
            "not installed": self.schedule and not self.scheduler,
        }
        return [remark for remark, applies in facts.items() if applies]


def statuses(ledger: Ledger, settings: Settings) -> list[JobStatus]:
    now, units = time.time(), installing.installed()
    paused = {hold.subject for hold in holds.standing(ledger) if hold.cause is Cause.PAUSE}
    found = []
    for name in settings.job_names:
        schedule = settings.job(name).schedule
        last = queries.last_of_label(ledger, name, root=bool(schedule))
        chain = continuations.chain(ledger, last) if last else []
        skip = queries.last_skip(ledger, name, last)
        # Firings count from the last run, or from the install if that was later. A continuation
        # is no firing.
        marks = [chain[-1].ended or now] if chain else []
        if skip:
            marks.append(skip.ended or now)
            # A skip does not hide a failure.
            if last is None or last.is_ok:
                last, chain = skip, [skip]
        scheduler = None
        if name in units and installing.is_from(units[name][1], settings.files):
            scheduler = units[name][0].name
            marks.append(units[name][0].paths(name)[0].stat().st_mtime)
        upcoming = missed = None
        if schedule:
            upcoming = next_firing(schedule, datetime.fromtimestamp(now))
            due = next_firing(schedule, datetime.fromtimestamp(max(marks, default=now)))
            missed = due if due.timestamp() + GRACE_SECONDS < now else None
        is_paused = bool(paused & {"", name})
        works = catalog.has_work(settings.job(name))
        noticed = notices.of_branch(ledger, last.id) if last else ()
        found.append(
            JobStatus(
                name, schedule, chain, upcoming, missed, scheduler, is_paused, works, noticed, skip
            )
        )
    return found


def as_json(job: JobStatus) -> dict[str, Any]:
    last = job.last
    return {
        "name": job.name,
        "schedule": job.schedule,
        "scheduler": job.scheduler,
        "next_run": iso_time(job.next_run.timestamp()) if job.next_run else None,
        "overdue": job.overdue_since is not None,
        "paused": job.paused,
        "last_skipped": iso_time(job.skip.created) if job.skip else None,
        "last_run": last
        and {
            "run_id": last.id,
            "created": iso_time(last.created),
            "outcome": last.verdict.word if last.verdict else last.state,
            "resolution": last.resolution or None,
            "reason": last.verdict.reason if last.verdict else "",
            "notices": job.notices,
            "cost_usd": to_usd(job.spent),
            "cost_exact": job.is_exact,
        },
    }


def _row(job: JobStatus) -> list[object]:
    past: list[object] = [None, None, None]
    if last := job.last:
        cost = terminal.Money(job.spent, job.is_exact)
        past = [time_cell(last.created), styled(tree.status(last)), cost]
    upcoming = job.next_run and time_cell(job.next_run.timestamp(), form="%a %Y-%m-%d %H:%M")
    remarks = terminal.Styled(", ".join(job.remarks), "yellow")
    return [job.name, job.schedule, *past, upcoming, remarks]


def print_table(jobs: list[JobStatus]) -> None:
    headers = ("job", "schedule", "last run", "outcome", "cost", "next run", "remarks")
    times = ("last run", "next run")
    optional = ("next run", "cost", "last run", "schedule")
    terminal.print_table(headers, map(_row, jobs), right=["cost"], optional=optional, keep=times)
    tree_text.print_notices(text for job in jobs for text in job.notices)
