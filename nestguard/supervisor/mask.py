"""Finding the secrets in variables, and replacing them with `[secret]`."""

import binascii
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MIN_SECRET_CHARS = 10
# A shorter password is masked only where it stands in its URL.
MIN_WORD_CHARS = 4
# No secret that is longer is kept whole at a cut.
MAX_SECRET_BYTES = 8192
_SECRET_NAME = re.compile(r"KEY(?!WORD|BOARD)|TOKEN|SECRET|PASSW|WEBHOOK|CUSTOM_HEADERS", re.I)
# People choose these, so they can be short. PWD itself is a folder.
_PASSWORD_NAME = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|(^|_)PASS|_PWD)$", re.I)
_NO_PASSWORD = ("true", "false", "none", "null")
# As in `host=db password=x` and `Server=db;Pwd=x`.
_IN_CONNECTION = r"(?i)(?:^|[\s;])((?:password|pwd)=)([^\s;]+)"
# These may leave out the scheme.
_URL_NAME = re.compile(r"PROXY|UR[LI]|DSN", re.I)
# Up to the last @, since people leave one in a password unescaped. `:8080/` is a port.
_LOGIN = r"://([^\s:/]*):(?!\d+/)((?:(?!://|\?\w+=)\S)+)@"
_TOKEN_AS_USER = r"https?://([^\s:/@]{16,}):?[^\s/@]*@"
_IN_QUERY = r"(?i)[?&;]([\w-]*(?:key|token|secret|pass|pwd|sig|auth(?!or))[\w-]*=)([^&;#\s]+)"
# Their values are stream-json's own words.
_STRUCTURE = ("role", "subtype", "type")


class Mask:
    """Patterns are of bytes, so that a word also ends where Japanese text begins."""

    def __init__(self, known: "Mask | None" = None) -> None:
        """It begins with the secrets of `known`."""
        self._patterns: dict[str, bytes] = dict(known._patterns) if known else {}
        self._any: re.Pattern[bytes] | None = known._any if known else None
        self._in_json: list[bytes] = known._in_json if known else []

    def add_variables(self, env: Mapping[str, str]) -> None:
        found: dict[str, str] = {}
        for name, value in env.items():
            is_secret = _SECRET_NAME.search(name) and len(value) >= MIN_SECRET_CHARS
            if is_secret and not value.startswith("/") and not value.isdigit():
                found[value] = re.escape(value)
            found.update(_passwords(name, value))
            if "://" in value:
                found.update(_in_url(value))
            elif _URL_NAME.search(name):
                found.update(_in_url(f"://{value}"))
        if found.keys() - self._patterns.keys():
            self._patterns.update((secret, _encoded(each)) for secret, each in found.items())
            longest_first = sorted(self._patterns, key=len, reverse=True)
            self._any = re.compile(b"|".join(self._patterns[each] for each in longest_first))
            spelled = (json.dumps(each, ensure_ascii=False)[1:-1] for each in longest_first)
            self._in_json = [_encoded(each) for each in spelled]

    def text(self, text: str) -> str:
        # A plain search is many times quicker than the pattern.
        if self._any is None or not any(secret in text for secret in self._patterns):
            return text
        return self._any.sub(b"[secret]", _encoded(text)).decode(errors="surrogatepass")

    def line(self, json_line: bytes) -> bytes:
        """Only its texts are changed, so that it stays JSON whatever a password looks like."""
        if not any(secret in json_line for secret in self._in_json):
            return json_line
        masked = self._value(json.loads(json_line))
        return json.dumps(masked, ensure_ascii=False).encode(errors="replace")

    def _value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self._key(name): self._value(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self._value(each) for each in value]
        if not isinstance(value, str):
            return value
        return self._key(value) if key in _STRUCTURE else self.text(value)

    def _key(self, word: str) -> str:
        return word if re.fullmatch(r"[a-z_]+", word) else self.text(word)

    def cut_before(self, data: bytes, at: int) -> int:
        """`at`, or the start of the secret that a cut there would split."""
        if self._any and at > 0:
            for found in self._any.finditer(data, max(0, at - MAX_SECRET_BYTES)):
                if found.end() > at:
                    return min(at, found.start())
        return max(0, at)


def without_url_passwords(text: str) -> str:
    return re.sub(_LOGIN, r"://\1@", text)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _passwords(name: str, value: str) -> Iterator[tuple[str, str]]:
    """A variable that is a password, or a connection string that holds one."""
    is_word = len(value) >= MIN_WORD_CHARS and value.lower() not in _NO_PASSWORD
    # As in POSTGRES_PASSWORD=postgres, a word that the name shows anyway is no secret.
    is_hidden = value.lower() not in name.lower() and not value.startswith("/")
    if _PASSWORD_NAME.search(name) and is_word and is_hidden:
        yield value, f"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
    for key, password in re.findall(_IN_CONNECTION, value):
        is_shown = re.findall(r"\w+", value).count(password) > 1
        yield from _spellings(password, key, r"\W|$", is_shown or password.startswith("/"))


def _in_url(url: str) -> Iterator[tuple[str, str]]:
    """Each spelling of its passwords and tokens, with the pattern that finds it."""
    for user, password in re.findall(_LOGIN, url):
        # As in postgres:postgres, a word that the URL shows anyway is no secret by itself.
        is_shown = re.findall(r"\w+", url).count(password) > 1
        yield from _spellings(password, ":", "@", is_shown)
        # What a verbose client prints in an Authorization header.
        basic = binascii.b2a_base64(_encoded(f"{user}:{password}"), newline=False).decode()
        yield basic, re.escape(basic)
    for token in re.findall(_TOKEN_AS_USER, url):
        yield token, re.escape(token)
    for key, token in re.findall(_IN_QUERY, url):
        yield from _spellings(token, key, r"\W|$", token.lower() in ("true", "false", "admin"))


def _spellings(secret: str, before: str, after: str, is_common: bool) -> Iterator[tuple[str, str]]:
    from urllib.parse import quote, unquote  # It takes 4 ms to load.

    plain = unquote(secret)
    for form in {secret, plain, quote(_encoded(plain)), quote(_encoded(plain), safe="")}:
        pattern = re.escape(form)
        if is_common or len(form) < MIN_WORD_CHARS:
            yield before + form, f"(?<={re.escape(before)}){pattern}(?={after})"
        elif len(form) < MIN_SECRET_CHARS:
            yield form, f"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
        else:
            yield form, pattern
