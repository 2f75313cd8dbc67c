"""What one of the doctor's checks has to say."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # A "fault" stops runs or doubles them. A "warning" is worth a look.
    level: Literal["ok", "warning", "fault"]
    topic: str
    text: str
    # Empty where `text` names the mend itself.
    mend: str = ""
