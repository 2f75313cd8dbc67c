"""A live run's supervisor: its row, its log and secrets, its clock, and the reason to stop it."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any

from nestguard.claude.permissions import settings_variables
from nestguard.config import paths, platform
from nestguard.ledger import events, lifecycle, reservations, reset_waits, runs
from nestguard.ledger.database import Ledger, LedgerError, LedgerGone
from nestguard.ledger.reservations import Account
from nestguard.policy.admission import Wait
from nestguard.policy.budget import Limit
from nestguard.policy.outcomes import Cause, Refusal, RunError, Verdict, failed
from nestguard.policy.runs import Work
from nestguard.policy.units import format_seconds
from nestguard.supervisor import inbox, recovery, repairs, status
from nestguard.supervisor.call import new_run
from nestguard.supervisor.finalize import finalize
from nestguard.supervisor.log import RunLog
from nestguard.supervisor.plan import Plan
from nestguard.supervisor.process.awake import kept_awake
from nestguard.supervisor.process.env import inherited_env
from nestguard.supervisor.process.watchdog import Watchdog, take_lock
from nestguard.supervisor.request import Listener, StopHandle
from nestguard.supervisor.secrets import Secrets, open_vault
from nestguard.supervisor.subscription import Subscription

# Shorter than `claude` needs to start, so that an unguarded one is seen before it can spend.
TICK_SECONDS = 0.07
REAP_SECONDS = 1.0
# Of the calls or children in the verdict of a timeout.
MAX_NAMED = 3
NOTABLE_SLEEP_SECONDS = 5


class Supervisor:
    """Only the thread that made it uses it. What it opens is closed with `resources`."""

    def __init__(
        self,
        ledger: Ledger,
        plan: Plan,
        handle: StopHandle,
        listener: Listener,
        resources: contextlib.ExitStack,
    ) -> None:
        self.ledger, self.plan, self.listener = ledger, plan, listener
        #: The row, as far as this supervisor has changed it.
        self.run = plan.run
        self.stop_reason: Verdict | None = None
        self.stopped_at = 0.0
        #: False from the first prompt until a reading that is known to be the last.
        self.cost_is_final = True
        self.has_released = False
        #: Called with the folder when the run's `claude` enters or leaves a worktree.
        self.on_move: Callable[[str], None] = lambda folder: None
        #: Names what is at work now, for the verdict of a timeout.
        self.describe_running: Callable[[], Sequence[str]] = tuple
        self.mask = plan.request.new_mask()
        self.log = RunLog(ledger, self.run.id, self.mask)
        resources.callback(self.log.close)
        with ledger.reporting_errors():
            lock = take_lock(ledger.home, self.run.id)
            self.inbox = paths.make_private_folder(inbox.folder(ledger.home, self.run.id))
        assert lock is not None
        self._lock = resources.enter_context(lock).fileno()
        self._handle, self._resources = handle, resources
        #: To be closed before the run is finalized, which removes their sockets.
        self.servers = resources.enter_context(contextlib.ExitStack())
        self._watchdog: Watchdog | None = None
        resources.callback(self._dismiss_watchdog)
        self._ledger_has_failed = False
        self._waits_for_reset = False
        self._left_status: inbox.LeftStatus | None = None
        resources.enter_context(ledger.giving_up(self._should_give_up))
        self._next_reap = time.monotonic() + REAP_SECONDS
        self._asleep_before = platform.seconds_asleep()

    def register(self) -> None:
        """Record the run as waiting, and gather what it needs."""
        ledger, plan = self.ledger, self.plan
        self.run = lifecycle.register(ledger, self.run, plan.settings)
        ledger.require_in_place()
        self.account = Account(ledger, [*plan.ancestors, self.run], plan.settings)
        inherited = plan.request.caller.env if plan.request.caller else inherited_env()
        self.secrets = Secrets(self.run, plan.settings, inherited, plan.request.options.env or {})
        self.env = {**inherited, **self.secrets.env}
        for table in self.secrets.variable_tables():
            self.mask.add_variables(table)
        # A script can print what its `claude` has seen.
        self.mask.add_variables(settings_variables(self.run.cwd, self.env))
        if not self.run.ancestor_ids:
            self.servers.enter_context(repairs.kept_by(ledger, self.run))
        if self.secrets.needs_vault:
            vault = open_vault(ledger, self.run, self.secrets.for_descendants)
            self.servers.callback(vault.close)
            self.update(vault=vault.path)
        self.subscription = Subscription(ledger, plan, self.claude_env)
        self.run = self.run._replace(login=self.subscription.login)

    def prepare_for_work(self) -> None:
        """Not for a run that is skipped, which leaves the last run's STATUS as it is."""
        status.clear(self.run.status_file, paths.run_folder(self.ledger.home, self.run.id))
        for text in self.plan.notices:
            self.notice(text)

    def wait_for_admission(self, *, may_spend: bool = True) -> None:
        """A continuation is admitted twice: to look at the earlier work, and to spend."""
        ledger, plan, reported = self.ledger, self.plan, None
        while not self.check_for_stop():
            if reported or self.run.started:
                self._credit_reset_waits()
            before, began = self._queue_state(), time.monotonic()
            counted, usage_limit = plan.request.is_counted, self.subscription.why_not_start
            decision = lifecycle.admit(
                ledger,
                self.run,
                plan.settings,
                self.account,
                usage_limit,
                is_counted=counted,
                may_spend=may_spend,
            )
            is_held = isinstance(decision, Wait) and decision.cause is Cause.USAGE_LIMIT
            if is_held != self._waits_for_reset:
                self._note_reset_wait(is_held)
            if isinstance(decision, Limit):
                self.event(
                    "out_of_money",
                    limit=decision.name,
                    owner=decision.owner,
                    setting=decision.setting,
                )
                raise Refusal(Cause.MONEY, decision.why_refused)
            if not isinstance(decision, Wait):
                self.run, is_new = decision, self.run.started is None
                if is_new:
                    self._keep_awake()
                    self.listener.started(self.run)
                return
            if decision != reported:
                self._report_wait(reported := decision)
            while self._queue_state() == before and time.monotonic() < began + 0.5:
                if self._handle.verdict:
                    break
                time.sleep(TICK_SECONDS / 2)
            self.reap()
            # A root's timeout is the tree's.
            if self.run.ancestor_ids and not is_held:
                self._add_time(time.monotonic() - began)
        assert self.stop_reason is not None
        raise RunError(self.stop_reason)

    def _note_reset_wait(self, is_waiting: bool) -> None:
        """No `claude` above is to wait with it. The topmost is stopped, and then continued."""
        self._waits_for_reset, above = is_waiting, self.plan.ancestors
        reset_waits.mark(self.ledger, self.run, is_waiting=is_waiting)
        top = reset_waits.patient_top(self.plan.settings, above)
        # One that is still continuing its children has no process, and no billing route yet.
        if is_waiting and top and any(each.billing for each in above):
            reason = f"{self.run.key} has to wait for a usage limit to reset"
            lifecycle.request_stop(self.ledger, top.id, failed(Cause.USAGE_LIMIT, reason))

    def _credit_reset_waits(self) -> None:
        reset_waits.credit(self.ledger)
        recorded = (runs.find(self.ledger, self.run.id) or self.run).deadline
        self.run = self.run._replace(deadline=max(recorded, self.run.deadline))

    def _keep_awake(self) -> None:
        """The top of a tree does so. An outside session's tree is idle for days, so its runs do."""
        lineage = [*self.plan.ancestors, self.run]
        working = (run for run in lineage if not (run.permissions and run.permissions.serves_model))
        if next(working, None) is self.run:
            self._resources.enter_context(kept_awake())

    def _queue_state(self) -> object:
        """Slots and money come free when a run ends or starts a child, or a request ends."""
        return runs.live_ids(self.ledger), reservations.total_in_flight(self.ledger)

    def _add_time(self, seconds: float) -> None:
        deadline = self.run.deadline + seconds
        if above := self.plan.ancestors:
            # A series of attempts stops its own runs; see `_has_timed_out`.
            bound = above[-2] if self.plan.request.attempt and len(above) > 1 else above[-1]
            deadline = min(deadline, runs.get(self.ledger, bound.id).deadline)
        self.run = self.run._replace(deadline=max(deadline, self.run.deadline))

    def extend_deadline(self, seconds: float) -> None:
        """Time in the queue does not count against a child's own timeout. The tree's applies."""
        if self.run.ancestor_ids:
            self._credit_reset_waits()
            before = self.run.deadline
            self._add_time(seconds)
            if self.run.deadline != before:
                self.update(deadline=self.run.deadline)

    def _has_timed_out(self) -> bool:
        now = time.time()
        if now >= self.run.deadline:
            with contextlib.suppress(LedgerError):  # The timeout holds without a ledger too.
                self._credit_reset_waits()
        run = self.run
        if now >= run.deadline and self.plan.request.holds_attempts:
            # The timeout of a series is that of its runs, which may have queued.
            attempts = (each for each in runs.branch(self.ledger, run.id) if each.parent == run.id)
            queued = sum((each.started or each.ended or now) - each.created for each in attempts)
            self.extend_deadline(self.plan.run.deadline + queued - run.deadline)
        return now >= self.run.deadline

    def _report_wait(self, wait: Wait) -> None:
        above = self.plan.ancestors
        # The watchdog of a parent in this same process covers it.
        if not above or above[-1].supervisor_pid != self.run.supervisor_pid:
            self.guard_against_kill()
        work = self.plan.prompt.text or shlex.join(self.plan.request.argv)
        inbox.leave_queued_work(self.inbox, self.mask.text(work))
        self.event("waiting", reason=wait.reason, cause=wait.cause)
        self.listener.waiting(self.run, wait.reason)

    @property
    def claude_env(self) -> dict[str, str]:
        """With the login, which no other process of the run gets."""
        return {**self.env, **self.secrets.credentials}

    def update(self, **columns: Any) -> None:
        self.run = runs.update(self.ledger, self.run, **columns)

    def event(self, kind: str, /, **data: object) -> None:
        events.add(self.ledger, self.run.id, kind, **data)

    def notice(self, text: str) -> None:
        self.event("notice", text=f"{self.run.key}: {self.mask.text(text)}")

    def record_refused_calls(self) -> None:
        """Those that could not use the ledger themselves."""
        try:
            refused = inbox.refused_ids(self.inbox)
        except OSError as error:
            if not self.check_for_stop():
                self.stop(failed(Cause.LEDGER, f"cannot read {self.inbox}: {error.strerror}"))
            return
        for run_id in refused:
            # One that got as far as registering is finalized like any dead run.
            if runs.find(self.ledger, run_id) is None:
                call = inbox.RefusedCall(self.inbox, run_id)
                child = new_run(call.kind, call.label, self.run, call.task)._replace(
                    id=run_id,
                    work=Work(is_named=call.is_named, asked=call.asked),
                    optional=self.plan.settings.job(call.label).optional,
                )
                reason = self.mask.text(call.verdict.reason)
                finalize(self.ledger, child, call.verdict._replace(reason=reason))
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.inbox, run_id))

    def collect_reports(self) -> None:
        """Before the run's children or its STATUS are judged."""
        self.record_refused_calls()
        if (left := inbox.left_status(self.inbox)) and left != self._left_status:
            self._left_status = left
            try:
                left.copy_to(self.run.status_file)
            except OSError as error:
                problem = f"its STATUS cannot be written to {self.run.status_file}"
                self.stop(failed(Cause.STATUS, f"{problem}: {error.strerror}"))

    def release_money(self) -> None:
        """For a run whose cost is read for the last time. Its check may yet take long."""
        if not self.has_released:
            self.has_released = True
            reservations.release(self.ledger, self.run.id)

    def has_live_children(self) -> bool:
        return runs.has_live_below(self.ledger, self.run.id)

    def reap(self, below: str | None = None) -> None:
        """Now and then, finalize the runs whose supervisors have died."""
        if time.monotonic() > self._next_reap:
            self._next_reap = time.monotonic() + REAP_SECONDS
            recovery.recover_dead(self.ledger, below)

    def guard_against_kill(self, socket: int | None = None) -> None:
        """From now on, a watchdog stops the branch if this process dies."""
        if self._watchdog is None or socket is not None:
            with self.ledger.reporting_errors():
                fresh = Watchdog(self.ledger.home, self.run.id, self._lock, socket)
            self._dismiss_watchdog()
            self._watchdog = fresh

    def _dismiss_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.dismiss()
            self._watchdog = None

    def leave_to_watchdog(self) -> None:
        """For a run whose end cannot be recorded now."""
        if self._watchdog:
            self._watchdog.hand_over()
            self._watchdog = None

    def _lost_records(self) -> Verdict | None:
        """Without them, a failure below this run could not reach it."""
        try:
            self.ledger.require_in_place()
            if not os.path.isdir(self.inbox):
                raise LedgerGone(self.ledger.path, "this run's folder")
        except LedgerError as error:
            return failed(Cause.LEDGER, str(error))
        return None

    def _wanted_stop(self) -> Verdict | None:
        reason = (
            self._handle.verdict
            or self._lost_records()
            or lifecycle.stop_reason(self.ledger, self.run.id)
        )
        if reason is None and self._has_timed_out():
            allowed = format_seconds(max(0, self.plan.run.deadline - self.run.created))
            running = ", ".join(self.describe_running()[:MAX_NAMED])
            during = f" while running {running}" if running else ""
            hint = self._timeout_hint()
            return failed(Cause.TIMEOUT, f"timed out after {allowed}{during}; {hint}")
        return reason

    def _timeout_hint(self) -> str:
        slept = round(platform.seconds_asleep() - self._asleep_before)
        if slept < NOTABLE_SLEEP_SECONDS:
            return "raise --timeout"
        return (
            f"the machine was asleep for {format_seconds(slept)} of that, "
            "so keep its lid open and its power on, or raise --timeout"
        )

    def _should_give_up(self, waited: float) -> bool:
        """A stop waits for a locked ledger only briefly, and only once."""
        if self._ledger_has_failed:
            return waited > TICK_SECONDS
        self._ledger_has_failed = waited > lifecycle.STOP_WAIT_SECONDS and bool(
            self.stop_reason
            or self._handle.verdict
            or time.time() >= self.run.deadline
            or lifecycle.unrecorded_stop(self.ledger, self.run.id)
        )
        return self._ledger_has_failed

    def check_for_stop(self) -> bool:
        if self.stop_reason is None and (reason := self._wanted_stop()):
            self.stop(reason)
        return self.stop_reason is not None

    def stop(self, verdict: Verdict) -> None:
        """Record the reason first. Whoever follows the run's process then signals it."""
        if self.stop_reason is None:
            self.stopped_at, self.stop_reason = time.monotonic(), verdict
            with contextlib.suppress(LedgerError):  # The processes must end regardless.
                lifecycle.request_stop(self.ledger, self.run.id, verdict)
                self.stop_reason = lifecycle.stop_reason(self.ledger, self.run.id) or verdict

    def verdict_for(self, error: BaseException) -> Verdict:
        """For an exception that cuts the run short."""
        if isinstance(error, LedgerError):
            self._ledger_has_failed = True
            with contextlib.suppress(LedgerError):
                if reason := self.stop_reason or self._wanted_stop():
                    return reason
            return failed(Cause.LEDGER, str(error)) if self.run.started else error.verdict
        if isinstance(error, RunError):
            return error.verdict._replace(reason=self.mask.text(error.verdict.reason))
        return failed(Cause.COMMAND, self.mask.text(f"its supervisor failed with {error!r}"))
