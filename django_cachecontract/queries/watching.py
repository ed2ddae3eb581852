"""What writers must report on, so that any query of the declared models can be cached."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache, partial

from django.db import connections
from django.db.models import Model

from ..compat.connections import Connection
from ..conf import on_reset
from ..contracts import registry
from ..planning.tables import has_one_spelling, table_name
from ..planning.watches import Watch, watches_of


def declared_watches(connection: Connection, *, outside_writers: bool = False) -> Iterator[Watch]:
    for model, contracts in registry.query_contracts().items():
        if not outside_writers or any(contract.outside_writers for contract in contracts):
            yield from _watches_of(model, connection.alias, registry.revision)


def watches_on(tables: Collection[str], alias: str) -> frozenset[Watch]:
    return frozenset(
        watch
        for model in registry.query_contracts()
        if table_name(model._meta.db_table) in tables
        for watch in _watches_of(model, alias, registry.revision)
    )


@lru_cache(maxsize=10_000)
def _watches_of(model: type[Model], alias: str, revision: int) -> frozenset[Watch]:
    steps = [] if model._meta.auto_created else registry.query_contracts()[model][0].tenant_steps
    one_spelling = partial(has_one_spelling, connection=connections[alias])
    return watches_of(model, one_spelling, steps[0] if steps else None)


on_reset(_watches_of.cache_clear)
