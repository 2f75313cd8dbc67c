"""Reading the files that people write."""

from __future__ import annotations

from typing import Any

from nestguard.policy.outcomes import WrongCall

MAX_TEXT_BYTES = 10_000_000


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise WrongCall(f"{name} is over the limit of {MAX_TEXT_BYTES // 10**6} MB; split it")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise WrongCall(f"{name} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise WrongCall(f"{name} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def read_text(path: str) -> str:
    """A UTF-8 file's text, without a BOM and with Unix line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise WrongCall(f"cannot read {path}: {error.strerror}; check the path") from None
    return decode(data, path).replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise WrongCall(f"{path} is not valid TOML: {error}") from None
