import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from nestguard.claude.log_format import latest_phase
from nestguard.policy.runs import Kind, Run
from nestguard.reports import subjects

LONG = "You are a careful editor. Read the style guide first, and then "


def writer(number):
    return Run(str(number), Kind.CLAUDE, "writer", 2, 0, "/", task="writer", pid=1)


def shown(texts, room=30):
    listed = [writer(number) for number in range(len(texts))]
    by_id = {run.id: text for run, text in zip(listed, texts, strict=True)}
    return list(subjects.told_apart(listed, by_id, room).values())


def test_texts_with_one_beginning_show_where_they_differ():
    first, second, other = shown([f"{LONG}edit chapter 1.", f"{LONG}edit chapter 2.", "Index"])
    assert (first, second, other) == ("You are a…chapter 1.", first[:-2] + "2.", "Index")


def test_texts_that_differ_in_two_places_are_all_told_apart():
    texts = [f"{LONG}{book}. {LONG}{part}" for book in ("Emma", "吾輩は猫") for part in "12"]
    assert len(set(shown([*texts, LONG, texts[0]]))) == 5


@given(st.lists(st.text("a 猫/", max_size=60), max_size=6), st.integers(12, 40))
def test_each_text_fits_its_room(texts, room):
    assert all(cell_len(text) <= room for text in shown(texts, room))


@pytest.mark.parametrize("shift", range(7))
def test_a_prompt_is_read_wherever_it_is_cut_off(tmp_path, monkeypatch, shift):
    monkeypatch.setattr(subjects, "MAX_BYTES", 100 + shift)
    (tmp_path / "runs/0").mkdir(parents=True)
    record = {"at": 1, "kind": "prompt", "data": 'Say\n"猫"' + "\x01猫" * 100}
    line = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    (tmp_path / "runs/0/log.jsonl").write_text(line, "utf-8")
    found = subjects.Subjects(str(tmp_path)).of([writer(0), writer(1)])
    assert found["0"].startswith('Say "猫" 猫') and found["1"] == ""


def calls(ident, tool="Bash", **more):
    block = {"type": "tool_use", "id": ident, "name": tool, "input": {"command": ident}}
    return {"type": "assistant", "message": {"id": "m", "content": [block]}, **more}


def returns(ident):
    return {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": ident}]}}


RETRY = {"type": "system", "subtype": "api_retry", "error": "overloaded", "error_status": 529}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], None),
        ([{"type": "system", "subtype": "init"}], ("model", "", 0)),
        ([RETRY, calls("a"), calls("b")], ("tool", "Bash: a", 2)),
        ([calls("a"), calls("b"), returns("a"), {"type": "tool_progress"}], ("tool", "Bash: b", 2)),
        ([calls("a"), returns("a")], ("model", "", 1)),
        ([calls("a"), returns("a"), RETRY], ("retry", "overloaded (529)", 2)),
        ([calls("a", "Agent"), calls("b", parent_tool_use_id="a")], ("subagents", "", 0)),
        ([calls("a"), {"type": "result"}], ("idle", "", 1)),
    ],
)
def test_the_end_of_a_log_says_where_the_main_thread_is(events, expected):
    assert latest_phase(reversed(list(enumerate(events)))) == expected
