"""Finds live entries, in Redis or in this process's memory, together with their keys."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry, memory
from ..context import detached
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.model_contract import ModelContract
from ..contracts.queries_contract import QueriesContract
from ..freshness.database import Database
from ..planning.plans import Key
from ..reads import codec
from ..reads.reader import reader_for, readers_of
from ..reads.scoped_cache import ScopedCache
from . import keyspace

#: Of its own, so that a program's seeded sequence isn't disturbed.
_random = random.Random()


def can_reload(contract: Contract) -> bool:
    """Whether a tenant and a key are all that a load needs. What it varies by isn't kept."""
    return isinstance(contract, ModelContract) and not contract.vary


class Gone(LookupError):
    """The entry has left memory, or belongs to a schema that the connection isn't in."""


@dataclass(frozen=True)
class Specimen:
    contract: Contract
    tenant: object
    key: Key
    raw: Any
    #: Its key and bytes in Redis, or its entry in memory.
    found: tuple[bytes, bytes] | Entry

    @property
    def key_id(self) -> Key:
        found = self.found
        return found.id if isinstance(found, Entry) else self.contract.identify((self.key,))[1]

    def open(self) -> tuple[ScopedCache, ConnectionState]:
        with detached(self.tenant):
            if isinstance(self.contract, QueriesContract):
                # There is a reader for each set of tables, and a query names its own database.
                for reader in readers_of(self.contract.label):
                    for alias, _ in list(reader.binder.known.copy()):
                        cache, state = reader.open(alias, self.tenant)
                        if self.belongs_to(cache):
                            return cache, state
                raise Gone
            return reader_for(self.contract).open()

    def belongs_to(self, scoped_cache: ScopedCache) -> bool:
        """False for the entry of another release, database or schema, which can't be judged."""
        if isinstance(self.found, Entry):
            return scoped_cache.in_memory(self.key_id) is self.found
        return (
            bool(scoped_cache.follower.ledger)
            and scoped_cache.redis_key(self.key_id) == self.found[0]
        )

    def is_served(self, scoped_cache: ScopedCache) -> bool:
        """Whether it has outlived every change that this process has heard of."""
        if isinstance(self.found, Entry):
            return scoped_cache.is_valid(self.found, clock.now(), frozenset())
        key, blob = self.found
        return keyspace.valid_entries(scoped_cache.follower, [key]) == {key: blob}


def from_blob(contract: Contract, key: bytes, blob: object) -> Specimen | None:
    unsealed = codec.unseal(key, blob) if isinstance(blob, bytes) else None
    if not (unsealed and unsealed[3] and isinstance(blob, bytes)):
        return None
    _, raw, _, (tenant, values) = unsealed
    return Specimen(contract, tenant, values, raw, (key, blob))


def in_memory(labels: Collection[str]) -> Iterator[tuple[object, Entry]]:
    """These contracts' entries, each with its tenant as text."""
    partition: Any
    for partition, entry in memory().entries():
        if entry.label in labels:
            yield partition[1], entry


def from_entry(tenant: object, entry: Entry) -> Specimen:
    return Specimen(registry.contracts()[entry.label], tenant, entry.key, entry.raw, entry)


def sample_memory(labels: Collection[str], size: int) -> list[Specimen]:
    """Up to ``size`` entries of each contract, in random order."""
    held, taken = list(in_memory(labels)), dict.fromkeys(labels, 0)
    _random.shuffle(held)
    chosen = []
    for tenant, entry in held:
        taken[entry.label] += 1
        if taken[entry.label] <= size:
            chosen.append(from_entry(tenant, entry))
    return chosen


def sample_redis(database: Database, labels: Collection[str], size: int) -> Iterator[Specimen]:
    """Up to ``size`` entries of each contract, chosen evenly in one pass over the keys."""
    follower = database.follower
    if follower.ledger is None:
        return
    prefix = follower.ledger.entry_prefix
    chosen: dict[str, list[bytes]] = {label: [] for label in labels}
    met = dict.fromkeys(labels, 0)
    for batch in keyspace.scan(follower.ledger.redis, prefix):
        for key in batch:
            label = key.removeprefix(prefix).rpartition(b":")[0].decode(errors="replace")
            if label in chosen:
                met[label] += 1
                if met[label] <= size:
                    chosen[label].append(key)
                elif (place := _random.randrange(met[label])) < size:
                    chosen[label][place] = key
    for label, keys in chosen.items():
        for key, blob in (keyspace.valid_entries(follower, sorted(set(keys))) or {}).items():
            if specimen := from_blob(registry.contracts()[label], key, blob):
                yield specimen
