"""Reads the transcripts that Claude Code keeps in its configuration folder."""

import contextlib
import glob
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nestguard.claude.calls import Call
from nestguard.claude.permissions import user_folder
from nestguard.claude.transcript import blocks

# Only a tool's result can be longer, and a denial never is.
MAX_LINE_BYTES = 2 << 20
# Claude Code cuts a project folder's name here, and adds a hash.
_NAME_CHARS = 200


class Prompt(NamedTuple):
    # None for one that a person typed in an interactive session.
    text: str | None
    folder: str


class FirstResponse:
    """The model has answered the prompt. A run that failed before, says nothing about tools."""


class Permitted(NamedTuple):
    """A call that ran, whether or not it then failed."""

    call: Call
    shell_folder: str
    # A subagent's calls have that of the turn in which it started.
    turn: str


def find(env: Mapping[str, str], folders: Sequence[str] | None) -> list[str]:
    """The sessions that may have run in one of these folders, newest first."""
    wanted = [_letters(folder) for folder in folders or ()]
    dated = []
    for project in glob.glob(os.path.join(glob.escape(user_folder(env)), "projects", "*")):
        name = _letters(os.path.basename(project)[:_NAME_CHARS])
        if folders is None or any(each.startswith(name) for each in wanted):
            for path in glob.iglob(os.path.join(glob.escape(project), "*.jsonl")):
                with contextlib.suppress(OSError):
                    dated.append((os.path.getmtime(path), path))
    return [path for _, path in sorted(dated, reverse=True)]


def _letters(path: str) -> str:
    """What a folder's path and the name of its project folder have in common."""
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFC", path))


def of_subagents(session: str) -> list[str]:
    folder = glob.escape(session.removesuffix(".jsonl"))
    return glob.glob(f"{folder}/subagents/**/*.jsonl", recursive=True)


def read(path: str) -> Iterator[Prompt | FirstResponse | Permitted]:
    """Passes over what it cannot read."""
    started: dict[str, tuple[Call, str]] = {}
    is_answered = False
    for record in _records(path):
        folder, content = str(record.get("cwd")), blocks(record)
        results = [block for block in content if block.get("type") == "tool_result"]
        if record.get("type") == "assistant":
            if not (is_answered or record.get("isApiErrorMessage")):
                is_answered = True
                yield FirstResponse()
            for block in content:
                if block.get("type") == "tool_use":
                    call = Call.of(block.get("name"), block.get("input"), None)
                    started[str(block.get("id"))] = call, folder
        elif not results and _is_prompt(record):
            is_answered = False
            is_headless = str(record.get("entrypoint")).startswith("sdk")
            yield Prompt(_prompt_text(record) if is_headless else None, folder)
        for result in results:
            found = started.pop(str(result.get("tool_use_id")), None)
            if found and _was_permitted(result, record):
                yield Permitted(*found, str(record.get("promptId")))


def _records(path: str) -> Iterator[dict[str, Any]]:
    if not os.path.isfile(path):  # Opening a pipe would hang.
        return
    with contextlib.suppress(OSError), open(path, "rb", buffering=1 << 16) as file:
        while line := file.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES:
                yield _shortened(line)
                while line and not line.endswith(b"\n"):
                    line = file.readline(MAX_LINE_BYTES)
            elif not line.startswith(b'{"type":"api-') and (
                b'"user"' in line or b'"assistant"' in line
            ):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(record, dict):
                    yield record


def _shortened(line: bytes) -> dict[str, Any]:
    """A record from the start of a very long line. A prompt of that length is no job's."""
    fields = re.findall(
        r'"(promptId|tool_use_id|type)": ?"([\w-]+)"', line[:2000].decode("latin-1")
    )
    record: dict[str, Any] = dict(reversed(fields))
    content = [{**record, "type": "tool_result"}] if "tool_use_id" in record else []
    return {**record, "message": {"content": content}}


def _is_prompt(record: Mapping[str, Any]) -> bool:
    """Claude Code also speaks as the user, for example when a background task ends."""
    if record.get("type") != "user" or not isinstance(record.get("message"), dict):
        return False
    is_added = any(map(record.get, ("isCompactSummary", "isMeta", "isSidechain")))
    return not is_added and not _prompt_text(record).startswith("<task-notification>")


def _prompt_text(record: Mapping[str, Any]) -> str:
    text = record["message"].get("content")
    if not isinstance(text, str):
        text = "\n".join(str(block.get("text", "")) for block in blocks(record))
    if text.startswith("<command-"):
        return " ".join(re.findall(r"(?s)<command-(?:name|args)>(.*?)</command-", text))
    return text


def _was_permitted(result: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    decision = record.get("permissionDecision")
    is_accepted = isinstance(decision, dict) and decision.get("decision") == "accept"
    # Older versions record no decision.
    has_exited = str(result.get("content")).startswith("Exit code ")
    return not result.get("is_error") or is_accepted or has_exited
