"""This process's running counts. Counting does no I/O."""

from __future__ import annotations

from collections import Counter

from .conf import on_reset

#: Every read ends in exactly one of these.
OUTCOMES = ("memo", "process", "redis", "miss", "bypass", "stale")


class Counts:
    """Totals since the process started. Whoever stores them remembers how far it got."""

    __slots__ = (*OUTCOMES, "events", "worst_stale")
    memo: int
    process: int
    redis: int
    miss: int
    bypass: int
    stale: int

    def __init__(self) -> None:
        for outcome in OUTCOMES:
            setattr(self, outcome, 0)
        #: Everything that is rarer than a hit, such as "loads" or "miss:expired".
        self.events: Counter[str] = Counter()
        #: Seconds. Whoever stores it sets it back to zero.
        self.worst_stale = 0.0

    def note_failed_stores(self, count: int) -> None:
        if count:
            self.events["store_failed"] += count

    def as_counter(self) -> Counter[str]:
        return Counter({**self.events.copy(), **{name: getattr(self, name) for name in OUTCOMES}})


by_contract: dict[str, Counts] = {}
#: What belongs to no contract: writes, drains and the breaker.
project = Counts()


def of(label: str) -> Counts:
    return by_contract.get(label) or by_contract.setdefault(label, Counts())


def totals() -> Counter[str]:
    found: Counter[str] = Counter()
    for counts in [project, *by_contract.values()]:
        found.update(counts.as_counter())
    return found


@on_reset
def _forget() -> None:
    """A forked child must not report its parent's counts again."""
    by_contract.clear()
    Counts.__init__(project)
