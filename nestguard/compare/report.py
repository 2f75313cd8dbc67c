"""An analysis as tables and sentences."""

from collections.abc import Callable

from nestguard.compare.analysis import MEASURES, NAMES, Json
from nestguard.policy.units import format_seconds, format_usd, to_micro
from nestguard.reports.terminal import Styled, print_line, print_table

UNKNOWN = "-"


def dollars(amount: float) -> str:
    return format_usd(to_micro(amount))


def _count(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0")


# The header, the measure, its statistic, and how to write it.
_COLUMNS: list[tuple[str, str, str, Callable[[float], str]]] = [
    ("mean time", "seconds", "mean", format_seconds),
    ("median", "seconds", "median", format_seconds),
    ("p90", "seconds", "p90", format_seconds),
    ("mean cost", "cost_usd", "mean", dollars),
    ("total", "cost_usd", "total", dollars),
    ("mean calls", "calls", "mean", _count),
    ("mean tokens", "tokens", "mean", _count),
]


def show(analysis: Json) -> None:
    for note in analysis["notes"]:
        print_line(Styled(note, "yellow"))
    _variants(analysis["variants"])
    if analysis["model_graded"] or analysis["grading_cost_usd"]:
        print_line()
        print_line(
            f"{analysis['model_graded']} of {analysis['trials']} trials were model-graded. "
            f"That cost {dollars(analysis['grading_cost_usd'])}, which is in no figure here."
        )
    for pair in analysis["comparisons"]:
        _pair(pair)
    if analysis["comparisons"]:
        _flips(analysis["flip_details"])
    print_line()
    for pair in analysis["comparisons"]:
        print_line(Styled(pair["conclusion"], "bold"))


def _heading(text: str) -> None:
    print_line()
    print_line(Styled(text, "bold"))


def _variants(variants: Json) -> None:
    _heading("Pass rates")
    headers = ["variant", "passed", "rate", "95% interval"]
    rows = [
        [
            name,
            f"{each['passed']}/{each['trials']}",
            f"{each['pass_rate']:.1%}",
            "{:.1%} to {:.1%}".format(*each["pass_rate_ci95"]),
        ]
        for name, each in variants.items()
    ]
    print_table(headers, rows, right=headers[1:])

    _heading("Time and cost of a trial")
    columns = [column for column in _COLUMNS if any(v[column[1]] for v in variants.values())]
    figures = [header for header, *_ in columns]
    rows = [
        [name, *(write(each[m][key]) if each[m] else UNKNOWN for _, m, key, write in columns)]
        for name, each in variants.items()
    ]
    print_table(["variant", *figures], rows, right=figures, optional=["p90", *figures[4:]])


def _ratio(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _pair(pair: Json) -> None:
    if not pair["tasks"]:
        return
    _heading(f"{pair['first']} / {pair['other']}, task by task")
    measures = [measure for measure in MEASURES if pair[measure]]
    headers = [MEASURES[measure] for measure in measures]
    rows = [
        [task, *(_ratio(pair[measure]["ratios"].get(task)) for measure in measures)]
        for task in pair["seconds"]["ratios"]
    ]
    print_table(["task", *headers], rows, right=headers)
    print_line()
    headers = ["median ratio", "higher", "lower", "ties", "sign test p"]
    rows = []
    for measure in ("passed", *measures):
        test = pair[measure]["sign_test"]
        median = "" if measure == "passed" else _ratio(pair[measure]["median_ratio"])
        counts = (test["higher"], test["lower"], test["ties"])
        rows.append([NAMES[measure], median, *counts, f"{test['p_value']:.3g}"])
    print_table(["measure", *headers], rows, right=headers)


def _flips(flips: Json) -> None:
    if not flips:
        _heading("No task flipped")
        return
    _heading("Flips")
    for task, sides in flips.items():
        counts = (f"{name} {side['passed']}/{side['trials']}" for name, side in sides.items())
        print_line(f"{task}: {', '.join(counts)}")
        for name, side in sides.items():
            for run in side["runs"]:
                word = Styled("passed", "green") if run["passed"] else Styled("failed", "red")
                where = (
                    f"nestguard logs {run['run_id']}" if run["run_id"] else f"line {run['line']}"
                )
                why = f": {run['failure']}" if run["failure"] else ""
                print_line(f"  {name}, repeat {run['repeat']} ", word, f" ({where}){why}")
