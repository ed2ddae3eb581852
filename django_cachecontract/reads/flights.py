"""One load at a time for each key in a process. Between processes, the ledger's leases do this."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from .. import clock
from ..backends.memory import Entry
from ..conf import on_reset

_flights: dict[Hashable, Flight] = {}
on_reset(_flights.clear)


class Flight:
    __slots__ = ("_in_the_air", "_slot", "entry", "loaded", "pilot", "started", "synced")

    def __init__(self, slot: Hashable) -> None:
        self._slot = slot
        self._in_the_air = threading.Lock()
        self._in_the_air.acquire()
        self.pilot, self.started = threading.get_ident(), clock.now()
        #: The result, if it may be shared. Whoever waited must still check that it holds.
        self.entry: Entry | None = None
        #: When its load began, and the latest freshness check by then.
        self.loaded, self.synced = clock.NEVER, 0

    def land(self, entry: Entry | None) -> None:
        self.entry = entry
        self.abandon()
        self._in_the_air.release()

    def wait(self, seconds: float) -> bool:
        """Returns whether it landed in time."""
        if not self._in_the_air.acquire(timeout=max(seconds, 0)):
            return False
        self._in_the_air.release()
        return True

    def abandon(self) -> None:
        """Let the next reader start afresh, rather than wait for this flight."""
        if _flights.get(self._slot) is self:
            _flights.pop(self._slot, None)


def board(slot: Hashable) -> tuple[Flight, bool]:
    """The key's flight, and whether the caller has to fly it."""
    new = Flight(slot)
    flight = _flights.setdefault(slot, new)
    return flight, flight is new
