"""Runs whose answers go to a workspace, so that the parent gets a status and a path."""

import contextlib
import os
from collections.abc import Sequence

from nestguard import supervisor
from nestguard.config import paths
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal, UsageError, Verdict
from nestguard.policy.runs import Run
from nestguard.policy.units import file_name, to_usd
from nestguard.supervisor import Listener, Request, Result, StopHandle
from nestguard.workspace.files import OK, PENDING, VARIABLE, Entry, Workspace


class Phase:
    """A workspace folder. Without `--phase` it is named after the label, and waits for none."""

    def __init__(self, request: Request) -> None:
        options = request.options
        folder = options.workspace or os.environ.get(VARIABLE)
        self.workspace = Workspace(folder and os.path.join(options.cwd or ".", folder))
        self._is_ordered = (named := options.phase) is not None
        self.name = file_name(request.label)
        self._earlier: list[str] = []
        if named is not None:
            if file_name(named) != named:
                raise UsageError(f"--phase {named!r} is not a folder name; use one such as 1-draft")
            self.name = named
        with Ledger() as ledger:
            above = supervisor.ancestors(ledger, request.parent)
        # A run may write to the workspace that it was itself given.
        given = os.environ.get(VARIABLE)
        if not (above and given and os.path.realpath(given) == self.workspace.folder):
            place = self.workspace.locate(self.path("answer"))
            supervisor.require_access(above, place, "Write", "the workspace file")

    def path(self, name: str) -> str:
        return f"{self.name}/{name}.md"

    def file(self, name: str) -> str:
        return self.workspace.locate(self.path(name))

    def with_variable(self, request: Request) -> Request:
        env = {**(request.options.env or {}), VARIABLE: paths.without_spaces(self.workspace.folder)}
        return request.with_options(env=env)

    def check_replaceable(self, names: Sequence[str]) -> None:
        """An answer must not take the place of what somebody else wrote."""
        known = {entry.path: entry for entry in self.workspace.entries()}
        for path in map(self.path, names):
            if self.workspace.was_written_outside(known.get(path, Entry(path))):
                raise UsageError(
                    f"{self.workspace.locate(path)} was written outside the workspace, and an "
                    "answer would replace it; move it away, or name another --workspace or --phase"
                )

    def check_earlier(self) -> None:
        entries = [entry for entry in self.workspace.entries() if entry.phase]
        order = list(dict.fromkeys(entry.phase for entry in entries))
        earlier = self._earlier = order[: order.index(self.name)] if self.name in order else order
        bad = [entry for entry in entries if entry.phase in earlier and entry.status != OK]
        if bad and self._is_ordered:
            more = f", and {len(bad) - 1} more are not OK" if len(bad) > 1 else ""
            raise Refusal(
                Cause.WORKSPACE,
                f"the phase {self.name} cannot start: {bad[0].path} is {bad[0].status}{more}. "
                f"Finish {bad[0].phase} with --resume, or supply the file with `workspace put`",
            )

    def done(self) -> dict[str, Entry]:
        """The answers that ended OK and are still there, by task."""
        return {
            entry.task: entry
            for entry in self.workspace.entries()
            if (entry.phase, entry.status) == (self.name, OK)
            and os.path.exists(self.workspace.locate(entry.path))
        }

    def expect(self, named_tasks: Sequence[tuple[str, str]]) -> None:
        """Until each has ended it counts as not done, also if we are killed."""
        with self.workspace.locked():
            for name, task in named_tasks:
                self.workspace.locate(path := self.path(name))
                self.workspace.note(path, status=PENDING, phase=self.name, task=task, reason="")

    def run(self, name: str, request: Request, stop: StopHandle, listener: Listener) -> Result:
        workspace, path = self.workspace, self.path(name)
        written = False

        def save(ledger: Ledger, run: Run, verdict: Verdict, answer: str) -> None:
            nonlocal written
            if verdict.ok and self._earlier:
                folders = [os.path.join(workspace.folder, phase) for phase in self._earlier]
                attached = supervisor.attached_paths(request.parts)
                supervisor.record_inputs(ledger, run, folders, attached)
            # A failure without a word must not wipe out an earlier answer.
            if answer or verdict.ok:
                with workspace.locked():
                    facts = {"status": verdict.outcome, "cost_usd": to_usd(run.spent)}
                    workspace.set_aside_if_foreign(path)
                    entry = workspace.write(path, answer, run_id=run.id, reason="", **facts)
                    workspace.record_put(ledger, run.id, entry, None)
                written = True

        request = self.with_variable(request)._replace(save=save)
        result = supervisor.supervise(request, stop, listener)
        # If this fails, the entry still has what `save` wrote, or is pending.
        with contextlib.suppress(Refusal), workspace.locked():
            facts = {"run_id": result.run_id, "cost_usd": result.subtree_cost_usd}
            workspace.note(path, status=result.outcome, reason=result.reason, **facts)
        return result._replace(path=workspace.locate(path) if written else None)


def run_saved(request: Request, stop: StopHandle, listener: Listener) -> Result:
    """One run, saved under its task's name if it has one, and else under its label."""
    name = file_name(request.options.task or request.label)
    try:
        phase = Phase(request)
        phase.check_earlier()
        phase.check_replaceable([name])
        if request.options.dry_run:
            return supervisor.supervise(request, stop, listener)
        phase.expect([(name, request.options.task or "")])
    except Refusal as refusal:
        return supervisor.supervise(request._replace(verdict=refusal.verdict), stop, listener)
    return phase.run(name, request, stop, listener)
