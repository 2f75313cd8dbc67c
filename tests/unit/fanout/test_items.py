"""Item files as people and spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nestguard.fanout import items, template
from nestguard.policy.outcomes import UsageError

PROMPT = "{file}: {title}"
CLEAN = ["a.md: One, two", "b.md: 第二章"]
AWKWARD = st.text("ab '\"$`\\;(){}*\n#-", min_size=1, max_size=12)


def prompts(path, content, prompt=PROMPT):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    wanted = template.columns_in(prompt)
    found = items.collect(items.read(str(path), wanted), wanted, [], [])
    return [template.fill_text(prompt, item.values) for item in found]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("i.csv", 'file,title\na.md,"One, two"\nb.md,第二章\n'),
        ("i.CSV", '\ufeffFile , TITLE\r\n\r\na.md, "One, two"\r\n,\r\nb.md,第二章'),
        ("i.csv", "sep=;\rfile;title;;\ra.md;One, two;;\rb.md;第二章\r"),
        ("i.csv", 'Chapters, spring\n\nfile,title\na.md,"One, two"\nfile,title\nb.md,第二章\n'),
        ("i", '[\n{"file": "a.md", "title": "One, two"},\n{"file": "b.md", "title": "第二章"}]'),
        ("i.jsonl", '[{"file":"a.md","title":"One, two"},{"file":"b.md","title":"第二章"}]'),
        ("i.txt", "file\ttitle\na.md\tOne, two\nb.md\t第二章\n"),
        (
            "i.jsonl",
            '\ufeff{"File": "a.md", "title": "One, two"}\r\n\r\n'
            '{"title": "第二章", "file": "b.md"}',
        ),
        ("i", '{"file": "a.md", "title": "One, two", "n": 1}\n{"file": "b.md", "title": "第二章"}'),
    ],
)
def test_each_way_of_saving_gives_the_clean_result(tmp_path, name, content):
    assert prompts(tmp_path / name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "prompt", "words"),
    [
        ("i.csv", "file,title\na,b".encode("utf-16-le"), PROMPT, "save it as UTF-8"),
        ("i.csv", "File,\nn,file\n1,a", "{file}", "line 1 ('File,') and line 2 ('n,file')"),
        ("i", '[\n"a",\n"b",\n]', "{}", "not a JSON array"),
        ("i.csv", "file,title\na,第二章".encode("cp932"), PROMPT, "save it as UTF-8"),
        ("i.csv", "file,title\na.md,One, two", PROMPT, "line 2 has more cells"),
        ("i.csv", 'file,title\na.md,"One\nb.md,Two\n', PROMPT, "line 2 opens a quote"),
        ("i.csv", "file,title\na.md,One\nTotal", PROMPT, "item 2 has no title"),
        ("i", '```json\n["a"]\n```', "{}", "Markdown fence"),
        ("i.txt", "name\nid\nmail", "{id}", "could be a header or an item"),
        ("i.csv", "file,title\n", PROMPT, "holds no items"),
        ("i.csv", "file,File\na,b", PROMPT, "two columns named file"),
        ("i.csv", "a.md,One\nb.md,Two", PROMPT, "no column is named {file}"),
        ("i.csv", "a.md\nb.md", "{}", "--format lines"),
        ("i.jsonl", '{"file": "a", "title": "b"}\n{"file": "c"}', PROMPT, "item 2 has no title"),
        ("i.json", '{\n"file": "a"\n}', PROMPT, "line 1 is not JSON"),
    ],
)
def test_an_ambiguous_file_gets_a_message(tmp_path, name, content, prompt, words):
    with pytest.raises(UsageError) as wrong:
        prompts(tmp_path / name, content, prompt)
    assert words in str(wrong.value)


def test_lines_that_start_with_a_bracket_stay_lines(tmp_path):
    assert prompts(tmp_path / "i", "[draft] a\n[1] b", "{}") == ["[draft] a", "[1] b"]


def test_a_mistyped_column_gets_a_notice():
    notices = []
    rows = [{"file": name, "title": "t"} for name in ("A", "a", "a/b", "a_b", "A")]
    items.collect(rows, ["file", "titel"], [], notices)
    assert "the nearest is {title}" in notices[0] and "1 repeated" in notices[1]


def test_similar_items_get_different_names():
    rows = [{"file": name, "title": "t"} for name in ("A", "a", "a/b", "a_b", "A")]
    found = items.collect(rows, ["file"], [], [])
    assert len({item.name.casefold() for item in found}) == 4


@given(st.lists(st.tuples(AWKWARD, AWKWARD), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path, rows, separator):
    rows = [(f"{n}{a}x", f"x{b}x") for n, (a, b) in enumerate(rows)]
    saved = io.StringIO()
    csv.writer(saved, delimiter=separator).writerows([("file", "title"), *rows])
    assert prompts(tmp_path / "i.csv", saved.getvalue()) == [f"{a}: {b}" for a, b in rows]


def test_a_name_leaves_out_the_password_of_a_url():
    urls = [f"postgres://app:hunter{number}@db/x" for number in (1, 2)]
    first, second = items.collect(urls, [""], [], [])
    assert (first.title, first.values[""]) == ("postgres://app@db/x", urls[0])
    assert first.name != second.name and "hunter" not in first.name + second.name
