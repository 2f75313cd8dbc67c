"""The library's typed side: models for answers, progress events, and arguments of a wrong type."""

import asyncio
import datetime
import threading
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from helpers import call, ledger_runs, processes, wait_for
from pydantic import BaseModel, Field, RootModel, field_validator

from nestguard import (
    Board,
    Brief,
    Refusal,
    Workspace,
    continue_run,
    events,
    run_child,
    run_child_async,
    run_children,
    tree,
)
from nestguard.testing import bash, delegate, say, stall, tool


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Visit(BaseModel, strict=True):
    """Each field has a schema that Claude Code would refuse as pydantic writes it."""

    day: datetime.date = Field(json_schema_extra={"x-unit": "day"})
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    discriminator: tuple[int, str]
    earlier: list["Visit"] = []


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0, "must be even"
        return n


def answer(**fields):
    return tool("StructuredOutput", **fields)


def test_a_model_class_gives_an_instance(offline):
    fields = {"day": "2026-03-04", "pet": {"kind": "dog"}, "discriminator": [1, "a"]}
    prompt = offline.api.script("a", answer(day=3), answer(**fields, earlier=[fields]))
    visit = run_child("a", prompt, allowed_tools=[], json_schema=Visit).structured_output
    assert (visit.earlier[0].day, visit.pet) == (datetime.date(2026, 3, 4), Dog(kind="dog"))
    assert visit.discriminator == (1, "a")
    assert run_child("b", "hi", allowed_tools=[], json_schema=Visit).continue_command
    offered = {each["name"]: each for each in offline.api.requests[0].body["tools"]}
    assert offered["StructuredOutput"]["input_schema"]["type"] == "object"


def test_an_answer_that_a_validator_rejects_fails_the_run_and_can_be_retried(offline):
    prompt = offline.api.script("a", lambda r: answer(n=2 if "must be even" in r.prompt else 1))
    once = run_child("a", prompt, allowed_tools=[], json_schema=Even)
    assert (once.exit_code, once.structured_output) == (1, None)
    assert "not a valid Even: n: Assertion failed, must be even" in once.verdict
    assert (once.raw["structured_output"], ledger_runs(offline)[0].is_ok) == ({"n": 1}, False)
    assert once.continue_command is None
    with pytest.raises(Refusal, match="only your program has the validators of Even"):
        continue_run("a")
    twice = run_child("a", prompt, allowed_tools=[], json_schema=Even, attempts=2)
    assert (twice.ok, twice.attempt, twice.structured_output) == (True, 2, Even(n=2))


def test_a_resumed_map_keeps_only_the_answers_that_the_model_class_takes(offline):
    numbers = iter([2, 3, 4])
    prompt = offline.api.script("a", lambda _: answer(n=next(numbers))) + " {}"
    options = {"allowed_tools": [], "jobs": 1, "workspace": "ws", "resume": True}
    assert run_children("a", prompt, ["y", "z"], **options, json_schema={"type": "object"}).ok
    batch = run_children("a", prompt, ["y", "z"], **options, json_schema=Even).raise_for_status()
    assert [(each.action, each.structured_output) for each in batch] == [
        ("kept", Even(n=2)),
        ("restarted", Even(n=4)),
    ]


def test_events_cover_the_whole_branch_in_order(offline):
    leaf = offline.api.script("leaf", say("leaf is done"))
    command = call("refused", "hi", tools="WebFetch")
    middle = offline.api.script("middle", bash(f"{call('leaf', leaf)}; {command}"), say("done"))
    top = offline.api.script("top", delegate("middle", middle, "Bash"), say("all fine"))
    seen, threads = [], set()

    def on_event(event):
        seen.append(event)
        threads.add(threading.current_thread())
        if len(seen) == 1:  # Another tree's events are not this one's.
            run_child("stranger", "hi")

    result = run_child("top", top, allowed_tools=["Bash"], on_event=on_event)
    shown = events.RunStarted | events.ToolCalled | events.RunEnded
    steps = [(each.label, type(each).__name__) for each in seen if isinstance(each, shown)]
    assert steps == [
        *[("top", "RunStarted"), ("top", "ToolCalled")],
        *[("middle", "RunStarted"), ("middle", "ToolCalled")],
        *[("leaf", "RunStarted"), ("leaf", "RunEnded"), ("refused", "RunEnded")],
        *[("middle", "RunEnded"), ("top", "RunEnded")],
    ]
    texts = [(each.level, each.text) for each in seen if isinstance(each, events.TextWritten)]
    assert texts[0] == (3, "leaf is done") and (1, "all fine") in texts
    costs = {each.run_id: each.cost_usd for each in seen if isinstance(each, events.CostChanged)}
    assert sum(costs.values()) == pytest.approx(result.subtree_cost_usd)
    assert (seen[-1].verdict, seen[-1].outcome) == (result.verdict, result.outcome)
    assert threads == {threading.current_thread()}


