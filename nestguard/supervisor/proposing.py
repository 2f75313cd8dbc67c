"""A refusal that comes with the tool list which the call's past runs needed."""

import contextlib
import os
import shlex
import time

from nestguard.claude import history
from nestguard.claude.arguments import CommandLine
from nestguard.config import prompts
from nestguard.config.text import MAX_TEXT_BYTES, decode
from nestguard.policy.outcomes import MAX_REASON_CHARS, Cause, Refusal
from nestguard.supervisor import parent, prompt
from nestguard.supervisor.call import Call
from nestguard.supervisor.process import env

# A refusal does not wait as long for stdin as a run does.
STDIN_SECONDS = 0.2


def with_proposal(call: Call, line: CommandLine, problem: str) -> Refusal | None:
    """None without a history, and for a model, which must not learn of the owner's sessions."""
    if parent.calling_model(call.ancestors):
        return None
    label, wanted = call.run.label, []
    with contextlib.suppress(Refusal):  # An unreadable prompt is reported once the list is there.
        given, piped = prompt.given_prompt(call.request, line, call.ancestors), _piped(call)
        if given and piped:
            wanted = [given, f"{given}\n{history.ANY}"]
        else:
            wanted = [given or piped or prompts.prompt_of(call.job)]
    found = history.proposals({label: history.Job(wanted, call.run.cwd)}, env.inherited_env())
    if (proposal := found.get(label)) is None:
        return None
    if label in call.settings.job_names:
        place, text = f"[jobs.{label}]", proposal.as_toml
    else:
        place, text = "claude's flags", f"--allowedTools {shlex.quote(','.join(proposal.rules))}"
    start, lines = f"{problem}. {proposal.summary}", proposal.note_lines
    reason = f"{start} Add it to {place}: {text}"
    if len(reason) > MAX_REASON_CHARS:
        reason, lines = f"{start} Add the next line to {place}.", [text, *lines]
    refusal = Refusal(Cause.TOOLS, reason)
    refusal.verdict = refusal.verdict._replace(output="\n".join(lines))
    return refusal


def _piped(call: Call) -> str:
    data = bytearray()
    if call.request.reads_stdin and not os.isatty(0):
        deadline = time.monotonic() + STDIN_SECONDS
        while len(data) <= MAX_TEXT_BYTES and (left := deadline - time.monotonic()) > 0:
            if not (chunk := prompt.read_ready(left)):
                break
            data += chunk
    return decode(bytes(data), "stdin", call.options.encoding)
