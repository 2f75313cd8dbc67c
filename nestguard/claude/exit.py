"""What the end of a `claude` process means. Neither its exit code nor its subtype says."""

import re

from nestguard.claude.login import LOGIN_HINT
from nestguard.claude.protocol import Event
from nestguard.claude.transcript import Transcript
from nestguard.claude.usage_limits import limit_text
from nestguard.policy.outcomes import OK, Cause, Verdict, failed, partial, signalled

_LOGIN_ERRORS = ("authentication_failed", "oauth_org_not_allowed", "cloud_credential_error")
_BLOCKED = r"Shell command |Unknown (skill|(slash )?command)|.*blocked by hook"
_OUTAGES = ("billing_error", "overloaded", "rate_limit", "server_error")
# The API answers these like a malformed request, so only the words tell.
_SPEND_LIMIT = r"(?i)\b(usage|spend|spending)[ _]limit|out of (extra usage|usage credits)"


def bad_login(detail: str) -> Verdict:
    return failed(Cause.LOGIN, f"not logged in ({detail}); {LOGIN_HINT}")


def is_over_cap(transcript: Transcript, cap: int) -> bool:
    """A background subagent that crosses the cap is killed under a successful result."""
    if transcript.reporting_error:
        return False  # The work had ended within the cap.
    result = transcript.first_error or {}
    return result.get("subtype") == "error_max_budget_usd" or transcript.meter.spent >= cap


def met_usage_limit(transcript: Transcript) -> bool:
    """Whether a subscription's limit ended it. Other 429s say nothing about later runs."""
    status, usage = (transcript.first_error or {}).get("api_error_status"), transcript.usage
    is_rate_limit = status == 429 or transcript.error_kind == "rate_limit"
    return is_rate_limit and bool(usage.reached) and not usage.is_extra_usage


def judge(transcript: Transcript, code: int, last_stderr: str, wants_schema: bool) -> Verdict:
    result = transcript.first_error or transcript.result
    if result is None or transcript.in_turn:
        detail = f": {last_stderr}" if last_stderr else ""
        if code < 0 or code > 128:
            number = abs(code) % 128
            return signalled(number, f"claude was ended by signal {number}{detail}")
        return failed(Cause.CLAUDE, f"claude exited with {code} and no result{detail}")
    if result.get("is_error") or result.get("subtype") != "success":
        return _error(result, transcript)
    if not transcript.has_cost or not isinstance(result.get("result"), str):
        return failed(Cause.CLAUDE, "claude's result is unreadable: it lacks the text or the cost")
    if result.get("terminal_reason") == "hook_stopped":
        return failed(Cause.CLAUDE, f"a hook stopped the run. {result['result']}")
    # A hook or a broken slash command can end a prompt before the model sees it.
    blocked = result.get("local_command") == "custom" or re.match(_BLOCKED, result["result"])
    if result.get("num_turns") == 0 and not transcript.meter.spent and blocked:
        return failed(Cause.CLAUDE, f"the prompt never reached the model: {result['result']}")
    if code != 0 and not transcript.reporting_error:
        return failed(Cause.CLAUDE, f"claude exited with {code}: {last_stderr or result['result']}")
    if wants_schema and "structured_output" not in result:
        return failed(Cause.CLAUDE, "the model gave no structured output for --json-schema")
    return OK


def _error(result: Event, transcript: Transcript) -> Verdict:
    errors = result.get("errors")
    listed = "; ".join(map(str, errors)) if isinstance(errors, list) else ""
    text = str(result.get("result") or listed or result.get("subtype"))
    status = result.get("api_error_status")
    if result.get("subtype") == "error_max_budget_usd":
        return partial(Cause.MONEY, text)
    if result.get("subtype") == "error_max_turns":
        return partial(Cause.TURNS, text)
    if met_usage_limit(transcript):
        family = transcript.usage.limited_family(transcript.model)
        limit = limit_text(transcript.usage.resets_at, family)
        return failed(Cause.USAGE_LIMIT, f"{limit} ({text})")
    if status in (400, 402, 403) and re.search(_SPEND_LIMIT, text):
        return failed(Cause.USAGE_LIMIT, text)
    if status == 401 or transcript.error_kind in _LOGIN_ERRORS:
        return bad_login(text)
    unreachable = status is None and text.startswith("API Error") and "onnect" in text
    overloaded = isinstance(status, int) and (status >= 500 or status in (408, 429))
    if unreachable or overloaded or transcript.error_kind in _OUTAGES:
        return failed(Cause.API, text)
    return failed(Cause.CLAUDE, text)
