"""The items of a map: from a list, or from a file of lines, CSV, JSON Lines or a JSON array."""

import csv
import difflib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from nestguard import supervisor
from nestguard.config import text
from nestguard.fanout.template import column
from nestguard.policy.outcomes import UsageError, one_line
from nestguard.policy.units import MAX_NAME_BYTES, digest, file_name

MAX_ITEMS = 100_000
FORMATS = ("lines", "csv", "jsonl", "json")
_FORMAT_OF_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
# Lines such as `[draft] Budgets` are not an array.
_ARRAY_START = re.compile(r'\[\s*($|["{])|\[[\d\s,]*\]$')
_SEPARATORS = ",;\t|"
# Spreadsheets often have a title above the header.
_HEADER_WITHIN = 20

Source = str | Mapping[str, object]


class Item(NamedTuple):
    # Unique, and safe as a file name. The title is the same value as the user wrote it.
    name: str
    title: str
    values: Mapping[str, str]
    # Where it stands in the list that was given, from 0. A repeated item has several places.
    positions: list[int]


def read(
    path: str, wanted: Sequence[str], form: str | None = None, encoding: str = text.UTF_8
) -> Iterator[Source]:
    """`wanted` is what the templates have in braces. The path "-" is stdin."""
    name = "stdin" if path == "-" else path
    sources = _sources(text.lines(path, encoding), name, wanted, form)
    # An export that failed must not look like a finished job.
    if (first := next(sources, None)) is None:
        raise UsageError(f"{name} holds no items; check what wrote it")
    return itertools.chain([first], sources)


def _sources(
    rest: Iterator[str], name: str, wanted: Sequence[str], form: str | None
) -> Iterator[Source]:
    head = list(itertools.islice(rest, _HEADER_WITHIN))
    lines = itertools.chain(head, rest)
    named = [each for each in wanted if each]
    first = next((line.strip() for line in head if line.strip()), "")
    suffix = os.path.splitext(name)[1].lower()
    form = form or _FORMAT_OF_SUFFIX.get(suffix)
    if form != "lines" and first.startswith("```"):
        raise UsageError(f"{name} starts with a Markdown fence; remove the lines with ```")
    if form in (None, "jsonl") and _ARRAY_START.match(first):
        form = "json"
    if form is None and (re.match(r'\{\s*($|")', first) or suffix == ".json"):
        form = "jsonl"
    if form == "json":
        return _array(text.whole(lines, name), name)
    if form == "jsonl":
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        return (text.json_object(line, f"{name}, line {number}") for number, line in numbered)
    header = None if form == "lines" else _find_header(head, named, name)
    row = head[header[0]].strip() if header else ""
    if header and form is None and row != first and column(row) in named:
        raise UsageError(
            f"{name}, line {header[0] + 1}: {row!r} could be a header or an item; "
            "add --format csv or --format lines"
        )
    if form == "csv" or header:
        return _rows(lines, header or _first_row(head, named, name), name)
    return (line.strip() for line in lines if line.strip())


def _array(content: str, name: str) -> Iterator[Source]:
    fix = "correct it, or use --format lines if each line is an item"
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not a JSON array ({error}); {fix}") from None
    if not isinstance(found, list):
        raise UsageError(f"{name} is not a JSON array; {fix}")
    return (each if isinstance(each, dict) else _as_text(each) for each in found)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _named(cells: Iterable[str]) -> list[str]:
    return [column(cell) for cell in cells if cell.strip()]


def _find_header(head: Sequence[str], named: Sequence[str], name: str) -> tuple[int, str] | None:
    """The first line that has the most of the wanted columns, and its separator."""

    def fit(at: int, separator: str) -> tuple[int, int]:
        cells = _named(_cells(head[at], separator))
        return len(set(cells) & set(named)), len(cells)

    rows = [(at, max(_SEPARATORS, key=partial(fit, at))) for at in range(len(head))]
    if not (most := max((fit(*row)[0] for row in rows), default=0)):
        return None
    first, *later = (row for row in rows if fit(*row)[0] == most)
    # A title can be a column's name, but is narrower than the header below it.
    if wider := next((row for row in later if fit(*row) > fit(*first)), None):
        both = (f"line {at + 1} ({head[at].strip()[:60]!r})" for at, _ in (first, wider))
        raise UsageError(
            f"{name} has two possible header rows, {' and '.join(both)}; "
            "remove the title above the header, or name every column"
        )
    return first


