"""The public functions."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from nestguard.policy.outcomes import Outcome
from nestguard.policy.runs import Kind
from nestguard.supervisor import engine
from nestguard.supervisor.request import Options, Request
from nestguard.supervisor.result import Result, RunFailed

__all__ = ["Outcome", "Result", "RunFailed", "run_child"]


def run_child(
    label: str,
    prompt: str | None = None,
    *,
    json_schema: Mapping[str, Any] | None = None,
    claude_args: Sequence[str] = (),
    **options: Unpack[Options],
) -> Result:
    """Run `claude -p` under every guard, and return once it and all below it have ended.

    A refusal or a failure is a Result too; `raise_for_status()` turns it into an exception.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"run_child() got an unexpected keyword argument {min(unknown)!r}")
    schema = [] if json_schema is None else ["--json-schema", json.dumps(json_schema)]
    return engine.run(Request(Kind.CLAUDE, label, ["-p", *schema, *claude_args], options, prompt))
