"""Follows the statements that change what table names mean on a connection."""

from __future__ import annotations

import re
from typing import Any

from ..backends.connection_state import ConnectionState, schema_switching
from .statements import Opaque

_SETS_ROLE = re.compile(
    r"\b(?:RE)?SET\s+(?:SESSION\s+|LOCAL\s+)?(?:ROLE|SESSION\s+AUTHORIZATION)\b"
    r"|\b(?:RESET|DISCARD)\s+ALL\b",
    re.IGNORECASE,
)
#: The default search path starts with the schema that has the user's name, if there is one.
_ROLE_IF_IT_MATTERS = (
    "SELECT current_user::text FROM pg_namespace WHERE nspname IN (current_user, session_user)"
)


def follow_schema(state: ConnectionState, statement: Opaque, sql: str, params: Any) -> None:
    if hasattr(state.connection, "schema_name"):  # django-tenants says which it is.
        return
    configured = f"{sql} {params}".lower() if "set_config" in sql.lower() else ""
    if statement.switches_schema or "search_path" in configured:
        _switch(state, sql, "path", _path(state, sql, params))
    may_set_role = "'role'" in configured or _SETS_ROLE.search(sql)
    if may_set_role and state.connection.vendor == "postgresql":
        role = "".join(name for (name,) in state.query(_ROLE_IF_IT_MATTERS)[:1])
        if role != state.namespace.get("role", ""):
            _switch(state, sql, "role", role)


def _path(state: ConnectionState, sql: str, params: Any) -> str:
    if state.connection.vendor == "postgresql" and not state.is_open:
        # The same statement may compute another path each time, or have no effect.
        return ascii(state.query("SELECT current_setting('search_path')")[0][0])
    return ascii((sql, params))


def _switch(state: ConnectionState, sql: str, part: str, value: str) -> None:
    schema_switching.add(state.connection.vendor)
    if sql.upper().split()[:2] == ["SET", "LOCAL"] and ";" not in sql.rstrip("; \n"):
        state.local_namespace = state.is_open
    else:
        # Inside a transaction, a rollback would undo it.
        state.namespace[part] = None if state.is_open else value
