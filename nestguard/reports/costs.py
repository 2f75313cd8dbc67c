"""What was spent, grouped one way or several, as a table, JSON or CSV."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nestguard.config.settings import Settings
from nestguard.ledger import spend, totals
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import ALL_TIME, Period, Totals
from nestguard.ledger.usage_readings import Reading
from nestguard.policy.units import MICRO, format_cost, to_usd
from nestguard.reports import periods, terminal
from nestguard.reports.periods import Zone
from nestguard.reports.terminal import Money

GROUPINGS = ("key", "job", "label", "level", "day", "week", "month", "model", "tree")
# For these, a label chooses roots, with all that is below them.
WHOLE_TREES = ("job", "tree")
OTHERS = "(others)"
FIGURES = ("runs", "cost", "on failed", "per start", "tokens in", "tokens out", "cached")
_FORMULA_SIGNS = tuple("=+-@＝＋－＠")


class Costs(NamedTuple):
    by: str
    rows: dict[str, Totals]
    total: Totals

    def breakdown(self) -> Breakdown:
        return Breakdown((self.by,), {(key,): sums for key, sums in self.rows.items()}, self.total)


class Breakdown(NamedTuple):
    """Each row has a key for each grouping."""

    by: tuple[str, ...]
    rows: dict[tuple[str, ...], Totals]
    total: Totals

    @property
    def key_names(self) -> tuple[str, ...]:
        """In JSON and CSV."""
        return self.by if len(self.by) > 1 else ("key",)


class Cap(NamedTuple):
    label: str
    key: str
    amount: int
    spent: int

    @property
    def left(self) -> int:
        return max(0, self.amount - self.spent)

    def __str__(self) -> str:
        name = self.key.removesuffix("_usd") + " cap" + (self.label and f" of {self.label}")
        return f"{name}: {amount(self.left)} left of {amount(self.amount)}"


def gather(
    ledger: Ledger,
    by: str,
    period: Period = ALL_TIME,
    label: str | None = None,
    zone: Zone = None,
    limit: int | None = None,
) -> Costs:
    """Rows past `limit` are summed into one, so that the rows always add up to the total."""
    with totals.snapshot(ledger):
        chosen = "job" if label and by in WHOLE_TREES else "period"
        total = Totals.of(totals.grouped(ledger, chosen, {"": period}, label).values())
        if by == "tree":
            rows = list(totals.of_latest_trees(ledger, period, label, limit).items())
        elif by in periods.KEY_FORMATS:
            used = totals.used_part(ledger, period)
            named = periods.calendar(used, period, by, zone) if used else {}
            rows = sorted(totals.grouped(ledger, "period", named, label).items())[-(limit or 0) :]
        else:
            rows = sorted(totals.grouped(ledger, by, {"": period}, label).items())
            if by != "level":
                rows.sort(key=lambda row: -row[1].cost)
    # A run can use several models, so their rows' runs do not add up to the total's.
    whole = Totals.of(sums for _, sums in rows) if by == "model" else total
    shown = dict(rows[:limit])
    if (rest := whole.without(Totals.of(shown.values()))).runs:
        shown[OTHERS] = Totals.of([rest, shown.get(OTHERS, Totals())])
    return Costs(by, shown, total)


def break_down(
    ledger: Ledger,
    by: tuple[str, ...],
    period: Period,
    label: str | None,
    zone: Zone,
    limit: int | None,
) -> Breakdown:
    if len(by) == 1:
        return gather(ledger, by[0], period, label, zone, limit).breakdown()
    units = [each for each in by if each in periods.KEY_FORMATS]
    others = [each for each in by if each not in units]
    of_roots = any(each in WHOLE_TREES for each in by)
    rows: dict[tuple[str, ...], Totals] = {}
    with totals.snapshot(ledger):
        chosen = "job" if label and of_roots else "period"
        total = Totals.of(totals.grouped(ledger, chosen, {"": period}, label).values())
        for dates, part in _calendar_parts(ledger, units, period, zone):
            for names, sums in _grouped(ledger, others, part, label, of_roots).items():
                keys = dict(zip([*units, *others], [*dates, *names], strict=False))
                rows[tuple(keys[each] for each in by)] = sums
    ordered = sorted(rows.items())
    shown = dict(ordered[:limit])
    if rest := ordered[len(shown) :]:
        shown[(OTHERS,) * len(by)] = Totals.of(sums for _, sums in rest)
    return Breakdown(by, shown, total)


def _calendar_parts(
    ledger: Ledger, units: Sequence[str], period: Period, zone: Zone
) -> Iterator[tuple[tuple[str, ...], Period]]:
    """The period cut by each unit in turn, so that a week is split where a month ends."""
    if not units:
        yield (), period
    elif used := totals.used_part(ledger, period):
        for name, part in periods.calendar(used, period, units[0], zone).items():
            for names, smaller in _calendar_parts(ledger, units[1:], part, zone):
                yield (name, *names), smaller


def _grouped(
    ledger: Ledger, by: Sequence[str], period: Period, label: str | None, of_roots: bool
) -> dict[tuple[str, ...], Totals]:
    if len(by) > 1 or "tree" in by:
        return totals.crossed(ledger, by, period, label, of_roots)
    found = totals.grouped(ledger, by[0] if by else "period", {"": period}, label)
    return {(key,): sums for key, sums in found.items()}


def scope(ledger: Ledger, period: Period, label: str | None, zone: Zone) -> str:
    """The period and the filter, as a sentence."""
    if period != ALL_TIME:
        dates = periods.describe(period, zone)
    elif used := totals.used_part(ledger, period):
        dates = f"all time, {periods.describe((used[0], period[1]), zone)}"
    else:
        dates = "all time"
    chosen = f"Only the label {label}." if label else "All labels."
    return f"Period: {dates} ({periods.zone_name(zone)}). {chosen}"


def scope_as_json(period: Period, label: str | None, zone: Zone) -> dict[str, Any]:
    return {
        "period": {**periods.as_json(period), "timezone": periods.zone_name(zone)},
        "label": label,
    }


def caps(ledger: Ledger, settings: Settings, label: str | None = None) -> list[Cap]:
    stated = spend.calendar_caps(settings, [label] if label else settings.job_names)
    return [
        Cap(name, key, amount, spend.spent_this(ledger, period, name))
        for name, key, period, amount in stated
    ]


def rounded(micro: int) -> int:
    """To cents, unless it is less than one."""
    return round(micro, -4) if micro >= MICRO // 100 else micro


def amount(micro: int, exact: bool = True) -> str:
    """For a sentence. A table takes `Money`."""
    return format_cost(rounded(micro), exact)


def _tokens_in(sums: Totals) -> int:
    return sums.input_tokens + sums.cache_read_tokens + sums.cache_write_tokens


def _cache_share(sums: Totals) -> float | None:
    return sums.cache_read_tokens / _tokens_in(sums) if _tokens_in(sums) else None


def _per_start(sums: Totals) -> int | None:
    return round(sums.start_cost / sums.starts) if sums.starts else None


def figures(sums: Totals) -> list[object]:
    """One for each of FIGURES."""
    share, start = _cache_share(sums), _per_start(sums)
    return [
        f"{sums.runs:,}",
        Money(sums.cost, not sums.inexact_runs),
        Money(sums.failed_cost) if sums.failed_cost else "-",
        "-" if start is None else Money(start),
        _short(_tokens_in(sums)),
        _short(sums.output_tokens),
        "-" if share is None else f"{share:.0%}",
    ]


def _short(count: int) -> str:
    for size, sign in ((10**9, "G"), (10**6, "M")):
        if count >= size:
            return f"{count / size:,.1f}{sign}"
    return f"{count:,}"


def _record(sums: Totals) -> dict[str, Any]:
    start = _per_start(sums)
    return {
        "runs": sums.runs,
        "cost_usd": to_usd(sums.cost),
        "exact": not sums.inexact_runs,
        "failed_runs": sums.failed_runs,
        "failed_usd": to_usd(sums.failed_cost),
        "start_usd": None if start is None else to_usd(start),
        **{name: count for name, count in sums._asdict().items() if name.endswith("_tokens")},
        "cache_share": _cache_share(sums),
    }


def as_json(costs: Breakdown, limits: Sequence[Cap]) -> dict[str, Any]:
    return {
        "total_usd": to_usd(costs.total.cost),
        "exact": not costs.total.inexact_runs,
        "by": costs.by if len(costs.by) > 1 else costs.by[0],
        "rows": [
            {**dict(zip(costs.key_names, keys, strict=True)), **_record(sums)}
            for keys, sums in costs.rows.items()
        ],
        "caps": [
            {
                "label": cap.label or None,
                "key": cap.key,
                "cap_usd": to_usd(cap.amount),
                "spent_usd": to_usd(cap.spent),
                "left_usd": to_usd(cap.left),
            }
            for cap in limits
        ],
    }


def reading_as_json(reading: Reading) -> dict[str, Any]:
    return {
        "window": reading.window,
        "used_percent": reading.percent,
        "resets_at": periods.iso_time(reading.resets_at),
        "read_at": periods.iso_time(reading.read_at),
        "expired": reading.is_expired,
    }


def _csv_cell(key: str) -> str:
    cell = terminal.safe(key)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_SIGNS) else cell


def print_csv(costs: Breakdown) -> None:
    # Excel reads UTF-8 only after a byte order mark, which other tools take for part of a name.
    if any(not key.isascii() for keys in costs.rows for key in keys):
        sys.stdout.write("\ufeff")
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*costs.key_names, *_record(Totals())])
    for keys, sums in costs.rows.items():
        writer.writerow([*map(_csv_cell, keys), *_record(sums).values()])


def print_table(ledger: Ledger, costs: Breakdown, zone: Zone) -> None:
    names = ["label@level" if each == "key" else each for each in costs.by]
    heads: list[list[object]] = [[*keys] for keys in costs.rows]
    if "tree" in costs.by:
        trees = [keys[costs.by.index("tree")] for keys in costs.rows]
        created = totals.creation_times(ledger, trees)
        names.append("created")
        for head, tree in zip(heads, trees, strict=True):
            head.append(periods.time_cell(created[tree], zone) if tree in created else "")
    rows: list[Sequence[object]] = [
        [*head, *figures(sums)] for head, sums in zip(heads, costs.rows.values(), strict=True)
    ]
    rows.append(terminal.bold(("total", *("" for _ in names[1:]), *figures(costs.total))))
    optional, kept = ("runs", *FIGURES[2:]), ("runs", "cost", "created", *periods.KEY_FORMATS)
    terminal.print_table([*names, *FIGURES], rows, right=FIGURES, optional=optional, keep=kept)
