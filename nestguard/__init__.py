"""Supervise nested `claude -p` processes. The public names load on first use."""

from __future__ import annotations

from nestguard.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nestguard.api import Outcome, Result, RunFailed, run_child

__version__ = VERSION
__all__ = ["Outcome", "Result", "RunFailed", "run_child"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'nestguard' has no attribute {name!r}")
    from nestguard import api

    return getattr(api, name)
