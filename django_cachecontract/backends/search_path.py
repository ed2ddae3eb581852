"""Which schema a connection's next statement will use, as far as that can be known beforehand.

A hit runs no statement, so the answer has to come from memory. It is the tenancy package's own
word, or else the last switch that was seen in SQL. Where something may choose the schema only as
a statement runs, there is no answer, and nothing is cached.
"""

from __future__ import annotations

import logging
from importlib import import_module

from ..compat.backends import packages_that_open_cursors
from ..compat.connections import Connection
from ..conf import on_reset

logger = logging.getLogger("django_cachecontract")

#: Vendors on which this process has seen a connection switch schema.
schema_switching: set[str] = set()
#: Aliases on which something switches schema where we can't see it, or only too late.
_unpredictable: set[str] = set()
on_reset(_unpredictable.clear)


class SearchPath:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        #: Stand for the search path and for the role that it may depend on. None is unknown.
        self.parts: dict[str, str | None] = {}
        #: Changed until the transaction ends.
        self.is_local = False
        #: Whether the connection has taken another role, whose privileges may differ.
        self.has_changed_role = False
        # SQLite has no schemas to choose from.
        backend: type = type(connection)
        self._packages = (
            () if connection.vendor == "sqlite" else packages_that_open_cursors(backend)
        )

    @classmethod
    def of(cls, connection: Connection) -> SearchPath:
        known = vars(connection)
        found: SearchPath = known.get("cachecontract_search_path") or known.setdefault(
            "cachecontract_search_path", cls(connection)
        )
        return found

    @property
    def is_declared(self) -> bool:
        """Whether a tenancy package says which schema it will choose."""
        return hasattr(self._connection, "schema_name") or "django_pgschemas" in self._packages

    def current(self) -> str | None:
        """Equal for two connections only if table names mean the same on both. None if unknown."""
        connection = self._connection
        if self.is_declared:
            schema_switching.add(connection.vendor)
            if hasattr(connection, "schema_name"):  # django-tenants, and any backend that copies it
                return str(connection.schema_name)
            return str(import_module("django_pgschemas.schema").get_current_schema().schema_name)
        if self._packages:
            self.give_up(f"{', '.join(self._packages)} may choose it when a cursor opens")
        if connection.alias in _unpredictable:
            return None
        if connection.connection is None and connection.vendor in schema_switching:
            connection.ensure_connection()  # Connecting resets the schema, and may choose another.
        if self.is_local or None in self.parts.values():
            return None
        return f"{self.parts.get('path', '')}{self.parts.get('role', '')}"

    def give_up(self, reason: str) -> None:
        alias = self._connection.alias
        schema_switching.add(self._connection.vendor)
        if alias not in _unpredictable:
            _unpredictable.add(alias)
            logger.warning(
                "Nothing is cached on %r, because its schema isn't known before a read: %s. "
                "Give the connection a schema_name attribute that names it.",
                *(alias, reason),
            )

    def reconnected(self) -> None:
        # A pooled connection keeps whatever schema and role its last user chose.
        is_pooled = bool(getattr(self._connection, "pool", None))
        self.parts = {"path": None} if is_pooled and schema_switching else {}
        self.has_changed_role &= is_pooled

    def transaction_ended(self) -> None:
        self.is_local = False
