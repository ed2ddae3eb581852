"""Tells onlookers about each read: a debug panel, a tracer, or a computation that it is part of.

It costs nothing while there are none, and changes nothing about the read when there are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from time import perf_counter

from .. import clock, tallies
from ..backends.memory import Entry
from ..contracts.contract import Contract
from .outcomes import Outcome, Reason
from .source import computing


@dataclass(frozen=True, kw_only=True)
class Read:
    """One call of ``get()`` or ``get_many()``, or one query."""

    #: The contract that it is counted under.
    contract: Contract
    #: How many keys ended in each ``Outcome``.
    outcomes: dict[str, int]
    #: Why keys missed or bypassed the cache, such as "cold" or "own write".
    reasons: tuple[str, ...]
    #: How long ago the oldest value was last known to be current, in seconds.
    age: float
    seconds: float
    #: The contracts of a query's other tables.
    others: tuple[Contract, ...] = ()


#: Each is called in the reader's context, after the read.
listeners: list[Callable[[Read], None]] = []


@contextmanager
def listening(listener: Callable[[Read], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


class Witness:
    """Follows one read for its onlookers."""

    __slots__ = ("_began", "_contracts", "_enclosing", "_oldest", "_outcomes", "_reasons")

    def __init__(self, contracts: Iterable[Contract], tenant: object, alias: str) -> None:
        self._began, self._oldest = perf_counter(), inf
        self._contracts = tuple(contracts)
        self._outcomes: Counter[str] = Counter()
        self._reasons: set[str] = set()
        self._enclosing = computing.get()
        if self._enclosing:
            for contract in self._contracts:
                self._enclosing.admit(contract, tenant, alias)

    def saw(self, entry: Entry, outcome: Outcome, reason: Reason | None) -> None:
        self._outcomes[outcome.value] += 1
        self._oldest = min(self._oldest, entry.fresh_as_of)
        if reason:
            self._reasons.add(reason.value)
        if self._enclosing:
            # Nothing that is made from a value that wasn't kept, or from a stale one, may be kept.
            refusals = {Outcome.BYPASS: reason, Outcome.STALE: Reason.STALE}
            self._enclosing.inherit(entry, refusals.get(outcome))

    def saw_plain_reads(self, count: int, reason: Reason) -> None:
        self._outcomes[Outcome.BYPASS.value] += count
        self._reasons.add(reason.value)
        if self._enclosing:
            self._enclosing.refuse(reason)

    def report(self) -> None:
        if listeners:
            read = Read(
                contract=self._contracts[0],
                others=self._contracts[1:],
                outcomes=dict(self._outcomes),
                reasons=tuple(sorted(self._reasons)),
                age=max(0.0, clock.now() - self._oldest),
                seconds=perf_counter() - self._began,
            )
            tell(read)


def note_bypass(contract: Contract, reason: Reason, seconds: float = 0.0) -> None:
    """Count a read that its caller sent to the database without asking the cache."""
    counts = tallies.of(contract.label)
    counts.bypass += 1
    counts.events[f"bypass:{reason}"] += 1
    if listeners:
        outcomes, reasons = {Outcome.BYPASS.value: 1}, (reason.value,)
        tell(Read(contract=contract, outcomes=outcomes, reasons=reasons, age=0, seconds=seconds))


def tell(read: Read) -> None:
    for listener in tuple(listeners):
        listener(read)
