"""What a run leaves in its folder for a continuation: its call and its output. No secrets."""

import contextlib
import json
import os
import re
import select
import stat
from collections.abc import Mapping
from typing import Any, NamedTuple

from nestguard.claude import arguments
from nestguard.claude.composing import Part
from nestguard.claude.permissions import settings_variables
from nestguard.config import paths
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Kind, Run
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.process.env import inherited_env
from nestguard.supervisor.request import Caller, Options, Prompt, Request

CALL_FILE, OUTPUT_FILE, EVENTS_FILE = "call.json", "output.json", "events.jsonl"
STORED_FILES = (CALL_FILE, OUTPUT_FILE, EVENTS_FILE)
# Stands around the name of the variable that held a secret.
_MARK = "\ue000"
# Nobody can tell which of their values are secret.
_MAY_HOLD_SECRETS = re.compile(r'"(env|headers|args|url|apiKeyHelper)"\s*:')
_NOT_STORED = "its call may hold a secret, and so was not stored"


class Output(NamedTuple):
    """Of a `claude` that is OK, or failed only its checks. The answer has a file of its own."""

    raw: dict[str, Any] | None = None
    stderr: str = ""
    # As `Result.summary()` gave it.
    summary: dict[str, Any] | None = None
    # False where a secret had to be masked.
    is_whole: bool = True


def path_of(home: str, run_id: str, name: str) -> str:
    return os.path.join(paths.run_folder(home, run_id), name)


def _write(home: str, run_id: str, name: str, text: str) -> None:
    """A full disk may cost the continuation, but not the run."""
    with contextlib.suppress(OSError):
        paths.make_private_folder(paths.run_folder(home, run_id))
        paths.write_atomically(path_of(home, run_id, name), text.encode(errors="surrogatepass"))


def _read(home: str, run_id: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(path_of(home, run_id, name), "rb") as file:
        return file.read().decode(errors="surrogatepass")
    return None


def save_output(home: str, run_id: str, output: Output, text: str, mask: Mask) -> None:
    saved = json.dumps(output._asdict(), ensure_ascii=False)
    if mask.text(text) != text or _holds_secret(saved, mask):
        saved = json.dumps(Output(is_whole=False)._asdict())
    _write(home, run_id, OUTPUT_FILE, saved)


def output_of(home: str, run_id: str) -> Output | None:
    text = _read(home, run_id, OUTPUT_FILE)
    return Output(**json.loads(text)) if text else None


def save_call(home: str, run: Run, request: Request, mask: Mask, env: Mapping[str, str]) -> None:
    """A secret is stored as the name of its variable, and the caller's `env` as names alone."""
    call = request.wrapped or request
    if call.why_not_stored:
        save_problem(home, run.id, call.why_not_stored)
        return
    text = json.dumps(_as_json(call), ensure_ascii=False)
    variables = _variables(run, env)
    (mask := Mask(mask)).add_variables(variables)
    for name, value in variables.items():
        if value and mask.text(value) != value:
            spelled = json.dumps(value, ensure_ascii=False)[1:-1]
            text = text.replace(spelled, f"{_MARK}{name}{_MARK}")
    line = arguments.parse(call.argv if call.kind is Kind.CLAUDE else ())
    inline = [*line.values("--settings"), *line.values("--mcp-config")]
    if _holds_secret(text, mask) or any(map(_MAY_HOLD_SECRETS.search, inline)):
        save_problem(home, run.id, _NOT_STORED)
    else:
        _write(home, run.id, CALL_FILE, text)


def drop_call_with_secret(home: str, run_id: str, mask: Mask) -> None:
    """Those of `--settings`, and an administrator's, are known only once `claude` has started."""
    if _holds_secret(_read(home, run_id, CALL_FILE) or "", mask):
        save_problem(home, run_id, _NOT_STORED)


def _holds_secret(json_text: str, mask: Mask) -> bool:
    return mask.line(line := json_text.encode(errors="replace")) != line


def save_problem(home: str, run_id: str, problem: str) -> None:
    """Why the run's call cannot be made again."""
    _write(home, run_id, CALL_FILE, json.dumps({"problem": problem}))


def _as_json(call: Request) -> dict[str, Any]:
    here = os.path.realpath(call.caller.folder if call.caller else ".")
    options = {
        name: value
        for name, value in call.options._asdict().items()
        if value != Options._field_defaults[name]
    }
    env = options.pop("env", {})
    if "phase" in options:
        options.setdefault("workspace", os.environ.get("NESTGUARD_WORKSPACE"))
    start = options["cwd"] = options.get("cwd") and os.path.realpath(options["cwd"])
    for name in ("workspace", "prompt_file"):
        if options.get(name):
            options[name] = os.path.join(start or here, options[name])
    return {
        **{name: getattr(call, name) for name in ("kind", "label", "prompt", "adopted")},
        "argv": list(call.argv),
        "exclusive": call.exclusive,
        "folder": here,
        "options": options,
        "variables": [name for name in env if not name.startswith("NESTGUARD_")],
        "read_prompt": call.read_prompt and call.read_prompt._asdict(),
        "needs_stdin": call.reads_stdin and not call.read_prompt and stdin_is_piped(),
        "map": call.map,
    }


def stdin_is_piped(*, or_empty: bool = False) -> bool:
    with contextlib.suppress(OSError):
        facts = os.fstat(0)
        if stat.S_ISFIFO(facts.st_mode):
            (poll := select.poll()).register(0, select.POLLIN)
            return or_empty or poll.poll(0) != [(0, select.POLLHUP)]
        return stat.S_ISREG(facts.st_mode) and (or_empty or facts.st_size > 0)
    return False


def call_of(home: str, run: Run) -> Request | None:
    """With its secrets fetched again. Raises a UsageError where it cannot be made again."""
    if (text := _read(home, run.id, CALL_FILE)) is None:
        return None
    known = _variables(run, {})

    def value_of(name: str) -> str:
        if name not in known:
            raise UsageError(f"its call used the variable {name}, which is not stored; export it")
        return known[name]

    marked = rf"{_MARK}([^{_MARK}]+){_MARK}"
    saved = json.loads(re.sub(marked, lambda name: json.dumps(value_of(name[1]))[1:-1], text))
    if "problem" in saved:
        raise UsageError(saved["problem"])
    given = saved.pop("options").items()
    options: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in given
    }
    env = {name: value_of(name) for name in saved.pop("variables")}
    return Request(
        kind=Kind(saved.pop("kind")),
        options=Options(**options, env=env or None),
        caller=Caller(saved.pop("folder"), inherited_env()),
        read_prompt=_prompt_of(saved.pop("read_prompt")),
        reads_stdin=saved.pop("needs_stdin"),
        **saved,
    )


def _variables(run: Run, env: Mapping[str, str]) -> dict[str, str]:
    """Those that a continuation can fetch again. It replays a child with its parent's `env`."""
    return {**settings_variables(run.callers_folder, os.environ), **os.environ, **env}


def _prompt_of(saved: Mapping[str, Any] | None) -> Prompt | None:
    if saved is None:
        return None
    parts = tuple(Part(*each) for each in saved["parts"])
    return Prompt(saved["text"], tuple(saved["messages"]), parts)
