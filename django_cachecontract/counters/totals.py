"""The totals that this process has read lately, kept up with its own adds.

A total is served until it is ``max_stale`` old, or the process hears that its column was written.
An add that begins after a total was read is added to it. An add that overlaps the read may or may
not be in it, so scopes that had begun by then, one of which made the add, read for themselves.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache

from ..backends import memory
from ..conf import on_reset
from ..context import next_sequence

MAX_TOTALS = 20_000


@dataclass(slots=True)
class Total:
    #: What had been committed, without the reader's own open transaction.
    units: int
    expires: float
    dependency_keys: Sequence[bytes]
    #: The sequence numbers before and after it was read.
    began: int
    ended: int


@dataclass(slots=True)
class Slot:
    """What is known of one row. It is made before a read, so that adds during the read show."""

    total: Total | None = None
    #: The sequence number at the end of the last add that isn't known to be in the total.
    unsure: int = 0


class KnownTotals:
    def __init__(self) -> None:
        self._slots: OrderedDict[Hashable, Slot] = OrderedDict()
        # Reentrant, because on Python 3.14 a signal handler can leave it held by its own thread.
        self._lock = threading.RLock()

    def slot(self, row: Hashable) -> Slot:
        with self._lock:
            if (slot := self._slots.get(row)) is None:
                # Nobody has noted this row's adds so far.
                slot = self._slots[row] = Slot(unsure=next_sequence())
                if len(self._slots) > MAX_TOTALS:
                    self._slots.popitem(last=False)
            self._slots.move_to_end(row)
            return slot

    def replace(self, slot: Slot, old: Total | None, new: Total | None) -> None:
        with self._lock:
            if slot.total is old:
                slot.total = new

    def note_add(self, row: Hashable, units: int, began: int) -> None:
        """Call it after the commit. Until ``began``, nobody else could see the add."""
        with self._lock:
            if (slot := self._slots.get(row)) is None:
                return
            if slot.total and slot.total.ended < began:
                slot.total.units += units
            else:
                slot.unsure = next_sequence()

    def forget(self, row: Hashable) -> None:
        with self._lock:
            self._slots.pop(row, None)


totals = cache(KnownTotals)
on_reset(totals.cache_clear)
memory.on_clear.append(totals.cache_clear)
