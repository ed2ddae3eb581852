"""The process tier: entries, bounded in bytes and shared fairly between tenants."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import takewhile
from operator import attrgetter
from sys import getsizeof
from typing import Any

from cachebox import LRUCache

from .. import clock
from ..conf import config, on_reset
from ..context import next_sequence


class Entry:
    """A cached value, and what it takes to judge it."""

    __slots__ = (
        "absent",
        "copy",
        "dependency_keys",
        "expires",
        "fresh_as_of",
        "hits",
        "id",
        "key",
        "label",
        "raw",
        "refresh_at",
        "sequence",
        "size",
    )  # fmt: skip
    label: str
    #: As its source takes it, and in plain values.
    key: tuple[Any, ...]
    id: tuple[Any, ...]
    #: What the database returned, or a loader's pickled result.
    raw: Any
    #: Makes the caller's own copy of the value.
    copy: Callable[[], Any]
    absent: bool
    #: What it depends on.
    dependency_keys: tuple[bytes, ...]
    #: It reflects every invalidation up to this one.
    sequence: int
    #: It is known not to have been replaced before this time.
    fresh_as_of: float
    refresh_at: float
    expires: float
    size: int
    hits: int


class TenantPartition:
    """One tenant's entries."""

    __slots__ = ("dropped", "entries", "size", "used")

    def __init__(self) -> None:
        self.entries: LRUCache[Hashable, Entry] = LRUCache(0)
        self.size = 0
        #: The sequence of the latest scope to open it.
        self.used = next_sequence()
        #: Entries that were dropped since the map was made. A map never gives their room back.
        self.dropped = 0

    def items(self) -> list[tuple[Hashable, Entry]]:
        # A hit takes no lock and reorders the map, which would break an iterator over it.
        return list(self.entries.copy().items())


#: No tenant is trimmed below this share of memory. Past that, the idlest lose everything.
_SMALLEST_SHARE = 1 / 256
_PARTITION_OVERHEAD = 800
NO_PARTITION = TenantPartition()
#: Called when memory is cleared, as by an erasure, for whatever else holds users' data.
on_clear: list[Callable[[], object]] = []
#: ``getsizeof()`` is right for these. Any other value counts as this many bytes more.
_FLAT = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, date, datetime, time, timedelta}
)
_UNSEEN_BYTES = 112


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.partitions: dict[Hashable, TenantPartition] = {}
        #: Hashes of slots that were evicted lately, to tell an eviction from a cold miss.
        self.evicted: LRUCache[int, bool] = LRUCache(10_000)
        # Reentrant, because on Python 3.14 a signal handler can leave it held by its own thread.
        self._lock = threading.RLock()

    def put(self, tenant: Hashable, slot: Hashable, entry: Entry) -> TenantPartition:
        with self._lock:
            partition = self.partitions.get(tenant)
            # An entry this large would evict most others, and soon be evicted itself.
            if entry.size > self.capacity / 2:
                return partition or NO_PARTITION
            if partition is None:
                partition = self.partitions[tenant] = TenantPartition()
                self.size += _PARTITION_OVERHEAD
            replaced = partition.entries.insert(slot, entry)
            growth = entry.size - (replaced.size if replaced else 0)
            partition.size += growth
            self.size += growth
            if self.size > self.capacity:
                self._make_room()
            return partition

    def _make_room(self) -> None:
        """Free a twentieth: what has expired, then from the largest tenants, then the idlest."""
        now, goal, partitions = clock.now(), self.capacity * 0.95, list(self.partitions.values())
        for partition in partitions:
            entries = partition.entries
            while entries and entries.peek(entries.least_recently_used()).expires < now:
                self._drop_oldest(partition)
        partitions.sort(key=attrgetter("size"), reverse=True)
        level = max(_level(partitions, self.size - goal), self.capacity * _SMALLEST_SHARE)
        for partition in takewhile(lambda partition: partition.size > level, partitions):
            self._trim(partition, level, goal)
        if self.size > goal:
            for partition in sorted(partitions, key=attrgetter("used")):
                self._trim(partition, 0, goal)
        for tenant, partition in list(self.partitions.items()):
            if not partition.entries:
                del self.partitions[tenant]
            elif partition.dropped > len(partition.entries):
                partition.entries, partition.dropped = LRUCache(0, partition.items()), 0
        # Counted afresh, in case an interrupt came between a change and its accounting.
        self.size = sum(each.size + _PARTITION_OVERHEAD for each in self.partitions.values())

    def _trim(self, partition: TenantPartition, level: float, goal: float) -> None:
        """Evict until the partition is down to ``level``, or all memory to ``goal``."""
        while partition.entries and partition.size > level and self.size > goal:
            self.evicted.insert(hash(self._drop_oldest(partition)), True)

    def _drop_oldest(self, partition: TenantPartition) -> Hashable:
        slot, entry = partition.entries.popitem()
        partition.size -= entry.size
        partition.dropped += 1
        self.size -= entry.size
        return slot

    def entries(self) -> Iterator[tuple[Hashable, Entry]]:
        """Each entry with its tenant, as they are now."""
        for tenant, partition in list(self.partitions.items()):
            yield from ((tenant, entry) for _, entry in partition.items())

    def clear(self) -> None:
        with self._lock:
            for partition in self.partitions.values():
                partition.entries.clear()  # Open scopes still hold their partitions.
            self.partitions, self.size = {}, 0
        for forget in on_clear:
            forget()


def _level(largest_first: list[TenantPartition], excess: float) -> float:
    """The size to which trimming the largest partitions frees ``excess``."""
    held = level = 0.0
    for count, partition in enumerate(largest_first, 1):
        held += partition.size
        level = (held - excess) / count
        if count == len(largest_first) or level >= largest_first[count].size:
            break
    return level


def size_of(value: Any) -> int:
    """The bytes that a raw value holds. It errs high, so that ``PROCESS_MEMORY`` is a cap."""
    if isinstance(value, (tuple, list)):
        parts = value
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    else:
        return getsizeof(value) + (0 if type(value) in _FLAT else _UNSEEN_BYTES)
    each = getsizeof if _FLAT.issuperset(map(type, parts)) else size_of
    return getsizeof(value) + sum(map(each, parts))


@cache
def memory() -> Memory:
    return Memory(config().PROCESS_MEMORY)


on_reset(memory.cache_clear)
