"""Describing what a call asks for, so that the same work can be told from other work."""

import os
import re
import shlex
from collections.abc import Sequence

from nestguard.claude import arguments
from nestguard.policy.runs import Kind, Work
from nestguard.policy.units import digest
from nestguard.supervisor.request import Prompt, Request

_PLACEHOLDER = r"\{[\w .-]*\}"
_PROMPT_FLAGS = (
    "--agent",
    "--append-system-prompt",
    "--append-system-prompt-file",
    "--system-prompt",
    "--system-prompt-file",
)


def long_digest(*parts: object) -> str:
    return digest(*parts, chars=32)


def default_task(label: str, *work: object) -> str:
    return f"{label}-{digest(*work, chars=16)}"


def whole_prompt(prompt: Prompt, line: arguments.CommandLine) -> object:
    """With the system prompt, where a loop may have put what differs from call to call."""
    instructions = [(name, line.values(name)) for name in _PROMPT_FLAGS if line.has(name)]
    # An open stdin's prompts are added as they come. Its start holds ids that differ each time.
    given = (prompt.text, prompt.messages, prompt.parts)
    return (given, instructions) if instructions else given


def work_of(request: Request, content: object, checks: Sequence[str]) -> Work:
    """`content` is the whole prompt or command."""
    if request.work:
        return request.work
    return Work(
        content=long_digest(content),
        checks=tuple(map(long_digest, checks)),
        is_named=request.options.task is not None,
        is_block=request.opens_tree,
        resumes=request.resumes,
        asked=asked_by(request),
        item=request.item,
    )


def asked_by(request: Request) -> str:
    """What even a wrong call shows of its work. Empty where that may be the very mistake."""
    if request.kind is Kind.EXEC:
        return long_digest(shlex.join(request.argv)) if request.argv else ""
    words = arguments.parse(request.argv).words if request.prompt is None else [request.prompt]
    if (file := request.options.prompt_file) is None:
        return asked_in(words)
    path = os.path.join(request.options.cwd or "", file)
    return long_digest(os.path.realpath(path)) if os.path.isfile(path) and not words else ""


def asked_in(prompts: Sequence[str]) -> str:
    """A map's placeholders are left out, since a correction may change them."""
    if len(prompts) != 1:
        return ""
    words = re.sub(_PLACEHOLDER, " ", prompts[0]).split()
    return long_digest(words) if words else ""
