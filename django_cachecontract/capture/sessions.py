"""Follows the statements that change what table names mean on a connection."""

from __future__ import annotations

from typing import Any

from ..backends.connection_state import ConnectionState
from ..backends.search_path import SearchPath, schema_switching
from ..compat.backends import is_inside_another_statement
from .opaque import Opaque

#: The default search path starts with the schema that has the user's name, if there is one.
_ROLE_IF_IT_MATTERS = (
    "SELECT current_user::text FROM pg_namespace WHERE nspname IN (current_user, session_user)"
)


def follow_schema(state: ConnectionState, statement: Opaque, sql: str, params: Any) -> None:
    path = SearchPath.of(state.connection)
    # The name of the setting may be a parameter.
    configured = str(params).lower() if params and "set_config" in sql.lower() else ""
    sets_role = statement.sets_role or "'role'" in configured
    path.has_changed_role |= sets_role
    if path.is_declared:
        return
    if statement.switches_schema or "search_path" in configured:
        _switch(state, sql, "path", _path(state, sql, params))
    if sets_role and state.connection.vendor == "postgresql":
        role = "".join(name for (name,) in state.query(_ROLE_IF_IT_MATTERS)[:1])
        if role != path.parts.get("role", ""):
            _switch(state, sql, "role", role)


def _path(state: ConnectionState, sql: str, params: Any) -> str:
    if state.connection.vendor == "postgresql" and not state.is_open:
        # The same statement may compute another path each time, or have no effect.
        return ascii(state.query("SELECT current_setting('search_path')")[0][0])
    return ascii((sql, params))


def _switch(state: ConnectionState, sql: str, part: str, value: str) -> None:
    path = SearchPath.of(state.connection)
    schema_switching.add(state.connection.vendor)
    if is_inside_another_statement():
        path.give_up("an execute wrapper chooses it for each statement")
    elif sql.upper().split()[:2] == ["SET", "LOCAL"] and ";" not in sql.rstrip("; \n"):
        path.is_local = state.is_open
    else:
        # Inside a transaction, a rollback would undo it.
        path.parts[part] = None if state.is_open else value
