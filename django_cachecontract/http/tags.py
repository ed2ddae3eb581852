"""Surrogate keys: how pages and changes find each other at the edge.

A page has a tag for each dependency key of its entries. When those are too many it has coarser
ones, which stand for any change to a tenant's part of a table, to a table, or to anything.
Databases have the same keys for different rows, so a tag also holds its database's identity.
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
from ..planning.watches import Watches
from ..reads.rows import RowSource
from ..reads.summary import ContractReads

TAG_LENGTH = 16
ANY_CHANGE = digest_of("any change")
ANY_PURGE = digest_of("any purge")


@lru_cache(maxsize=20_000)
def tag(key: bytes) -> str:
    """Keyed, or a visitor could tell from a tag which row or tenant it stands for."""
    return salted_hmac(__name__, key, algorithm="sha256").hexdigest()[:TAG_LENGTH]


on_reset(tag.cache_clear)


def located(key: bytes, identity: str | None) -> bytes:
    """The two catch-alls are the whole site's, so they also reach a replaced database's pages."""
    return key if key in (EVERYTHING, ANY_CHANGE) else f"{identity}:".encode() + key


@cache
def _any_in_table(table: str) -> bytes:
    return digest_of("any change", table)


def _any_under(table: str, column: str, value: object) -> bytes:
    return digest_of("any change", table, column, canonical(value))


def of_page(reads: Sequence[ContractReads], room: int) -> list[str]:
    """At most ``room`` tags, as exact as that allows."""
    parts = sorted(
        ((_of(read, _exact(read)), read) for read in reads),
        key=lambda p: len(p[0]),
        reverse=True,
    )
    chosen = [exact for exact, _ in parts]
    keys = {EVERYTHING}.union(*chosen)
    for place, (_, read) in enumerate(parts):
        if len(keys) <= room:
            break
        chosen[place] = _of(read, _coarse(read))
        keys = {EVERYTHING}.union(*chosen)
    if len(keys) > room or ANY_CHANGE in keys:
        keys = {EVERYTHING, ANY_CHANGE}
    return sorted(map(tag, keys))


def _of(read: ContractReads, keys: Iterable[bytes]) -> set[bytes]:
    return {located(key, read.identity) for key in keys}


def _exact(read: ContractReads) -> Iterable[bytes]:
    return _coarse(read) if read.dependency_keys is None else read.dependency_keys


def _coarse(read: ContractReads) -> set[bytes]:
    keys = {ANY_PURGE, *read.purge_keys}
    if read.is_transparent:
        return keys | {_any_in_table(watch.table) for watch in read.source.plan.watches}
    if not isinstance(read.source, RowSource):
        return {ANY_CHANGE}  # A loader may have read other contracts.
    plan = read.source.plan
    try:
        tenant = plan.tenant_parameter(connections[read.alias], read.tenant)
    except SynchronousOnlyOperation:  # MariaDB has to be asked how it stores a UUID.
        return {ANY_CHANGE}
    for watch, parameters in plan.pinned:
        by_tenant = parameters[:1] == (0,)
        keys.add(watch.key())
        if by_tenant:
            keys.add(watch.key([canonical(tenant)]))
        if by_tenant and len(parameters) > 1:
            keys.add(_any_under(watch.table, watch.columns[0], tenant))
        elif any(parameters):
            keys.add(_any_in_table(watch.table))
    return keys | set(map(_any_in_table, plan.linked_tables))


def names_to_purge(changes: Sequence[Change], watches: Watches) -> set[bytes]:
    changes = [change for change in changes if change.verb != "AUDIT"]  # It changes no data.
    keys = log.dependency_keys_of(changes, watches)
    if SWITCHES in keys:  # A contract that was switched off must leave the edge too.
        return {EVERYTHING}
    for change in changes:
        keys.update(_coarse_keys(change, watches))
    return keys | {ANY_CHANGE} if keys else keys


def _coarse_keys(change: Change, watches: Watches) -> Iterable[bytes]:
    if change.names:
        yield ANY_PURGE
    affected = [w for w in watches.get(change.table, ()) if w.affected_by(change.changed)]
    if affected:
        yield _any_in_table(change.table)
    for column in {w.columns[0] for w in affected if len(w.columns) > 1} & set(change.columns):
        place = change.columns.index(column)
        for value in {row[place] for row in change.rows}:
            yield _any_under(change.table, column, value)
