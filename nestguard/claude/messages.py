"""Messages from `nestguard tell` on their way to the main thread's next request. No I/O."""

from collections import deque
from typing import NamedTuple

# Claude Code replaces a hook's text of over 10,000 UTF-16 units by the name of a file.
MAX_UNITS = 9_000
ANSWER_AGAIN = (
    "nestguard: a message came after you wrote your answer. Act on it, and then give your whole "
    "final answer again, since it replaces the earlier one."
)


class Message(NamedTuple):
    # From 1 for each run.
    number: int
    sender: str
    text: str

    @property
    def for_model(self) -> str:
        """Each line is marked, so that a text cannot pass for another sender's."""
        quoted = "".join(f"\n> {line}" for line in self.text.splitlines())
        return f"nestguard: a message for you from {self.sender}:{quoted}\n"

    @property
    def units(self) -> int:
        return len(self.for_model.encode("utf-16-le", errors="replace")) // 2


class Messages:
    def __init__(self) -> None:
        self.waiting: deque[Message] = deque()
        self._handed_over: list[Message] = []

    def hand_over(self) -> str:
        """The text of as many as one hook can carry."""
        batch = [self.waiting.popleft()]
        while self.waiting and sum(each.units for each in (*batch, self.waiting[0])) <= MAX_UNITS:
            batch.append(self.waiting.popleft())
        self._handed_over += batch
        return "".join(each.for_model for each in batch)

    def take_handed_over(self) -> list[Message]:
        taken, self._handed_over = self._handed_over, []
        return taken
