"""From results to the report's figures, in the form that `--json` prints.

Importing this without SciPy says how to install it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from nestguard.compare.results import Row
from nestguard.policy.outcomes import UsageError, some_of

try:
    import numpy
    from scipy.stats import binomtest  # type: ignore[import-untyped,unused-ignore]
except ImportError:
    raise UsageError(
        "compare needs the compare extra (SciPy); "
        "in nestguard's clone, run `pip install '.[compare]'` or `uv tool install '.[compare]'`"
    ) from None

ALPHA = 0.05
# A sign test on fewer tasks than this cannot reach ALPHA.
FEWEST_TASKS = math.floor(1 - math.log2(ALPHA)) + 1
MEASURES = {"seconds": "time", "cost_usd": "cost", "calls": "calls", "tokens": "tokens"}
NAMES = {"passed": "pass rate", **MEASURES}
MAX_VARIANTS = 100

Json = dict[str, Any]
ByTask = Mapping[str, Sequence[Row]]


def analyse(rows: Sequence[Row], first: str | None = None) -> Json:
    """`first` is the variant to set over each other one; by default, that of the first row."""
    table: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        table.setdefault(row.variant, {}).setdefault(row.task, []).append(row)
    if len(table) > MAX_VARIANTS:
        raise UsageError(f"the results have over {MAX_VARIANTS} variants; compare fewer at once")
    first = rows[0].variant if first is None else first
    if first not in table:
        raise UsageError(f"--first: no results are for {first!r}; choose from {list(table)}")
    table = {first: table[first], **table}
    tasks = list(dict.fromkeys(row.task for row in rows))
    variants = {name: _variant(by_task) for name, by_task in table.items()}
    flipped = dict(_flips(tasks, table))
    return {
        "tasks": len(tasks),
        "trials": len(rows),
        "variants": variants,
        "comparisons": [_pair(first, other, table, variants) for other in list(table)[1:]],
        "flips": list(flipped),
        "flip_details": flipped,
        "model_graded": sum(row.model_graded for row in rows),
        "grading_cost_usd": math.fsum(row.grading_cost_usd or 0 for row in rows),
        "notes": list(_notes(tasks, table, variants)),
    }


def _known(rows: Sequence[Row], measure: str) -> list[float]:
    return [value for row in rows if (value := getattr(row, measure)) is not None]


def _variant(by_task: ByTask) -> Json:
    rows = [row for repeats in by_task.values() for row in repeats]
    passed = sum(row.passed for row in rows)
    return {
        "trials": len(rows),
        "passed": passed,
        "pass_rate": passed / len(rows),
        "pass_rate_ci95": clopper_pearson(passed, len(rows)),
        **{m: summary(values) if (values := _known(rows, m)) else None for m in MEASURES},
        "cost_exact": all(row.cost_exact for row in rows),
    }


def _paired_means(ours: ByTask, theirs: ByTask, measure: str) -> dict[str, tuple[float, float]]:
    return {
        task: (fmean(a), fmean(b))
        for task, rows in ours.items()
        if (a := _known(rows, measure)) and (b := _known(theirs.get(task, ()), measure))
    }


def _pair(first: str, other: str, table: Mapping[str, ByTask], variants: Json) -> Json:
    ours, theirs = table[first], table[other]
    passes = _paired_means(ours, theirs, "passed")
    pair: Json = {"first": first, "other": other, "tasks": len(passes)}
    pair["passed"] = {"sign_test": sign_test(passes.values())}
    for measure in MEASURES:
        pair[measure] = None
        if means := _paired_means(ours, theirs, measure):
            pair[measure] = {
                "ratios": {task: ratio(*both) for task, both in means.items()},
                "median_ratio": median_ratio(means.values()),
                "sign_test": sign_test(means.values()),
            }
    tests = {measure: pair[measure]["sign_test"] for measure in NAMES if pair[measure]}
    differs = {
        measure: "higher" if test["higher"] > test["lower"] else "lower"
        for measure, test in tests.items()
        if test["p_value"] < ALPHA
    }
    (low, high), (other_low, other_high) = (variants[v]["pass_rate_ci95"] for v in (first, other))
    # Rates on different tasks would compare the tasks.
    if ours.keys() == theirs.keys() and (low > other_high or high < other_low):
        differs.setdefault("passed", "higher" if low > other_high else "lower")
    alike = [NAMES[measure] for measure in tests if measure not in differs]
    return {
        **pair,
        "differs": differs,
        "distinguishable": bool(differs),
        "conclusion": _conclusion(first, other, differs, alike, len(passes)),
    }


def _conclusion(
    first: str, other: str, differs: Mapping[str, str], alike: Sequence[str], tasks: int
) -> str:
    sentences = []
    if differs:
        found = ", ".join(f"{way} in {NAMES[measure]}" for measure, way in differs.items())
        sentences.append(f"Against {other}, {first} is {found}.")
    if alike:
        listed = " or ".join(filter(None, [", ".join(alike[:-1]), alike[-1]]))
        sentences.append(f"The data cannot tell {first} and {other} apart in {listed}.")
    if alike and tasks < FEWEST_TASKS:
        sentences.append(
            f"A sign test needs at least {FEWEST_TASKS} tasks, and they share {tasks}."
        )
    return " ".join(sentences)


def _flips(tasks: Sequence[str], table: Mapping[str, ByTask]) -> Iterator[tuple[str, Json]]:
    for task in tasks:
        ran = {variant: by_task[task] for variant, by_task in table.items() if task in by_task}
        # Shares, since 3 of 3 against 2 of 2 is no flip.
        if len({sum(row.passed for row in rows) / len(rows) for rows in ran.values()}) > 1:
            yield task, {variant: _flip_side(rows) for variant, rows in ran.items()}


def _flip_side(rows: Sequence[Row]) -> Json:
    keys = ("repeat", "passed", "run_id", "line", "failure")
    return {
        "passed": sum(row.passed for row in rows),
        "trials": len(rows),
        "runs": [{key: getattr(row, key) for key in keys} for row in rows],
    }


def _notes(tasks: Sequence[str], table: Mapping[str, ByTask], variants: Json) -> Iterator[str]:
    if len(table) == 1:
        yield "The results hold one variant, so there is nothing to compare it with."
    for name, by_task in table.items():
        if missing := [task for task in tasks if task not in by_task]:
            yield (
                f"{name} has no result for {some_of(missing, 3)}. "
                "Ratios and sign tests use only the tasks that both variants ran."
            )
        if not variants[name]["cost_exact"]:
            yield f"The cost of {name} is a lower bound, since a run died between two readings."
    if len({len(rows) for by_task in table.values() for rows in by_task.values()}) > 1:
        yield "The repeats are unequal, so some tasks weigh more in a variant's own figures."


def clopper_pearson(passed: int, trials: int) -> list[float]:
    interval = binomtest(passed, trials).proportion_ci(1 - ALPHA, method="exact")
    return [float(interval.low), float(interval.high)]


def summary(values: Sequence[float]) -> dict[str, float]:
    total = math.fsum(values)
    median, p90 = map(float, numpy.percentile(values, [50, 90]))
    return {"mean": total / len(values), "median": median, "p90": p90, "total": total}


def sign_test(pairs: Iterable[tuple[float, float]]) -> dict[str, Any]:
    """Two-sided, with ties dropped. A difference that is only rounding error is a tie."""
    signs = [0 if math.isclose(a, b, rel_tol=1e-12) else 1 if a > b else -1 for a, b in pairs]
    higher, lower = signs.count(1), signs.count(-1)
    p_value = float(binomtest(higher, higher + lower).pvalue) if higher + lower else 1.0
    return {"higher": higher, "lower": lower, "ties": signs.count(0), "p_value": p_value}


def ratio(first: float, other: float) -> float | None:
    return _finite(first / other) if other else None


def median_ratio(pairs: Iterable[tuple[float, float]]) -> float | None:
    """Something over nothing is the largest ratio: to drop it would favour the first variant."""
    ratios = [a / b if b else math.inf for a, b in pairs if a or b]
    return _finite(float(numpy.median(ratios))) if ratios else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
