"""Removes a tenant's or a row's bytes from every store, rather than only invalidating them.

What an entry or an outbox row holds can't be told from the database, where the row may be gone
or have moved. So erasing takes everything that *could* hold it.
"""

from __future__ import annotations

from django.db.models import Model

from ..backends.connection_state import ConnectionState
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import RedisClient, redis_client
from ..capture.delivery import publish
from ..contracts import registry
from ..contracts.model_contract import ModelContract
from ..counters import controls as counters
from ..freshness.database import Database
from ..models import Outbox
from ..monitoring import statistics
from ..planning.changes import Change
from ..planning.dependency_keys import DEPENDENCY_KEY_BYTES, ERASE, purge_key
from ..planning.tables import table_name
from ..reads import codec
from . import keyspace
from .arguments import ANY_TENANT, find_erased
from .databases import OperationFailed, on_each

#: An entry's names lie within this many bytes of its start.
_HEADER = 64 + codec.MAX_DEPENDENCY_KEYS * DEPENDENCY_KEY_BYTES
_PAGE = 500


def erase(tenant: object = None, model: type[Model] | str | None = None, pk: object = None) -> int:
    """Erase a tenant, or a model's row. Returns how many entries left Redis."""
    tenant_id, row_model = find_erased(tenant, model, pk)
    tables = _tables_of(row_model) if row_model else set()
    names: set[bytes] = set()

    def forget(database: Database, state: ConnectionState) -> None:
        counters.erase(database, state, tenant_id, tables, pk)  # First: a fold writes the outbox.
        if row_model:
            watches = database.catalog.watches
            own = {watch.key() for table in tables for watch in watches.get(table, ())}
        else:
            # A SHARED entry may hold a tenant's data too, and a schema's entries are all SHARED.
            own = {purge_key(tenant=each) for each in (tenant_id, None, ANY_TENANT)}
        names.update(own)
        publish(state, Change.of_keys("ERASE", ERASE, *own))
        if not state.is_open:
            database.drain(state)  # Delivered rows can be widened at no cost to others.
        _widen_outbox(state)

    on_each(forget)
    if row_model:
        statistics.erase_keys(_keyed_by(tables))
    else:
        statistics.erase_tenant(tenant_id)
    redis = redis_client()
    try:
        return _delete_entries(redis, names) if redis else 0
    except RedisUnavailable as error:
        raise OperationFailed(
            "Redis is out of reach, and may still hold the data. No read will get it. "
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


def _keyed_by(tables: set[str]) -> list[str]:
    """The contracts whose keys are values from these tables, or point to their rows."""
    found = []
    for label, contract in registry.contracts().items():
        if isinstance(contract, ModelContract):
            models = [contract.model, *(part.field.related_model for part in contract.key_fields)]
            if any(model and tables & _tables_of(model) for model in models):
                found.append(label)
    return found


def _widen_outbox(state: ConnectionState) -> None:
    """Replace the values in outbox rows with "the whole table", which loses no invalidation."""
    rows = Outbox.objects.using(state.connection.alias)
    remaining = rows.order_by("mark").values_list("mark", "payload")
    with state.untracked():
        page = list(remaining[:_PAGE])
        while page:
            marks: dict[str, list[int]] = {}
            for mark, payload in page:
                if wide := _widened(payload):
                    marks.setdefault(wide, []).append(mark)
            for wide, same in marks.items():
                rows.filter(mark__in=same).update(payload=wide)
            page = list(remaining.filter(mark__gt=page[-1][0])[:_PAGE])


def _widened(payload: str) -> str | None:
    try:
        change = Change.decode(payload)
    except ValueError:
        return "erased"  # Still undecodable, so it still invalidates everything.
    if not change.columns:
        return None
    return Change(change.table, change.verb, changed=change.changed, names=change.names).encode()


def _delete_entries(redis: RedisClient, names: set[bytes]) -> int:
    """Under any database identity: a server that restarted has left entries under its last one."""
    deleted, prefix = 0, f"{redis.key_prefix}cc:".encode()
    for batch in keyspace.scan(redis, prefix):
        keys = [key for key in batch if not key.startswith(prefix + b"{")]
        headers = redis.pipeline([("GETRANGE", k, 0, _HEADER) for k in keys], strict=False)
        doomed = [
            ("UNLINK", key)
            for key, header in zip(keys, headers, strict=True)
            # What can't be looked into may hold anything.
            if not isinstance(header, bytes)
            or not names.isdisjoint(codec.dependency_keys_in(header))
        ]
        deleted += sum(redis.pipeline(doomed))
    return deleted
