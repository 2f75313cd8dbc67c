"""A suite and its saved trials: what is done, and doing the rest as one tree under its budget."""

import glob
import os
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nestguard import supervisor
from nestguard.compare import folders, grading, trials
from nestguard.compare.store import Store, Trial, TrialRecord
from nestguard.compare.suite import Suite
from nestguard.compare.trials import OUT_OF_BUDGET, Halt, TrialRunner, verdict_of
from nestguard.config.settings import Settings
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy import units
from nestguard.policy.budget import KEPT_SHARE
from nestguard.policy.outcomes import OK, Cause, UsageError, Verdict, failed
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import digest
from nestguard.supervisor import Options, Request, StopHandle

_GRADING_KEYS = ("required", "forbidden", "tools", "tool_order", "check", "rubric")
LABEL = "compare"
# Each trial has its own limits on runs, concurrency and time. Only money is shared.
UNBOUNDED = 1_000_000

Progress = Callable[[Trial, dict[str, Any]], None]


class Comparison:
    def __init__(self, suite: Suite, path: str, store: Store, *, regrade: bool) -> None:
        self.suite, self.store, self.regrade = suite, store, regrade
        self.here = os.path.dirname(os.path.realpath(path))
        self.settings = Settings.for_folder(self.here)
        self._hidden = [os.path.realpath(path), store.folder, *suite.hidden]
        self._protected = [glob.escape(each) for each in suite.hidden]
        self._hidden_files = supervisor.snapshot_files(self._protected)
        self._checks = digest(sorted(self._hidden_files.values()))
        self._contents = {
            folder: folders.fingerprint(folder, self._hidden)
            for folder in {task.folder for task in suite.tasks.values() if task.folder}
        }
        # By variant first, since the first line of the results names the first variant.
        self.trials = [
            Trial(task, variant, repeat)
            for variant in suite.variants
            for task in suite.tasks
            for repeat in range(1, suite.repeats + 1)
        ]
        #: The results, under the checks as they stand.
        self.lines: dict[Trial, dict[str, Any]] = {}
        self.to_do: list[Trial] = []
        for trial in self.trials:
            self._classify(trial, store.read(trial))
        if regrade and not self.to_do:
            raise UsageError(f"{store.folder} holds no answers to grade; run without --regrade")

    def _setup(self, trial: Trial) -> str:
        task, variant = self.suite.tasks[trial.task], self.suite.variants[trial.variant]
        stated = {key: value for key, value in vars(variant).items() if value}
        return digest(stated, task.prompt, self._contents.get(task.folder or ""))

    def _grading(self, trial: Trial) -> str:
        task = self.suite.tasks[trial.task]
        keys = [getattr(task, key) for key in _GRADING_KEYS]
        return digest(keys, task.check and self._checks, task.rubric and self._rubric(trial))

    def _rubric(self, trial: Trial) -> str:
        return digest(self.suite.tasks[trial.task].rubric, vars(self.suite.grader))

    def _classify(self, trial: Trial, record: TrialRecord | None) -> None:
        if record is None:
            if not self.regrade:
                self.to_do.append(trial)
        elif record.setup != self._setup(trial):
            raise UsageError(
                f"the prompt or folder of {trial.task}, or the variant {trial.variant}, has "
                f"changed since {self.store.path_of(trial)} was run; give --out a new folder, "
                "or delete the trials that are out of date"
            )
        elif self.regrade or not record.grading:
            self.to_do.append(trial)
        elif record.grading != self._grading(trial):
            raise UsageError(
                f"the checks of {trial.task} or their files have changed since it was graded; "
                "--regrade grades the saved answers by the new ones"
            )
        else:
            self.lines[trial] = record.line(trial)

    def request(self, trial: Trial) -> Request:
        task, variant = self.suite.tasks[trial.task], self.suite.variants[trial.variant]
        request = trials.request_for(
            trial.variant, variant, task, self.settings, self.here, self._hidden
        )
        return request.with_options(task=str(trial))

    def results(self) -> list[dict[str, Any]]:
        return [self.lines[trial] for trial in self.trials if trial in self.lines]

    def complete(self, runner: TrialRunner, trial: Trial) -> dict[str, Any]:
        """Run the trial unless its answer is saved, and grade it."""
        record = self.store.read(trial)
        if record is None:
            with folders.fresh(self.suite.tasks[trial.task].folder, self._hidden) as folder:
                keep_in, setup = self.store.path_of(trial, "folder"), self._setup(trial)
                record = trials.run_trial(runner, self.request(trial), folder, keep_in, setup)
            self.store.save(trial, record)
        # Until the new grade is whole, a resumed comparison must see none.
        record.grading = ""
        record.failures = self._failures(runner, trial, record)
        record.grading = self._grading(trial)
        self.store.save(trial, record)
        line = self.lines[trial] = record.line(trial)
        self.store.add_line(line)
        return line

    def _failures(self, runner: TrialRunner, trial: Trial, record: TrialRecord) -> list[str]:
        task = self.suite.tasks[trial.task]
        changed = supervisor.check_protected(self._protected, self._hidden_files, self.here)
        if not changed.ok:
            # The trial may have changed its own check, unless none was started.
            if not self.regrade:
                record.error = changed.reason
                self.store.save(trial, record)
            raise Halt(changed._replace(reason=f"during {trial}, {changed.reason}; restore them"))
        failures = list(grading.scripted_failures(task, record))
        if task.check and not failures:
            left = self.store.path_of(trial, "folder")
            failures = grading.check_failures(
                runner, trial, task.check, record.answer, left, self.here
            )
        record.model_graded = bool(task.rubric) and not failures
        if not record.model_graded:
            return failures
        if record.rubric != self._rubric(trial):
            record.rubric, record.votes = self._rubric(trial), []
        request = grading.grader_request(self.suite.grader, task, record.answer)
        while len(record.votes) < grading.VOTES:
            grading.add_vote(runner, trial, request, record)
            self.store.save(trial, record)
        return grading.rubric_failures(record.votes)


