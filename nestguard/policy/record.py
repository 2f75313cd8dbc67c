"""Mutable records for the path to `claude`'s start.

`dataclasses` would add 12 ms to every run, most of it for importing `inspect`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(eq_default=False)
class Record:
    """Its annotations are its fields. Defaults are shared: replace them, never change them."""

    FIELDS: ClassVar[tuple[str, ...]] = ()
    DEFAULTS: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        inherited = [name for base in cls.__bases__ for name in getattr(base, "FIELDS", ())]
        cls.FIELDS = tuple(dict.fromkeys([*inherited, *cls.__annotations__]))
        cls.DEFAULTS = {name: getattr(cls, name) for name in cls.FIELDS if hasattr(cls, name)}

    def __init__(self, *ordered: Any, **named: Any) -> None:
        values = {**self.DEFAULTS, **dict(zip(self.FIELDS, ordered, strict=False)), **named}
        if wrong := values.keys() ^ set(self.FIELDS):
            raise TypeError(
                f"{type(self).__name__}: missing or unknown: {', '.join(sorted(wrong))}"
            )
        vars(self).update(values)

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> Self:
        """From stored values, which need no checks. Those that are no field are left out."""
        record = object.__new__(cls)
        vars(record).update(zip(cls.FIELDS, map(values.__getitem__, cls.FIELDS), strict=True))
        return record

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"
