"""Reads totals: from memory, or from the column, the steps and Redis together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from django import db
from django.db.models import Subquery, Value

from .. import clock, tallies
from ..backends.transaction import Sight
from ..compat.commit_hooks import first_hooks
from ..context import bypass, bypassing, current_scope, next_sequence
from ..models.counters import CounterProgress
from ..planning.dependency_keys import EVERYTHING, canonical, digest_of, purge_key
from ..reads import events
from ..reads.events import Read
from ..reads.outcomes import Reason
from ..reads.source import computing
from . import steps
from .adding import AfterCommit, BoundCounter, Key, Row, watch_of
from .buffer import Buffer
from .totals import Slot, Total, totals


class TotalsRead(BoundCounter):
    def read(self, keys: dict[Key, Key]) -> dict[Key, int]:
        """Units by key. ``keys`` has each key's id."""
        contract, state, scope = self.contract, self.state, current_scope.get()
        if scope and scope.observer:
            is_partitioned = state.schema != "" or self.database.alias != db.DEFAULT_DB_ALIAS
            scope.observer.contract_used(contract, self.tenant, is_partitioned)
        if enclosing := computing.get():
            enclosing.refuse(Reason.UNWATCHED_TABLE)  # No add invalidates anything.
        rows = {key: self.row(key, key_id) for key, key_id in keys.items()}
        hooks = first_hooks(state.connection, AfterCommit)
        own = {key: [adds[row] for adds in hooks if row in adds] for key, row in rows.items()}
        may_cache = (
            self.has_queue
            and self.database.identity
            and self.is_switched_on
            and not bypassing.get()
            and (not state.is_open or self.database.will_run_commit_hooks(state))
        )
        slots = {key: totals().slot(row) for key, row in rows.items()} if may_cache else {}
        found = {key: u for key, slot in slots.items() if (u := self._hit(slot)) is not None}
        hits, misses, bypasses = len(found), len(slots) - len(found), len(rows) - len(slots)
        counts, started = tallies.of(contract.label), perf_counter()
        counts.process += hits
        counts.miss += misses
        counts.bypass += bypasses
        for some in steps.chunks([key for key in rows if key not in found]):
            when, began = self._moment_seen()
            loaded = self._load({key: rows[key].address for key in some})
            ended = next_sequence()
            for key, units in loaded.items():
                found[key] = units - sum(add.written for add in own[key])
                for add in own[key]:
                    add.began = next_sequence()  # It is still uncommitted, so no total has it.
                if key in slots and not state.is_behind:
                    depends = self._dependency_keys(key, keys[key], rows[key])
                    if state.dependency_keys.isdisjoint(depends):
                        total = Total(found[key], when + contract.max_stale, depends, began, ended)
                        totals().replace(slots[key], None, total)
        if events.listeners:
            outcomes = +Counter(process=hits, miss=misses, bypass=bypasses)
            now, seconds = clock.now(), perf_counter() - started
            held = [kept.expires for slot in slots.values() if (kept := slot.total)]
            age = now - min(held) + contract.max_stale if hits and held else 0
            events.tell(
                Read(contract=contract, outcomes=outcomes, reasons=(), age=age, seconds=seconds)
            )
        return {
            key: found[key] + sum(add.written + add.held for add in own[key])
            for key in rows
            if key in found
        }

    def _moment_seen(self) -> tuple[float, int]:
        """The time and the sequence number before which the next query sees every commit."""
        if self.state.sight() is Sight.OLD and (snapshot := self.state.began):
            return snapshot.time, snapshot.sequence
        return clock.now(), next_sequence()

    def _hit(self, slot: Slot) -> int | None:
        if (total := slot.total) is None:
            return None
        heard, scope = self.database.follower.invalidations, current_scope.get()
        if clock.now() >= total.expires or not heard.spared(total.dependency_keys, total.began):
            totals().replace(slot, total, None)
            return None
        if scope and scope.wrote_any(total.dependency_keys[:1]):  # In a transaction run by hand.
            return None
        while scope and scope.parent:
            scope = scope.parent
        may_lack_own_add = slot.unsure > max(total.began, scope.sequence if scope else 0)
        if may_lack_own_add or not self.state.dependency_keys.isdisjoint(total.dependency_keys):
            return None
        return total.units

    def _dependency_keys(self, key: Key, key_id: Key, row: Row) -> list[bytes]:
        contract, tenant, watch = self.contract, self.tenant, watch_of(self.contract)
        values = [
            canonical(part.target.get_db_prep_value(value, self.state.connection))
            for part, value in zip(contract.key_fields, key, strict=True)
        ]
        return [
            digest_of(*row),
            *(watch.key(), watch.key(values[:1]), watch.key(values)),
            *(EVERYTHING, purge_key(contract.label), purge_key(None, tenant)),
            *(purge_key(contract.label, tenant), purge_key(contract.label, tenant, key_id)),
        ]

    def _load(self, addresses: dict[Key, str]) -> dict[Key, int]:
        """The column, the steps and Redis, with each add in exactly one of them."""
        contract, database, state = self.contract, self.database, self.state
        label, keys = contract.label, [*addresses]
        if not self.has_queue:
            return {key: units for key, (units, _) in self._columns(keys, Value(0)).items()}
        # Redis comes first: a buffer that is saved meanwhile is then known by its id.
        buffer = Buffer.of(database, state, label) if contract.max_loss else None
        buffered = buffer.read([*addresses.values()]) if buffer else {}
        digests = [steps.digest(label, address) for address in addresses.values()]
        folds = Subquery(CounterProgress.objects.filter(pk=label).values("folds"))
        while True:  # Until no fold comes between the two queries.
            waiting = steps.waiting(database, state, label, digests)
            columns = self._columns(keys, folds)
            if all((seen or 0) == waiting.folds for _, seen in columns.values()):
                break
        unsaved = [amounts for id, amounts in buffered.items() if not waiting.saved.includes(id)]
        return {
            key: columns[key][0] + waiting.units.get(digest, 0) + sum(a[place] for a in unsaved)
            for place, (key, digest) in enumerate(zip(keys, digests, strict=True))
            if key in columns
        }

    def _columns(self, keys: Sequence[Key], also: Any) -> dict[Key, tuple[int, Any]]:
        contract = self.contract
        with bypass():
            rows = steps.find_rows(contract, self.tenants_rows(), keys, contract.field.name, also)
        return {
            key: (contract.units_in(row[1]), row[2]) for key, row in rows.items() if key in keys
        }
