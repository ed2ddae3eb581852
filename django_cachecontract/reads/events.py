"""Tells tools, such as a debug panel or a tracer, about each read. Costs nothing while unused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..contracts.contract import Contract


@dataclass(frozen=True, kw_only=True)
class Read:
    """One call of ``get()`` or ``get_many()``."""

    contract: Contract
    #: How many keys ended in each of ``counters.OUTCOMES``.
    outcomes: dict[str, int]
    #: Why keys missed or bypassed the cache, such as "cold" or "own write".
    reasons: tuple[str, ...]
    #: How long ago the oldest value was last known to be current, in seconds.
    age: float
    seconds: float


def bypassed(contract: Contract, count: int, seconds: float) -> Read:
    outcomes = {"bypass": count}
    return Read(contract=contract, outcomes=outcomes, reasons=("bypassed",), age=0, seconds=seconds)


#: Each is called on the reading thread, in the reader's context, after the read.
listeners: list[Callable[[Read], None]] = []


@contextmanager
def listening(listener: Callable[[Read], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