def test_events_come_from_blocks_maps_attempts_and_continuations(offline):
    of_block, of_map, of_continuation = [], [], []
    with tree("block", check=False, on_event=of_block.append):
        run_children("m", "Do {}", ["a", "b/c d"], allowed_tools=[], on_event=of_map.append)

    def ended(seen):
        return sorted(each.item or each.label for each in seen if type(each) is events.RunEnded)

    assert (ended(of_block), ended(of_map)) == (["a", "b/c d", "block", "m"], ["a", "b/c d", "m"])
    assert "m@L1: b/c d " in offline.nestguard("tree").stdout
    of_series = []
    options = {"allowed_tools": [], "verify": "test -f signed", "attempts": 2}
    result = run_child("s", "hi", **options, on_event=of_series.append)
    assert (ended(of_series), of_series[-1].run_id) == (["s"] * 3, result.run_id)
    Path("signed").touch()
    result = continue_run("s", on_event=of_continuation.append)
    assert (of_continuation[-1].run_id, of_continuation[-1].outcome) == (result.run_id, "ok")


@pytest.mark.parametrize("way", ["call", "async", "block"])
def test_an_error_in_the_callback_stops_the_branch_and_is_raised(offline, way):
    prompt = offline.api.script("a", bash("true"), stall())

    def fail(event):
        if isinstance(event, events.ToolCalled):
            raise KeyError(event.arguments["command"])

    async def fail_later(event):
        await asyncio.sleep(0)
        fail(event)

    with pytest.raises(KeyError, match="true"):
        if way == "call":
            run_child("a", prompt, allowed_tools=["Bash"], on_event=fail)
        elif way == "async":
            asyncio.run(run_child_async("a", prompt, allowed_tools=["Bash"], on_event=fail_later))
        else:
            with tree("block", on_event=fail):
                run_child("a", prompt, allowed_tools=["Bash"])
    assert {each.verdict.reason for each in ledger_runs(offline)} == {"stopped by KeyError"}
    wait_for(lambda: not processes(offline))


async def an_async_function(event):
    pass


def test_a_wrong_type_is_named_and_nothing_is_recorded(offline):
    def child(**options):
        return lambda: run_child("a", "hi", **options)

    wrong = {
        "label takes a string, not NoneType": lambda: run_child(None, "hi"),
        "prompt takes a string or a Brief, not PosixPath": lambda: run_child("a", Path("p.md")),
        "prompt takes a string or a Brief, not list": lambda: run_child("a", ["hi"]),
        "Brief's scope takes a string, not list": lambda: run_child("a", Brief("a", [], *"cde")),
        "allowed_tools takes a string or a list, not bool": child(allowed_tools=True),
        "allowed_tools takes a string or a list, not dict": child(allowed_tools={"Read": False}),
        "allowed_tools[1] takes a string, not int": child(allowed_tools=["Read", 1]),
        "sandbox takes True or False, not str": child(sandbox="false"),
        "timeout takes a number or a string, not timedelta": child(timeout=datetime.timedelta(1)),
        "max_runs takes a number or a string, not bool": child(max_runs=True),
        "env['N'] takes a string, not int": child(env={"N": 1}),
        "verify takes a string or a path or a list, not function": child(verify=child),
        "claude_args takes a list, not str": child(claude_args="--max-turns 3"),
        "claude_args[1] takes a string or a path, not int": child(claude_args=["--max-turns", 3]),
        "a dict or a pydantic model class, not Even": child(json_schema=Even(n=2)),
        "takes a pydantic model, and dict is not one": child(json_schema=dict),
        "is not a JSON object; make it a field": child(json_schema=RootModel[list[int]]),
        "on_event takes a function, not list": child(on_event=[]),
        "async function only in": child(on_event=an_async_function),
        "did you mean 'allowed_tools'?": child(allowedTools=["Read"]),
        "items takes a list, not PosixPath": lambda: run_children("a", "{}", Path("items.txt")),
        "items takes a list, not str": lambda: run_children("a", "{}", "abc"),
        "run takes a string, not Result": lambda: continue_run(run_child("a", dry_run=True)),
        "check takes True or False, not str": lambda: tree("a", check="no"),
        "text takes a string, not bytes": lambda: Workspace("ws").put("a", b"x"),
        "text takes a string, not int": lambda: Board().add("a", 5),
        "text takes a string, not NoneType": lambda: Board().note(None),
        "id takes a string or a number or a path, not NoneType": lambda: Board().add(["a", None]),
        "task takes a string or a list, not bytes": lambda: Board().add(b"ab"),
        "name takes a string or a number or a path, not list": lambda: Board(["a"]),
        "result takes a Result, not str": lambda: tree("a").resolve("a", "handled"),
        "and BaseModel is not one": child(json_schema=BaseModel),
    }
    for words, mistake in wrong.items():
        with pytest.raises(TypeError) as raised:
            mistake()
        assert words in str(raised.value)
    assert ledger_runs(offline) == []


def test_other_numbers_and_collections_pass(offline):
    tools = (name for name in ("Read", "Grep"))
    options = {"max_budget_usd": Decimal("0.5"), "protect": {Path("tests")}, "sandbox": None}
    plan = run_child("a", "hi", allowed_tools=tools, dry_run=True, **options).plan
    assert (plan["cap_usd"], plan["tools"]) == (0.5, ["Grep", "Read"])
