"""Takes a connection into the PostgreSQL schema in which a step was added."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ..backends.connection_state import ConnectionState


def can_return_to_schema(state: ConnectionState) -> bool:
    """Whether ``in_schema`` could bring another process to where this connection is now."""
    connection = state.connection
    is_foreign = hasattr(connection, "schema_name") and not hasattr(connection, "set_schema")
    return state.schema is not None and not is_foreign


@contextmanager
def in_schema(state: ConnectionState, schema: str) -> Iterator[None]:
    """Inside a transaction. A tenancy package sets the path for each cursor, so it is asked."""
    connection: Any = state.connection
    if hasattr(connection, "set_schema"):  # django-tenants
        previous = connection.tenant
        connection.set_schema(schema.strip('"'))
        try:
            yield
        finally:
            connection.set_tenant(previous)
    elif state.search_path.is_declared:
        with import_module("django_pgschemas.schema").Schema.create(schema.strip('"')):
            yield
    else:
        [(path,)] = state.query("SHOW search_path")
        with connection.cursor() as cursor:
            cursor.execute("SELECT set_config('search_path', %s, true)", [f"{schema}, {path}"])
            yield
            cursor.execute("SELECT set_config('search_path', %s, true)", [path])
