"""What a scope has read, for those who decide how long its response may be kept."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from .. import clock
from ..context import Scope
from ..contracts.contract import Contract
from .outcomes import Outcome, Reason
from .scoped_cache import ScopedCache
from .source import Source


@dataclass(frozen=True, kw_only=True)
class ContractReads:
    """One scope's reads of one contract, for one tenant, on one database."""

    contract: Contract
    #: That contract, and those of a query's other tables.
    contracts: tuple[Contract, ...]
    source: Source
    is_transparent: bool
    tenant: object
    alias: str
    schema: str | None
    #: The database's own identity, which two aliases may share.
    identity: str | None
    #: Whether the data is a tenant's by the schema that it is in.
    per_schema: bool
    max_stale: float
    ttl: float
    #: Every value was known to be current at this time or later. Infinite if none was cached.
    oldest: float
    #: When the first of the values expires.
    expires: float
    #: Time spent in reads that needed more than memory.
    seconds: float
    #: How reads ended, other than in a hit in memory.
    outcomes: frozenset[tuple[Outcome, Reason | None]]
    #: What the values depend on. None if there were too many to remember.
    dependency_keys: frozenset[bytes] | None
    #: The dependency keys by which operators purge all of this tenant's entries.
    purge_keys: tuple[bytes, ...]
    #: Whether this process has yet to hear of a change to any of the values.
    is_current: bool


def summarise(scope: Scope) -> list[ContractReads]:
    return [_summarise(cache) for cache in list(scope.scoped_caches.values())]


def _summarise(cache: ScopedCache) -> ContractReads:
    bound, entries = cache.bound, list(cache.memo.values())
    dependency_keys = frozenset[bytes]().union(*[entry.dependency_keys for entry in entries])
    return ContractReads(
        contract=bound.contract,
        contracts=bound.contracts,
        source=bound.source,
        is_transparent=bound.source.is_transparent,
        tenant=cache.tenant,
        alias=bound.database.alias,
        schema=bound.schema,
        identity=bound.database.identity,
        per_schema=bound.per_schema,
        max_stale=cache.max_stale,
        ttl=bound.terms.ttl,
        oldest=cache.oldest,
        expires=min((entry.expires for entry in entries), default=inf),
        seconds=cache.seconds,
        outcomes=frozenset(cache.outcomes or ()),
        dependency_keys=dependency_keys if cache.memo_is_whole else None,
        purge_keys=bound.purge_keys(cache.tenant),
        is_current=all(cache.is_valid(entry, clock.NEVER, frozenset()) for entry in entries),
    )
