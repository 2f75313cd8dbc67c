"""Whether one wildcard pattern matches all that another does. In doubt, the answer is no."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

_SHELL_SYNTAX = re.compile(r"[;&|<>`$()\n]")


def _absorbs(
    wide: Sequence[str], narrow: Sequence[str], star: str, same: Callable[[str, str], bool]
) -> bool:
    """Greedy wildcard matching, which needs no backtracking beyond the last star."""
    w = n = 0
    resume: tuple[int, int] | None = None
    while n < len(narrow):
        if w < len(wide) and wide[w] == star:
            w += 1
            resume = (w, n)
        elif w < len(wide) and narrow[n] != star and same(wide[w], narrow[n]):
            w, n = w + 1, n + 1
        elif resume:
            w, n = resume = (resume[0], resume[1] + 1)
        else:
            return False
    return all(rest == star for rest in wide[w:])


def _forms(pattern: str) -> list[str]:
    """`git *` and `git:*` both match `git` alone, too."""
    if pattern.endswith(":*"):
        pattern = pattern[:-2] + " *"
    return [pattern, pattern[:-2]] if pattern.endswith(" *") else [pattern]


def command_matches(pattern: str, command: str) -> bool:
    """Whether a Bash rule matches one simple command."""
    return any(_absorbs(form, command, "*", str.__eq__) for form in _forms(pattern))


def command_covers(wide: str, narrow: str) -> bool:
    # `git *` does not match `git log; rm x`, but a rule that spells that line out does.
    if _SHELL_SYNTAX.search(narrow):
        return wide == narrow
    return all(command_matches(wide, form) for form in _forms(narrow))


def path_covers(wide: str, narrow: str) -> bool:
    """For absolute gitignore-style patterns, where a folder stands for all that is in it."""

    def name_covers(wide_name: str, name: str) -> bool:
        return _absorbs(wide_name, name, "*", lambda w, n: w in (n, "?"))

    return _absorbs([*wide.split("/"), "**"], narrow.split("/"), "**", name_covers)
