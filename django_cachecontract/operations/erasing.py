"""Removes a tenant's or a row's bytes from every store, rather than only invalidating them.

What an entry or an outbox row holds can't be told from the database, where the row may be gone
or have moved. So erasing takes everything that *could* hold it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from django.db import router
from django.db.models import Model, QuerySet

from ..declarations import registry
from ..declarations.changes import ERASE, NAME_BYTES, Change, purge_name
from ..declarations.keys import KeyField
from ..declarations.model_terms import ModelContract
from ..declarations.tables import table_name, tables
from ..models import Outbox
from ..monitoring import statistics
from ..reads import codec
from ..stores.database import Database
from ..stores.link import Link, RedisUnavailable, link
from ..stores.transactions import Transaction
from ..writes.delivery import publish
from . import keyspace
from .arguments import find_model, find_tenant
from .databases import OperationFailed, on_each

#: An entry's names lie within this many bytes of its start.
_HEADER = 64 + codec.MAX_NAMES * NAME_BYTES
_PAGE = 500


def erase(tenant: object = None, model: type[Model] | str | None = None, pk: object = None) -> int:
    """Erase a tenant, or a model's row. Returns how many entries left Redis."""
    if (tenant is None) == (model is None) or (model is None) != (pk is None):
        raise ValueError("Name either a tenant, or a model and a primary key.")
    tenant_id = find_tenant(tenant)
    row_model = None if model is None else find_model(model)
    counted = list(_keys_of_row(row_model, pk)) if row_model else []
    names: set[bytes] = set()

    def forget(database: Database, transaction: Transaction) -> None:
        held = _tables_of(row_model) if row_model else None
        if held is None:
            own = {purge_name(None, tenant_id), *_shared_with_tenants(database, transaction)}
        else:
            watches = database.catalog.watches
            own = {watch.name() for table in held for watch in watches.get(table, ())}
        names.update(own)
        publish(transaction, Change.of_names("ERASE", ERASE, *own))
        if not transaction.is_open:
            database.drain(transaction)  # Delivered rows can be widened at no cost to others.
        _widen_outbox(transaction, held)

    on_each(forget)
    if tenant_id is not None:
        statistics.erase(tenant_id=tenant_id)
    for label, key_id in counted:
        statistics.erase(contract=label, key_id=key_id)
    redis = link()
    try:
        return _delete_entries(redis, names) if redis else 0
    except RedisUnavailable as error:
        raise OperationFailed(
            f"Redis is out of reach ({error}), and may still hold the data. No read will get it. "
            "Erase again when Redis is back."
        ) from error


def _tables_of(model: type[Model]) -> set[str]:
    """A row lies in its parents' tables too, and perhaps in its children's."""
    concrete = model._meta.concrete_model or model
    family = [concrete, *concrete._meta.get_parent_list()]
    for member in family:
        links = member._meta.related_objects
        children = [r.related_model for r in links if r.parent_link]
        family += [child for child in children if child not in family]
    return {table_name(member._meta.db_table) for member in family}


def _shared_with_tenants(database: Database, transaction: Transaction) -> Iterator[bytes]:
    """The names of SHARED contracts that read the tenants' table, or one that leads to it."""
    tenants = registry.tenant_model()
    reached = list(_tables_of(tenants)) if tenants else []
    for table in reached:
        reached += tables()[table].referrers.difference(reached)
    for contract in registry.contracts().values():
        if not contract.scoped:
            watches = database.plan(contract, transaction).watches
            if any(watch.table in reached for watch in watches):
                yield purge_name(contract.label)


def _keys_of_row(model: type[Model], pk: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The keys under which the statistics may have counted the row."""
    meta, given = model._meta, tuple(pk) if isinstance(pk, tuple | list) else (pk,)
    if len(given) != len(meta.pk_fields):
        raise ValueError(f"The primary key of {meta.label} has {len(meta.pk_fields)} value(s).")
    known = {
        field.attname: KeyField(field, meta.label).normalise(value)
        for field, value in zip(meta.pk_fields, given, strict=True)
    }
    rows: QuerySet[Any] = QuerySet(model, using=router.db_for_write(model))
    known = rows.filter(**known).values().first() or known
    for contract in registry.contracts().values():
        if isinstance(contract, ModelContract) and _tables_of(contract.model) == _tables_of(model):
            parts = [part.field.attname for part in contract.key_fields]
            if parts and known.keys() >= set(parts):
                yield contract.label, contract.identify(tuple(known[part] for part in parts))[1]


def _widen_outbox(transaction: Transaction, only: Collection[str] | None) -> None:
    """Replace the values in outbox rows with "the whole table", which loses no invalidation."""
    rows = Outbox.objects.using(transaction.connection.alias)
    remaining = rows.order_by("mark").values_list("mark", "payload")
    with transaction:
        page = list(remaining[:_PAGE])
        while page:
            marks: dict[str, list[int]] = {}
            for mark, payload in page:
                if wide := _widened(payload, only):
                    marks.setdefault(wide, []).append(mark)
            for wide, same in marks.items():
                rows.filter(mark__in=same).update(payload=wide)
            page = list(remaining.filter(mark__gt=page[-1][0])[:_PAGE])


def _widened(payload: str, only: Collection[str] | None) -> str | None:
    try:
        change = Change.decode(payload)
    except ValueError:
        return "erased"  # Still undecodable, so it still invalidates everything.
    if not change.columns or (only is not None and change.table not in only):
        return None
    return Change(change.table, change.verb, changed=change.changed, names=change.names).encode()


def _delete_entries(redis: Link, names: set[bytes]) -> int:
    """Under any database identity: a server that restarted has left entries under its last one."""
    deleted, prefix = 0, f"{redis.key_prefix}cc:".encode()
    for batch in keyspace.scan(redis, prefix):
        keys = [key for key in batch if not key.startswith(prefix + b"{")]
        headers = keyspace.send(redis, [("GETRANGE", k, 0, _HEADER) for k in keys], strict=False)
        doomed = [
            ("UNLINK", key)
            for key, header in zip(keys, headers, strict=True)
            # What can't be looked into may hold anything.
            if not isinstance(header, bytes) or not names.isdisjoint(codec.names_in(header))
        ]
        deleted += sum(keyspace.send(redis, doomed))
    return deleted