def _first_row(head: Sequence[str], named: Sequence[str], name: str) -> tuple[int, str]:
    """Without a column to look for, nothing shows whether the first row is a header or an item."""
    first = next((line.strip() for line in head if re.sub(r"[\s,;|]|^sep=", "", line)), None)
    if first is None:
        return len(head), ","
    uses = f"no column is named {{{named[0]}}}" if named else "the prompt names no column"
    raise UsageError(
        f"{name} starts with {first[:80]!r}, and {uses}; write {{COLUMN}} with a name from "
        "the header row, or use --format lines if it has none"
    )


def _rows(lines: Iterable[str], header: tuple[int, str], name: str) -> Iterator[Source]:
    skipped, separator = header
    reader = csv.reader(
        itertools.islice(lines, skipped, None), delimiter=separator, skipinitialspace=True
    )
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_TEXT_BYTES))
    names = [cell.strip() for cell in next(reader, [])]
    titled = _named(names)
    if twice := next((each for each in titled if titled.count(each) > 1), None):
        raise UsageError(f"{name} has two columns named {twice}; rename one")
    width = max((at for at, each in enumerate(names, 1) if each), default=0)
    previous = reader.line_num
    for row in reader:
        cells = [cell.strip() for cell in row]
        place, spans = f"{name}, line {skipped + previous + 1}", reader.line_num - previous > 1
        previous = reader.line_num
        if any(cells[max(width, len(names)) :]):
            raise UsageError(
                f"{place} has more cells than the header; quote those with {separator!r}"
            )
        if spans and (len(cells) < width or row[-1].endswith("\n")):
            raise UsageError(f"{place} opens a quote that is never closed; close or double it")
        if any(cells) and _named(cells) != titled:
            yield {key: cell for key, cell in zip(names, cells, strict=False) if key}


def _as_text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def values_of(source: Source) -> dict[str, str]:
    if not isinstance(source, Mapping):
        return {"": _as_text(source)}
    values = {column(str(key)): _as_text(value) for key, value in source.items()}
    return {
        **values,
        "": next(iter(values.values())) if len(values) == 1 else _as_text(dict(source)),
    }


def collect(
    sources: Iterable[Source], wanted: Sequence[str], others: Sequence[str], notices: list[str]
) -> list[Item]:
    """All items, each once and with a name of its own.

    `wanted` is what the prompt has in braces, and `others` what the other templates have.
    """
    every = [values_of(source) for source in itertools.islice(sources, MAX_ITEMS + 1)]
    if len(every) > MAX_ITEMS:
        raise UsageError(f"a map has at most {MAX_ITEMS:,} items; split the list")
    known = dict.fromkeys(key for values in every for key in values)
    used = [each for each in wanted if each in known]
    if every and not used:
        choices = ", ".join(f"{{{each}}}" for each in known)
        raise UsageError(f"the prompt does not use the item; put one of these in it: {choices}")
    needed = [*used, *(each for each in others if each in known)]
    notices += _unfilled([*wanted, *others], list(known))
    for key in used:
        if blank := [n for n, values in enumerate(every, 1) if values.get(key) == ""]:
            notices.append(
                f"{{{key}}} is empty in {len(blank)} of the items, first in item {blank[0]}"
            )
    naming = next((key for key in ("name", "id", *filter(None, used)) if key in known), "")
    items: dict[str, Item] = {}
    positions: dict[tuple[str, ...], list[int]] = {}
    for number, values in enumerate(every, 1):
        if missing := next((each for each in needed if each not in values), None):
            raise UsageError(f"item {number} has no {missing}; add it, or remove the item")
        if not any(values[each].strip() for each in used) or "\0" in "".join(values.values()):
            raise UsageError(f"item {number} is empty, or holds a NUL character; fix or remove it")
        if (identity := tuple(values.get(key, "") for key in known)) not in positions:
            positions[identity] = []
            # Names reach the ledger, reports and notifications.
            shown = supervisor.without_url_passwords(values.get(naming, ""))
            name = file_name(shown)
            # macOS does not tell letter cases apart.
            name = f"{name}-{digest(identity)}" if name.casefold() in items else name
            title = one_line(shown, MAX_NAME_BYTES)
            items[name.casefold()] = Item(name, title, values, positions[identity])
        positions[identity].append(number - 1)
    if repeats := len(every) - len(items):
        notices.append(f"{repeats} repeated items run only once")
    return list(items.values())


def _unfilled(wanted: Sequence[str], known: Sequence[str]) -> Iterator[str]:
    """Braces that look as if they were meant for a column."""
    if columns := [name for name in known if name]:
        for name in wanted:
            if name not in known and re.fullmatch(r"[^:=;,|\\]*\w[^:=;,|\\]*", name):
                (near,) = difflib.get_close_matches(name, columns, 1, 0)
                yield f"{{{name}}} is not a column, so it stays as it is; the nearest is {{{near}}}"
