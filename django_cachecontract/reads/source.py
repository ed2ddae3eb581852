"""What the read path needs from whatever it caches: rows, a loader's result or any query.

To the read path a key is an opaque tuple. A source turns it into a raw value, which can be pickled,
and the dependency keys that the value rests on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, Protocol

from ..backends.memory import Entry
from ..compat.connections import Connection
from ..contracts.contract import Contract
from ..planning.plans import Key, Plan
from ..planning.watches import Watch
from .outcomes import Reason


class LoadContext(NamedTuple):
    """Whom a load is for."""

    connection: Connection
    tenant: object
    vary: tuple[str, ...]
    #: Whatever the caller passed to ``Reader.read()``. No entry keeps it. None in an audit.
    given: Any = None


@dataclass(slots=True)
class Loaded:
    raw: Any
    #: What the value turned out to depend on, beyond what its key says.
    dependency_keys: Sequence[bytes] = ()
    #: Why it must not be cached, if it mustn't.
    refusal: Reason | None = None
    #: It must not outlive the cached values that it was computed from.
    expires: float = inf
    #: Watches that those keys need, beyond the contracts' own. It is kept only if all are listed.
    watches: Set[Watch] = frozenset()


class Source:
    """Loads one reader's values from one database."""

    #: Whether the caller didn't ask for a cache, and so must get exactly what the ORM gives.
    is_transparent = False

    def __init__(self, plan: Plan, alias: str) -> None:
        self.plan = plan
        self.alias = alias

    def dependency_keys(self, context: LoadContext, key: Key) -> Sequence[bytes]:
        """What a value depends on that its key alone shows. The read path adds the purges."""
        raise NotImplementedError

    def load(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        raise NotImplementedError

    def prepare(self, raw: Any) -> Callable[[], Any] | None:
        """What makes each caller's own copy of the value, or None if there is no value."""
        raise NotImplementedError

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        """About how much memory ``copy`` holds, beyond the raw value."""
        return 0

    def same(self, one: Any, other: Any) -> bool:
        """Whether two raw values stand for the same result."""
        return bool(one == other or repr(one) == repr(other))  # NaN isn't equal to itself.

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        """The values as the ORM gives them, for ``bypass()`` and for a disabled contract.

        Keys with no value are left out.
        """
        raise NotImplementedError


class Enclosing(Protocol):
    """A computation whose result will rest on the cached reads that are made while it runs."""

    def admit(self, inner: Contract, tenant: object, alias: str) -> None:
        """Called before each such read, for each of its contracts."""

    def inherit(self, entry: Entry, refusal: Reason | None) -> None:
        """Called with each entry that it was given."""

    def refuse(self, reason: Reason) -> None:
        """Called for a read that had no entry, so that the result can't be kept."""


#: The computation that cached reads are being made for, if any.
computing: ContextVar[Enclosing | None] = ContextVar("cachecontract_computing", default=None)
