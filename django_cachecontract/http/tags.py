"""Surrogate keys: how pages and changes find each other at the edge.

A page has a tag for each name that its entries depend on. When those are too many it has coarser
ones, which stand for any change to a tenant's part of a table, to a table, or to anything.
Databases have the same names for different rows, so a tag also holds its database's identity.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections
from django.utils.crypto import salted_hmac

from ..conf import on_reset
from ..outbox import log
from ..planning.changes import Change
from ..planning.dependency_keys import EVERYTHING, SWITCHES, canonical, digest_of
from ..planning.plans import Plan
from ..planning.watches import Watches
from ..reads.scoped_cache import ScopedCache
from ..reads.sources import RowSource

TAG_LENGTH = 16
ANY_CHANGE = digest_of("any change")
ANY_PURGE = digest_of("any purge")


@lru_cache(maxsize=20_000)
def tag(name: bytes) -> str:
    """Keyed, or a visitor could tell from a tag which row or tenant it stands for."""
    return salted_hmac(__name__, name, algorithm="sha256").hexdigest()[:TAG_LENGTH]


on_reset(tag.cache_clear)


def located(name: bytes, identity: str | None) -> bytes:
    """The two catch-alls are the whole site's, so they also reach a replaced database's pages."""
    return name if name in (EVERYTHING, ANY_CHANGE) else f"{identity}:".encode() + name


@cache
def _any_in_table(table: str) -> bytes:
    return digest_of("any change", table)


def _any_under(table: str, column: str, value: object) -> bytes:
    return digest_of("any change", table, column, canonical(value))


def of_page(scoped_caches: Sequence[ScopedCache], room: int) -> list[str]:
    """At most ``room`` tags, as exact as that allows."""
    parts = sorted(
        ((_of(scoped_cache, _exact(scoped_cache)), scoped_cache) for scoped_cache in scoped_caches),
        key=lambda p: len(p[0]),
        reverse=True,
    )
    chosen = [exact for exact, _ in parts]
    names = {EVERYTHING}.union(*chosen)
    for place, (_, scoped_cache) in enumerate(parts):
        if len(names) <= room:
            break
        chosen[place] = _of(scoped_cache, _coarse(scoped_cache))
        names = {EVERYTHING}.union(*chosen)
    if len(names) > room or ANY_CHANGE in names:
        names = {EVERYTHING, ANY_CHANGE}
    return sorted(map(tag, names))


def _of(scoped_cache: ScopedCache, names: set[bytes]) -> set[bytes]:
    identity = scoped_cache.bound.database.identity
    return {located(name, identity) for name in names}


def _exact(scoped_cache: ScopedCache) -> set[bytes]:
    if not scoped_cache.memo_is_whole:
        return _coarse(scoped_cache)
    return set().union(*[entry.dependency_keys for entry in list(scoped_cache.memo.values())])


def _coarse(scoped_cache: ScopedCache) -> set[bytes]:
    bound = scoped_cache.bound
    if not isinstance(bound.source, RowSource):
        return {ANY_CHANGE}  # A loader may have read other contracts.
    plan, connection = bound.plan, connections[bound.database.alias]
    try:
        [tenant] = Plan.parameters(plan, connection, scoped_cache.tenant, ())
    except SynchronousOnlyOperation:  # MariaDB has to be asked how it stores a UUID.
        return {ANY_CHANGE}
    purges, watched = bound.tenant_keys(scoped_cache.tenant, tenant)
    names = {ANY_PURGE, *purges, *watched}
    for pinned in plan.dependencies.pinned:
        watch = pinned.watch
        if len(pinned.parameters) > 1 and pinned.parameters[0] == 0:
            names.add(_any_under(watch.table, watch.columns[0], tenant))
        elif any(pinned.parameters):
            names.add(_any_in_table(watch.table))
    return names | {_any_in_table(link.watch.table) for link in plan.dependencies.linked}


def names_to_purge(changes: Sequence[Change], watches: Watches) -> set[bytes]:
    changes = [change for change in changes if change.verb != "AUDIT"]  # It changes no data.
    names = log.dependency_keys_of(changes, watches)
    if SWITCHES in names:  # A contract that was switched off must leave the edge too.
        return {EVERYTHING}
    for change in changes:
        names.update(_coarse_names(change, watches))
    return names | {ANY_CHANGE} if names else names


def _coarse_names(change: Change, watches: Watches) -> Iterable[bytes]:
    if change.names:
        yield ANY_PURGE
    affected = [w for w in watches.get(change.table, ()) if w.affected_by(change.changed)]
    if affected:
        yield _any_in_table(change.table)
    for column in {w.columns[0] for w in affected if len(w.columns) > 1} & set(change.columns):
        place = change.columns.index(column)
        for value in {row[place] for row in change.rows}:
            yield _any_under(change.table, column, value)
