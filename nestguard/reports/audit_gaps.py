"""What a log does not let the audit check, so that silence can mean a clean log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nestguard.policy.outcomes import one_line
from nestguard.reports.audit_lines import Line, Sense, sense

_WORDS_SHOWN = 5


class Gaps:
    def __init__(self) -> None:
        self._has_agent = self._has_result = self._has_versions = self._is_export = False
        self._names: set[str] = set()
        self._unknown: dict[str, None] = {}

    def see(self, line: Line, names: Iterable[str]) -> None:
        if line.task is None:
            return
        self._is_export |= line.scope is not None
        self._has_agent |= line.agent is not None
        self._has_result |= bool(line.status or line.counted_as)
        self._has_versions |= bool(line.based_on and line.current)
        self._names.update(names)
        for word in (line.status, line.counted_as):
            if word and sense(word) is Sense.UNKNOWN and len(self._unknown) < _WORDS_SHOWN:
                self._unknown[word] = None

    def __iter__(self) -> Iterator[str]:
        if self._is_export:
            return
        if not self._has_agent:
            yield "duplicates were not checked: no line has an agent_id"
        if not self._has_result:
            yield "partial results were not checked: no line has a status or counted_as"
        if self._unknown:
            words = ", ".join(one_line(repr(word), 40) for word in self._unknown)
            yield (
                f"partial results were not checked where status or counted_as is an unknown word, "
                f"such as {words}; write success, partial, failed or running"
            )
        # A log that speaks of no versions has nothing that could be stale.
        versions = {name for name in self._names if "version" in name.lower()}
        if versions and not (
            self._has_versions or {"based_on_version", "current_version"} <= versions
        ):
            yield "stale work was not checked: no line has based_on_version and current_version"
