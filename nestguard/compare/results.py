"""Reading results, as nestguard, other tools and people write them."""

import contextlib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nestguard.policy.outcomes import UsageError, one_line

MAX_RESULTS = 1_000_000
MAX_AMOUNT = 1e15
_TRUTH = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "pass", "passed"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "fail", "failed"), False),
}


class Row(NamedTuple):
    task: str
    variant: str
    repeat: str
    passed: bool
    seconds: float
    cost_usd: float
    # The rest is optional, and None or empty where a file has something else under the name.
    calls: float | None
    tokens: float | None
    grading_cost_usd: float | None
    model_graded: bool
    cost_exact: bool
    run_id: str | None
    failure: str | None
    line: int


def _invalid(key: str, value: object, wanted: str) -> ValueError:
    if value is None:
        return ValueError(f"{key} is missing; give {wanted}")
    return ValueError(f"{key} is {one_line(repr(value), 40)}; give {wanted}")


def _name(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float) or not (name := str(value).strip()):
        raise _invalid(key, value, "a name or a number")
    return unicodedata.normalize("NFC", name)


def _amount(value: object) -> float | None:
    if isinstance(value, str):
        value = value.strip().removeprefix("$")
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return amount if 0 <= (amount := float(value)) <= MAX_AMOUNT else None
    return None


def _required_amount(fields: Mapping[str, Any], key: str) -> float:
    if (amount := _amount(fields.get(key))) is None:
        raise _invalid(key, fields.get(key), "a number from 0 up, such as 1.5")
    return amount


def _row(written: Mapping[str, Any], line: int) -> Row:
    fields = {key.strip().lower(): value for key, value in written.items()}
    if len(fields) < len(written):
        # Of two spellings, the exact one is meant.
        fields.update(written)
    passed = _TRUTH.get(str(fields.get("passed")).strip().lower())
    if passed is None:
        raise _invalid("passed", fields.get("passed"), "true or false")
    run_id, failures = fields.get("run_id"), fields.get("failures")
    return Row(
        task=_name(fields, "task"),
        variant=_name(fields, "variant"),
        repeat=_name(fields, "repeat"),
        passed=passed,
        seconds=_required_amount(fields, "seconds"),
        cost_usd=_required_amount(fields, "cost_usd"),
        calls=_amount(fields.get("calls")),
        tokens=_amount(fields.get("tokens")),
        grading_cost_usd=_amount(fields.get("grading_cost_usd")),
        model_graded=fields.get("model_graded") is True,
        cost_exact=fields.get("cost_exact") is not False,
        run_id=run_id if isinstance(run_id, str) else None,
        failure=str(failures[0]) if failures and isinstance(failures, list) else None,
        line=line,
    )


def rows(lines: Iterable[tuple[int, Mapping[str, Any]]], path: str) -> list[Row]:
    """From each line's number and fields."""
    found: dict[tuple[str, str, str], Row] = {}
    variants: dict[str, str] = {}
    for number, fields in lines:
        try:
            row = _row(fields, number)
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if (spelled := variants.setdefault(row.variant.casefold(), row.variant)) != row.variant:
            raise UsageError(
                f"{path}, line {number}: the variants {spelled!r} and {row.variant!r} differ only "
                "in letter case; spell them alike, or rename one"
            )
        if (earlier := found.setdefault(row[:3], row)) is not row:
            raise UsageError(
                f"{path}, lines {earlier.line} and {number} are both repeat {row.repeat!r} of "
                f"{row.task!r} under {row.variant!r}; remove one, or number them apart"
            )
        if len(found) > MAX_RESULTS:
            raise UsageError(f"{path} has over {MAX_RESULTS:,} results; split it")
    if not found:
        raise UsageError(f"{path} holds no results; it needs one JSON object for each trial")
    return list(found.values())
