"""Amounts, durations, counts, names and digests as text. Money is integer micro-dollars."""

import hashlib
import re
import unicodedata

MICRO = 1_000_000
MAX_DEPTH = 5
MAX_ATTEMPTS = 20
MAX_USD = 1_000_000
MAX_SECONDS = 14 * 86_400
MAX_LABEL_CHARS = 100
MAX_NAME_BYTES = 120

_SECONDS_PER = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
    **dict.fromkeys(("mo", "month", "months"), 30 * 86_400),
}
_SPAN = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*([A-Za-z]+)\s*"
# Nothing, or the scheme, a login, the host, a port, and the rest.
_PING_URL = r"(?ai)|https?://([^\s/\[\]]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?][!-~]*)?"


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return float("nan")


def parse_usd(value: object, *, zero: bool = False) -> int:
    """Micro-dollars from `1.5`, `"1.50"` or `"$1.50"`."""
    dollars = _number(str(value).strip().removeprefix("$"))
    if not 0 <= dollars <= MAX_USD or (dollars == 0 and not zero):
        floor = "from 0" if zero else "above 0"
        raise ValueError(f"{value!r} is not an amount in dollars {floor} and up to {MAX_USD:,}")
    return max(to_micro(dollars), 1 if dollars else 0)


def to_micro(dollars: float) -> int:
    return round(dollars * MICRO)


def to_usd(micro: int) -> float:
    return micro / MICRO


def format_usd(micro: int) -> str:
    """`$1.50`, with more places where cents would hide part of the amount."""
    whole, fraction = divmod(abs(micro), MICRO)
    if micro and abs(micro) < 100:
        places = f"{fraction:06d}"
    else:
        whole, fraction = divmod((abs(micro) + 50) // 100, 10_000)
        places = f"{fraction:04d}"
    sign = "-" if micro < 0 else ""
    return f"{sign}${whole:,}.{places.rstrip('0').ljust(2, '0')}"


def format_cost(micro: int, exact: bool) -> str:
    """An unknown cost is never shown as $0."""
    if exact:
        return format_usd(micro)
    return f"at least {format_usd(micro)}" if micro else "unknown"


def read_duration(text: str) -> float | None:
    """Seconds from `90s`, `1h30m` or `3 weeks`, and None for other text. A month is 30 days."""
    if len(text) >= 40 or not re.fullmatch(f"(?:{_SPAN})+", text):
        return None
    seconds = 0.0
    for number, unit in re.findall(_SPAN, text):
        if unit == "M":
            raise ValueError(
                f"the M in {text!r} is ambiguous; write m for minutes or mo for months"
            )
        if unit.lower() not in _SECONDS_PER:
            return None
        seconds += float(number) * _SECONDS_PER[unit.lower()]
    return seconds


def parse_seconds(value: object) -> float:
    """A time limit: a number of seconds, or a duration with units."""
    text = str(value).strip()
    seconds = read_duration(text) or _number(text)
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"{value!r} is not a duration up to 14d, such as 90s, 10m or 1h30m")
    return seconds


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s".replace(".0s", "s")
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def parse_count(value: object, least: int = 1, most: int = 1_000_000) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and len(text) < 12 and least <= int(text) <= most):
        raise ValueError(f"{value!r} is not a whole number from {least} to {most:,}")
    return int(text)


def parse_label(value: object) -> str:
    # macOS hands over Japanese file names decomposed; one label must not become two.
    label = unicodedata.normalize("NFC", str(value)).strip(" ")
    if not label.strip():
        raise ValueError("the label is empty; give a short name such as dept-publishing")
    if len(label) > MAX_LABEL_CHARS:
        raise ValueError(f"a label has at most {MAX_LABEL_CHARS} characters; shorten it")
    if any(c in "@/" or unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in label):
        raise ValueError(f"{label!r} holds '@', '/' or a control character; remove it")
    return label


def digest(*parts: object, chars: int = 8) -> str:
    """A short, stable name for parts whose `ascii()` is the same in every process."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=chars // 2).hexdigest()


def file_name(text: str) -> str:
    """`text` itself where that is a harmless name; else a readable one with a digest of it."""
    text = unicodedata.normalize("NFC", text)
    readable = re.sub(r"[^\w.+ -]+", "_", text).lstrip(". -_").rstrip(". ")
    readable = readable.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return text if text and readable == text else f"{readable or 'item'}-{digest(text)}"


def parse_ping_url(value: object) -> str:
    """Empty for none. The error does not repeat the value, which is a secret."""
    if not (isinstance(value, str) and re.fullmatch(_PING_URL, value.strip())):
        raise ValueError('write one address, such as "https://hc-ping.com/UUID", or "" for none')
    return value.strip()