def total_spent(ledger: Ledger, comparison: Comparison) -> int:
    """By all its trees so far, with what killed runs may have spent unseen."""
    trees = filter(None, (runs.find(ledger, ident) for ident in comparison.store.trees()))
    booked = sum(tree.subtree_spent + tree.subtree_lost for tree in trees)
    # The earlier trees may be on another ledger.
    saved = sum(line["cost_usd"] + line["grading_cost_usd"] for line in comparison.results())
    return max(booked, units.to_micro(saved))


def finish(ledger: Ledger, comparison: Comparison, stop: StopHandle, progress: Progress) -> Verdict:
    """OK once every trial to do has a result, whether it passed or not."""
    suite, store = comparison.suite, comparison.store
    assert suite.budget_usd is not None
    halts: list[Verdict] = []

    def body(group: Run, handle: StopHandle) -> Verdict:
        store.add_tree(group.id)
        runner = TrialRunner(ledger, comparison.settings, group, handle)

        def step(trial: Trial) -> None:
            try:
                if not halts:
                    progress(trial, comparison.complete(runner, trial))
            except Halt as halt:
                halts.append(halt.verdict)
            except OSError as error:
                halts.append(failed(Cause.COMMAND, f"cannot copy or save {trial}: {error}"))

        try:
            _dry_run(runner, comparison)
        except Halt as halt:
            halts.append(halt.verdict)
        with ThreadPoolExecutor(suite.parallel) as pool:
            list(pool.map(step, _shuffled(comparison.to_do, suite.seed)))
        return halts[0] if halts else OK

    supervisor.recover_dead(ledger)
    left = suite.budget_usd - total_spent(ledger, comparison)
    options = Options(
        task=f"{LABEL}-{os.urandom(4).hex()}",
        cwd=comparison.here,
        # Scripted checks are free, so a spent budget does not keep them from running.
        tree_budget=max(left, 1),
        max_depth=max(sample.options.max_depth or 0 for sample in _samples(comparison)),
        max_runs=UNBOUNDED,
        max_parallel=UNBOUNDED,
        timeout=units.MAX_SECONDS,
    )
    store.write_lines(comparison.results())
    if not comparison.to_do:
        return OK
    # As within one tree, no trial starts on a remainder that would only starve it.
    too_little = min(comparison.settings.limits.min_usd, suite.budget_usd * KEPT_SHARE)
    if left <= too_little and not comparison.regrade:
        return OUT_OF_BUDGET
    try:
        result = supervisor.supervise(Request(Kind.GROUP, LABEL, [], options, body=body), stop)
    finally:
        store.write_lines(comparison.results())
    if all(trial in comparison.lines for trial in comparison.to_do):
        return OK
    return halts[0] if halts else verdict_of(result)


def _shuffled(to_do: list[Trial], seed: int | None) -> list[Trial]:
    """Round by round, so that a comparison that stops early has seen the variants alike."""
    order = random.Random(seed).sample(to_do, len(to_do))
    return sorted(order, key=lambda trial: trial.repeat)


def _samples(comparison: Comparison) -> list[Request]:
    """One trial's request for each variant."""
    task = next(iter(comparison.suite.tasks))
    return [comparison.request(Trial(task, variant, 1)) for variant in comparison.suite.variants]


def _dry_run(runner: TrialRunner, comparison: Comparison) -> None:
    """Find a wrong variant or grader before anything is spent on the others."""
    suite = comparison.suite
    if graded := next((task for task in suite.tasks.values() if task.rubric), None):
        runner.dry_run(grading.grader_request(suite.grader, graded, ""))
    for request in [] if comparison.regrade else _samples(comparison):
        runner.dry_run(request)
