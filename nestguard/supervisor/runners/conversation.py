"""The I/O of a session with one `claude` process."""

import contextlib
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Mapping

from nestguard.claude import (
    exit,
    login,
    permissions,
    protocol,
    tools,
)
from nestguard.claude.calls import MAIN
from nestguard.claude.channel import Action, Do
from nestguard.claude.doubts import Outside
from nestguard.claude.handshake import Confirmed, Expected
from nestguard.claude.host import Host
from nestguard.claude.launch import Launch
from nestguard.claude.session import Session
from nestguard.config import paths
from nestguard.ledger import reservations, runs
from nestguard.policy.outcomes import OK, UsageError, worst
from nestguard.policy.runs import unresolved
from nestguard.supervisor import (
    delegation,
    hosting,
    inbox,
    mailbox,
    prompt,
    recovery,
    sandboxing,
    status,
    stored,
)
from nestguard.supervisor.log import MAX_LOG_BYTES, Output
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.process.env import reporting
from nestguard.supervisor.process.spawn import Child, Relay
from nestguard.supervisor.request import Caller
from nestguard.supervisor.spending import Spending
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Ending


class Conversation:
    """Feeds the lines of `claude` to a Session, and carries out what that asks for."""

    def __init__(
        self,
        supervisor: Supervisor,
        processes: Processes,
        wanted: Launch,
        child: Child,
        pinned: Callable[[Mapping[str, str]], Mapping[str, str]],
        children: delegation.Children,
        host: Host,
    ) -> None:
        self._supervisor, self._launch, self._children = supervisor, wanted, children
        self._processes, self._child = processes, child
        plan, run = supervisor.plan, supervisor.run
        started, limits = time.monotonic(), plan.settings.limits
        expected = Expected(
            billing=plan.billing,
            pinned=pinned,
            has_time=lambda: time.monotonic() < started + limits.start_timeout,
            reporting=reporting(
                supervisor.ledger.home, supervisor.inbox, inbox.status_file(supervisor.inbox)
            ),
            env=supervisor.claude_env,
            secrets=sandboxing.secret_variables,
        )
        self.session = Session(
            wanted,
            plan.prompt.messages,
            expected,
            limits,
            clock=time.monotonic,
            outside=Outside(
                supervisor.has_live_children,
                self._report,
                self._failed_children,
                processes.child_starters,
            ),
            mask=supervisor.mask.text,
            host=host,
        )
        self._host = host
        told = plan.request.attempt.messages if plan.request.attempt else []
        self._mailbox = mailbox.Mailbox(supervisor.ledger, run, supervisor.log, told)
        processes.on_unguarded = lambda words: self.session.gate.for_model[MAIN].append(words)
        supervisor.describe_running = self.session.transcript.describe_running
        self._lines, self._stderr = protocol.LineBuffer(), Output(supervisor.log, "stderr")
        self._relay = Relay(sink) if (sink := supervisor.listener.events) else None
        self._was_prompted = False
        self._is_interrupted = False
        self._spending = Spending(supervisor, self.session.gate, self.session.transcript)
        own_tools = [tools.status_tool(self._write_status)] if wanted.offers_status else []
        if wanted.offers_delegate:
            own_tools.append(tools.Tool(delegation.definition(run, plan.settings), self._delegate))
        self._server = tools.Server(own_tools)
        self._child.read("stdout", self._receive, self._relay)
        self._child.read("stderr", self._stderr)
        self._perform(self.session.start())

    def _report(self) -> tuple[float, int] | None:
        """When the STATUS was last written. Its inode tells apart two writes in one clock tick."""
        self._supervisor.collect_reports()
        try:
            facts = os.stat(self._supervisor.run.status_file)
        except OSError:
            return None
        return facts.st_mtime, facts.st_ino

    def _failed_children(self) -> list[str]:
        supervisor, (reported_at, _) = self._supervisor, self._report() or (0, 0)
        standing = unresolved(runs.ended_children(supervisor.ledger, supervisor.run.id))
        return [
            f"{child.verdict.line(child.key)} (a retry needs --task {shlex.quote(child.task)})"
            for child, _ in standing
            if child.verdict and (child.ended or 0) > reported_at
        ]

    def _receive(self, chunk: bytes) -> None:
        for line in self._lines.feed(chunk):
            self._perform(self.session.receive(line))

    def tick(self) -> None:
        if self._host.is_open:
            for chunk in hosting.chunks():
                self._perform(self.session.hear(chunk))
        self._take_messages()
        self._perform(self.session.tick())

    def _take_messages(self) -> None:
        supervisor, gate = self._supervisor, self.session.gate
        if not (self.session.may_request and self._mailbox.has_any):
            return
        with supervisor.ledger.write():
            messages = self._mailbox.take()
            if gate.has_hooks and not self._launch.is_bare:
                gate.messages.waiting += messages
            else:
                why = "its claude runs no hooks; start it without --bare and CLAUDE_CODE_SIMPLE"
                mailbox.drop_pending(supervisor.ledger, supervisor.run, why)

    def wind_down(self) -> None:
        """For a run that is stopping: read the cost while `claude` can still tell it."""
        supervisor, began = self._supervisor, time.monotonic()

        def pump_until(condition: Callable[[], object], seconds: float) -> None:
            while self._child.exit_code is None and time.monotonic() < began + seconds:
                if condition():
                    return
                self._child.pump(0.01)

        # The interruption ends its commands, and with them the descendants' `claude`.
        ledger, run_id = supervisor.ledger, supervisor.run.id
        pump_until(lambda: not reservations.any_below(ledger, run_id), recovery.DESCENDANTS_SECONDS)
        if self._was_prompted:
            self._perform(self.session.interrupt())
            pump_until(lambda: self._is_interrupted, recovery.READING_SECONDS)
        else:
            self._note_final_cost()

    def _note_final_cost(self) -> None:
        self._supervisor.cost_is_final = self.session.gate.cost_is_final or not self._was_prompted
        if self._supervisor.cost_is_final:
            self._supervisor.release_money()

    def _perform(self, actions: list[Action]) -> None:
        supervisor, child = self._supervisor, self._child
        for do, value in actions:
            match do:
                case Do.SEND:
                    child.send(protocol.encode(value))
                case Do.RELEASE if not supervisor.check_for_stop():
                    self._was_prompted, supervisor.cost_is_final = True, False
                    child.send(protocol.encode(value))
                case Do.END_INPUT:
                    self._processes.await_token_refresh()
                    child.send(b"", last=True)
                case Do.KILL:
                    self._processes.await_token_refresh()
                    child.signal(signal.SIGKILL)
                case Do.END_COMMAND:
                    self._processes.end_command(value)
                case Do.STOP:
                    supervisor.stop(value or self._spending.over_cap())
                case Do.CONFIRM:
                    self._confirm(value)
                case Do.MOVE:
                    self._move_to(value)
                case Do.RECORD:
                    supervisor.event(value.kind, **value.data)
                case Do.SETTLE:
                    self._spending.settle()
                    self._perform(self.session.channel.take_actions())
                case Do.INTERRUPTED:
                    self._note_final_cost()
                    self._is_interrupted = True
                case Do.SERVE:
                    self._serve(*value)
                case Do.DELIVERED:
                    supervisor.event(mailbox.DELIVERED, number=value.number)
                case Do.NOTICE:
                    supervisor.notice(value)
                case Do.LOG:
                    supervisor.log.masked("claude", supervisor.mask.line(value))
                case Do.LOG_STRAY:
                    supervisor.log.text("stray", value.decode(errors="replace"))
                case Do.FORWARD if self._relay:
                    self._forward(value)

    def _serve(self, ident: str, message: tools.Json) -> None:
        def reply(answer: tools.Json) -> None:
            self._child.send(protocol.encode(protocol.response(ident, {"mcp_response": answer})))

        self._server.receive(message, reply)

    def _write_status(self, text: str) -> None:
        supervisor = self._supervisor
        text = supervisor.mask.text(text)
        # In a sandbox, a line that a command appends goes to this copy.
        inbox.leave_status(supervisor.inbox, text)
        supervisor.collect_reports()
        with supervisor.ledger.reporting_errors():
            status.write(supervisor.run.status_file, text)

    def _delegate(self, call: tools.ToolCall) -> Callable[[], None]:
        supervisor = self._supervisor
        supervisor.record_refused_calls()  # A retry must come after what it resolves.
        folder = self.session.folders_of_calls.pop(call.tool_use_id, supervisor.run.cwd)
        # As from its shell, where the login comes from the vault.
        env = {name: value for name, value in supervisor.env.items() if name != login.OAUTH_TOKEN}
        caller = Caller(folder, env, supervisor.mask)
        request = delegation.request_for(call.arguments)._replace(
            parent=supervisor.run.id, caller=caller, ledger=supervisor.ledger
        )
        return self._children.start(request, call)

    def _confirm(self, confirmed: Confirmed) -> None:
        supervisor = self._supervisor
        supervisor.mask.add_variables(confirmed.variables)
        if confirmed.variables:
            stored.drop_call_with_secret(supervisor.ledger.home, supervisor.run.id, supervisor.mask)
        assert supervisor.run.permissions is not None
        with supervisor.ledger.write():
            supervisor.update(
                billing=confirmed.billing,
                # The owner's deny rules for this folder hold for descendants in other folders too.
                permissions=supervisor.run.permissions._replace(deny=self._launch.deny),
                claude_version=confirmed.version,
            )
            if self._launch.line.resumes:
                baseline = {model: usage._asdict() for model, usage in confirmed.baseline.items()}
                supervisor.event("resumed", baseline=baseline)
            if self._launch.carried_settings is not None:
                supervisor.notice(permissions.SETTINGS_OFF_NOTICE)
            for text in confirmed.notices:
                supervisor.notice(text)
        self._move_to(confirmed.folder)
        supervisor.log.text("prompt", supervisor.plan.prompt.text)
        self._take_messages()

    def _move_to(self, folder: str) -> None:
        if folder != self._supervisor.run.cwd:
            self.session.move_to(permissions.in_folder(self._launch, folder))
            self._supervisor.on_move(folder)

    def launch_for_older_cli(self) -> Launch | None:
        """`claude` names a flag that it does not know only in words, on stderr."""
        said = "" if self._was_prompted else self._stderr.tail
        unknown = re.search(r"unknown option '(--[\w-]+)", said)
        if unknown is None or self._launch.line.has(unknown[1]):
            if mistake := re.search(r"(?m)^error: (.*(option|argument).*)", said):
                raise UsageError(f"claude says: {mistake[1]}; see `claude --help`")
            return None
        if unknown[1] == "--managed-settings" and self._launch.carried_settings is None:
            return permissions.with_settings_off(self._launch)
        raise UsageError(
            f"this claude lacks {unknown[1]}, which nestguard needs; update Claude Code"
        )

    def _record_files(self) -> None:
        supervisor, calls = self._supervisor, self.session.transcript.calls
        parts = supervisor.plan.prompt.parts
        mentioned = (
            prompt.attached_paths(parts) if "@" in supervisor.plan.prompt.text and parts else ()
        )

        def found(names: Iterable[str]) -> list[str]:
            whole = (os.path.join(supervisor.run.cwd, os.path.expanduser(name)) for name in names)
            return sorted({supervisor.mask.text(os.path.normpath(path)) for path in whole})

        line = self._launch.line
        given = [*line.values("--system-prompt-file"), *line.values("--append-system-prompt-file")]
        read = [*found(calls.read), *filter(os.path.isfile, found([*mentioned, *given]))]
        if read or calls.written:
            supervisor.event("files", read=read, written=found(calls.written))

    def _forward(self, line: bytes) -> None:
        """A script's call may have to give the same lines again, in a continuation."""
        supervisor = self._supervisor
        if supervisor.run.ancestor_ids:
            path = stored.path_of(supervisor.ledger.home, supervisor.run.id, stored.EVENTS_FILE)
            with contextlib.suppress(OSError), open(path, "ab", opener=paths.private) as file:
                if file.tell() < MAX_LOG_BYTES:
                    file.write(supervisor.mask.line(line) + b"\n")
        if self._relay:
            self._relay.put(line + b"\n")

    def ending(self, code: int) -> Ending:
        supervisor, session, transcript = self._supervisor, self.session, self.session.transcript
        with supervisor.ledger.write():
            self._spending.settle()
            supervisor.update(session_id=transcript.session_id)
            self._record_files()
            self._note_final_cost()
        if session.lingered:
            code = 0
            supervisor.notice("claude did not exit after its result, so it was killed")
        if transcript.reporting_error:
            supervisor.notice(f"asking for its status ended in: {transcript.reporting_error}")
        for model in sorted(transcript.unpriced_models):
            supervisor.notice(f"Claude Code knows no price for {model}, so its cost is a guess")
        run, wants_schema = supervisor.run, self._launch.line.has("--json-schema")
        verdict = exit.judge(transcript, code, self._stderr.last_line, wants_schema)
        if verdict.ok and wants_schema and transcript.result:
            output = transcript.result.get("structured_output")
            verdict = supervisor.plan.request.check_output(output)
        if self._host.asks_for and code == 0 and not (self._was_prompted or transcript.result):
            verdict = OK  # The host only wanted to look at the session.
        verdict = self._spending.with_usage_limits(verdict)
        # A run without hooks is never told, and is cut short only by a stop.
        cut_short = session.gate.out_of_money if session.gate.has_hooks else None
        if cut_short or exit.is_over_cap(transcript, run.cap):
            verdict = worst([cut_short or self._spending.over_cap(), verdict])
        return Ending(
            verdict=verdict,
            text=transcript.text,
            raw=transcript.result,
            stderr=self._stderr.tail,
            doubts=session.doubts.verdicts(
                says_ok=status.claim(run.status_file, False, supervisor.mask.text).ok
            ),
        )
