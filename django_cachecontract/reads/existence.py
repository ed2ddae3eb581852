"""Answers "no such row" from a Bloom filter, for keys that are probed at random.

A filter is a picture of one tenant's keys, stamped like any entry. It is never updated. Instead,
its "no" becomes an entry with the filter's stamp, which holds only if no change since has touched
that key. So it can't deny a row, and steps aside for exactly the keys that it can't vouch for.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass

from cachebox import LRUCache
from django import db
from rbloom import Bloom

from .. import clock
from ..declarations.changes import canonical
from ..declarations.plans import QueryPlan, rows_of
from ..internals.queries import Compiled
from .loading import moment_of_load
from .sources import run
from .wanted import Reading, Wanted

MAX_KEYS = 1_000_000
FALSE_POSITIVE_RATE = 0.002
#: A filter is built, or built again, only after this many keys that it could have answered.
MISSES_BEFORE_BUILDING = 20
#: For all of one contract's filters in a process.
MAX_BYTES = 16 * 2**20


@dataclass
class Filter:
    keys: Bloom | None = None
    tick: int = 0
    expires: float = clock.NEVER
    #: Keys that turned out to be absent, and that it didn't answer.
    unanswered: int = 0
    #: Building again must not cost more than the misses that it saves.
    threshold: int = MISSES_BEFORE_BUILDING

    @property
    def size(self) -> int:
        return 300 + (self.keys.size_in_bits // 8 if self.keys is not None else 0)


class Filters:
    """One contract's filters, by tenant."""

    def __init__(self) -> None:
        self.by_tenant: LRUCache[object, Filter] = LRUCache(10_000)
        self.building = threading.Lock()


def deny_absent(reading: Reading, wanted: list[Wanted]) -> None:
    filters, plan = reading.binding.filters, reading.binding.plan
    found = filters.by_tenant.get(reading.access.shelf_name) if filters else None
    if found is None or found.keys is None or not reading.prove():
        return
    for each in wanted:
        parameters = plan.parameters(reading.request.connection, reading.access.tenant, each.key)
        if tuple(map(canonical, parameters[1:])) not in found.keys:
            entry = reading.new_entry(
                each, (), each.names, size=0, tick=found.tick, proof=clock.NEVER
            )
            entry.refresh_at = entry.expires = found.expires
            if reading.is_usable(entry):
                reading.events["filtered"] += 1
                reading.answer(each, entry, "process")
                continue
        else:
            found.unanswered -= 1  # A false positive is no reason to build again.


def note_absent(reading: Reading, count: int) -> None:
    binding, plan = reading.binding, reading.binding.plan
    # Where two spellings are one key, or a join decides, the keys' own names prove nothing.
    if not isinstance(plan, QueryPlan) or not plan.keys_have_one_spelling:
        return
    if any(not link.only_selected for link in plan.dependencies.linked):
        return
    filters = binding.filters = binding.filters or Filters()
    found = filters.by_tenant.setdefault(reading.access.shelf_name, Filter())
    found.unanswered = max(found.unanswered, 0) + count
    if found.unanswered < found.threshold or reading.transaction.pending:
        return
    if filters.building.acquire(blocking=False):
        try:
            filters.by_tenant[reading.access.shelf_name] = _build(reading, plan)
            while sum(each.size for each in filters.by_tenant.values()) > MAX_BYTES:
                filters.by_tenant.popitem()
        except db.Error:
            found.unanswered = 0
            if reading.transaction.is_open:
                raise
        finally:
            filters.building.release()


def _build(reading: Reading, plan: QueryPlan) -> Filter:
    contract, connection = plan.contract, reading.request.connection
    stamp, started = moment_of_load(reading)
    columns = [part.field.attname for part in contract.key_fields]
    keys = rows_of(contract, reading.access.tenant).order_by().values_list(*columns)
    rows = run(connection, Compiled(keys[: MAX_KEYS + 1], connection).sql, ())
    reading.events["filter_builds"] += 1
    threshold = max(MISSES_BEFORE_BUILDING, len(rows) // 200)
    if stamp is None or len(rows) > MAX_KEYS:
        return Filter(threshold=threshold * 10)
    bloom = Bloom(max(len(rows), 100), FALSE_POSITIVE_RATE)
    bloom.update(tuple(map(canonical, row)) for row in rows)
    return Filter(bloom, stamp.tick, started + contract.ttl, threshold=threshold)
