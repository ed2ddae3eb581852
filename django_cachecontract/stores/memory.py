"""The process tier: entries, bounded in bytes and shared fairly between tenants."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import takewhile
from operator import attrgetter
from typing import Any

from cachebox import LRUCache

from .. import clock
from ..conf import config, on_reset
from ..context import next_ticket


class Entry:
    """A cached value, and what it takes to judge it."""

    __slots__ = (
        "absent", "copy", "expires", "hits", "key", "label", "names", "proof", "raw", "refresh_at",
        "size", "tick",
    )  # fmt: skip
    label: str
    key: tuple[Any, ...]
    #: What the database returned, or a loader's pickled result.
    raw: Any
    #: Makes the caller's own copy of the value.
    copy: Callable[[], Any]
    absent: bool
    #: What it depends on.
    names: tuple[bytes, ...]
    #: It reflects every invalidation up to this one.
    tick: int
    #: It is known not to have been replaced before this time.
    proof: float
    refresh_at: float
    expires: float
    size: int
    hits: int


class Shelf:
    """One tenant's entries."""

    __slots__ = ("dropped", "entries", "size", "used")

    def __init__(self) -> None:
        self.entries: LRUCache[Hashable, Entry] = LRUCache(0)
        self.size = 0
        #: The ticket of the latest scope to open it.
        self.used = next_ticket()
        #: Entries that were dropped since the map was made. A map never gives their room back.
        self.dropped = 0

    def items(self) -> list[tuple[Hashable, Entry]]:
        # A hit takes no lock and reorders the map, which would break an iterator over it.
        return list(self.entries.copy().items())


#: No tenant is trimmed below this share of memory. Past that, the idlest lose everything.
_SMALLEST_SHARE = 1 / 256
_SHELF_OVERHEAD = 800
NO_SHELF = Shelf()


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.shelves: dict[Hashable, Shelf] = {}
        #: Hashes of slots that were evicted lately, to tell an eviction from a cold miss.
        self.evicted: LRUCache[int, bool] = LRUCache(10_000)
        self._lock = threading.Lock()

    def put(self, tenant: Hashable, slot: Hashable, entry: Entry) -> Shelf:
        with self._lock:
            shelf = self.shelves.get(tenant)
            if entry.size > self.capacity / 2:  # It would push out too much, and then itself.
                return shelf or NO_SHELF
            if shelf is None:
                shelf = self.shelves[tenant] = Shelf()
                self.size += _SHELF_OVERHEAD
            replaced = shelf.entries.insert(slot, entry)
            growth = entry.size - (replaced.size if replaced else 0)
            shelf.size += growth
            self.size += growth
            if self.size > self.capacity:
                self._make_room()
            return shelf

    def _make_room(self) -> None:
        """Free a twentieth: what has expired, then from the largest tenants, then the idlest."""
        now, goal, shelves = clock.now(), self.capacity * 0.95, list(self.shelves.values())
        for shelf in shelves:
            entries = shelf.entries
            while entries and entries.peek(entries.least_recently_used()).expires < now:
                self._drop_oldest(shelf)
        shelves.sort(key=attrgetter("size"), reverse=True)
        level = max(_level(shelves, self.size - goal), self.capacity * _SMALLEST_SHARE)
        for shelf in takewhile(lambda shelf: shelf.size > level, shelves):
            self._trim(shelf, level, goal)
        if self.size > goal:
            for shelf in sorted(shelves, key=attrgetter("used")):
                self._trim(shelf, 0, goal)
        for tenant, shelf in list(self.shelves.items()):
            if not shelf.entries:
                del self.shelves[tenant]
                self.size -= _SHELF_OVERHEAD
            elif shelf.dropped > len(shelf.entries):
                shelf.entries, shelf.dropped = LRUCache(0, shelf.items()), 0

    def _trim(self, shelf: Shelf, level: float, goal: float) -> None:
        """Evict until the shelf is down to ``level``, or all memory to ``goal``."""
        while shelf.size > level and self.size > goal:
            self.evicted.insert(hash(self._drop_oldest(shelf)), True)

    def _drop_oldest(self, shelf: Shelf) -> Hashable:
        slot, entry = shelf.entries.popitem()
        shelf.size -= entry.size
        shelf.dropped += 1
        self.size -= entry.size
        return slot

    def entries(self) -> Iterator[tuple[Hashable, Entry]]:
        """Each entry with its tenant, as they are now."""
        for tenant, shelf in list(self.shelves.items()):
            yield from ((tenant, entry) for _, entry in shelf.items())

    def clear(self) -> None:
        with self._lock:
            for shelf in self.shelves.values():
                shelf.entries.clear()  # Open scopes still hold their shelves.
            self.shelves, self.size = {}, 0


def _level(largest_first: list[Shelf], excess: float) -> float:
    """The size to which trimming the largest shelves frees ``excess``."""
    held = level = 0.0
    for count, shelf in enumerate(largest_first, 1):
        held += shelf.size
        level = (held - excess) / count
        if count == len(largest_first) or level >= largest_first[count].size:
            break
    return level


@cache
def memory() -> Memory:
    return Memory(config().PROCESS_MEMORY)


on_reset(memory.cache_clear)
