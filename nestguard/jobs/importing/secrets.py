"""Finding the secrets of an old agent, so that none is copied."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from nestguard.supervisor import Mask

HIDDEN = "[secret]"
_KINDS = (
    r"KEY|TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)?|PWD|(?<![A-Z])P(?:AT|W)|CREDENTIAL|"
    r"AUTH(?:ORIZATION)?|COOKIE|WEBHOOK|DSN|HEADER"
)
_NAME = re.compile(rf"(?i)(?:{_KINDS})S?(?![A-Z])")
_NO_SECRET = r"(?i)|\*|\d{1,7}|true|false|yes|no|\$\{?\w+\}?|\$\(.*"
_VALUE = r"""(?:"([^"]*)"|'([^']*)'|([^\s"';&|]+))"""
_PAIRS = (
    rf"(?<![\w-])([A-Z][A-Z\d_]*|--[\w-]+)={_VALUE}",
    rf"(?<![\w-])(--[\w-]+)\s+(?!-){_VALUE}",
    r'"([\w-]+)\\?"\s*:\s*\\?"((?:[^"\\]|\\[^"])*)',
)
# The group of each is a secret, whatever it is called.
_SHAPES = (
    r"\b((?:sk-ant-|sk-proj-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|AIza)[\w-]{8,})",
    r"\b(eyJ[\w-]{10,}\.[\w.-]+)",
    r"(?i)\bBearer\s+([\w.~+/=-]*\d[\w.~+/=-]*)",
    r"(?i)(?:Authorization|Cookie|api-?key|-token|-secret):\s*(?:\w+ )?+([^\s\"'$]{6,})",
    r"(?:^|\s)(?:-u|--user)[ =][\"']?[^\s:]+:([^\s\"'$]+)",
    r"https?://[^\s/]*(?:hook|hc-ping|ntfy)[^\s/]*/([^\s\"'$]{8,})",
    r"https?://\S{1,200}?/(?:\w*hook|ping|push)s?/([^\s\"'$]{8,})",
    r"https?://(\w{16,})@",
    r"\b(?:(?:mysql|mariadb)[^|;&\n]{0,200}?\s-p|sshpass -p ?)[\"']?([^\s\"'$]+)",
    r"/bot(\d+:[\w-]+)",
    r"\b(?:slack|discord|tgram|pover|ntfys?)://([^\s\"'$]+)",
)
_URL = r"\b\w+://[^\s\"']+"
# In a variable's address, a long mix of letters and digits.
_TOKEN_IN_PATH = r"://.*/(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}"
# As in `mysql -pSECRET`, a word may also start after -p.
_WORD_EDGES = ("(?:(?<![A-Za-z0-9])|(?<= -p))", "(?![A-Za-z0-9])")
_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{24,}={0,2}"


def is_secret(name: str, value: str) -> bool:
    names_file = name.endswith(("FILE", "PATH", "DIR", "SOCK")) or os.path.exists(value)
    is_path = value.startswith(("/", "~/")) and names_file
    if _NAME.search(name) and not is_path and not re.fullmatch(_NO_SECRET, value):
        return True
    if name.isupper() and not name.endswith("ID") and re.fullmatch(_RANDOM, value):
        return True
    mask = Mask()
    mask.add_variables({"URL" if re.search("(?i)proxy|ur[li]", name) else "VALUE": value})
    return mask.text(value) != value or bool(re.search(_TOKEN_IN_PATH, value) or _by_shape(value))


def _by_shape(text: str) -> set[str]:
    return {secret for shape in _SHAPES for secret in re.findall(shape, text)}


class Secrets:
    """Those in some variables and texts."""

    def __init__(self, env: Mapping[str, str], texts: Iterable[str]) -> None:
        pairs, found = list(env.items()), set()
        self._mask = Mask()
        for text in (*texts, *env.values()):
            found |= _by_shape(text)
            for pattern in _PAIRS:
                pairs += [(name, "".join(value)) for name, *value in re.findall(pattern, text)]
            for url in re.findall(_URL, text):
                self._mask.add_variables({"URL": url})
        self.values = found | {value for name, value in pairs if is_secret(name, value)}

    def hidden(self, text: str) -> str:
        for value in sorted(self.values, key=len, reverse=True):
            # A short one may also be a part of an ordinary word.
            edges = ("", "") if len(value) > 9 else _WORD_EDGES
            text = re.sub(re.escape(value).join(edges), HIDDEN, text)
        return self._mask.text(text)
