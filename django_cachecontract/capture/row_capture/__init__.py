"""Runs a write, and learns the watched columns of its rows as they were before and after.

Values come from the database, under the rows' locks, and never from an instance, which may be
outdated. When they can't be known for sure, the change is widened rather than guessed.
"""

from __future__ import annotations

from ...backends.connection_state import ConnectionState
from .base import Columns, RowCapture
from .mysql import SessionVariables
from .postgresql import OneStatement
from .read_back import ReadBack
from .returning import Returning


def capture_for(columns: Columns, state: ConnectionState) -> RowCapture | None:
    """The database's way to learn these columns, if it has one."""
    verb, connection = columns.statement.verb, state.connection
    kind: type[RowCapture]
    if connection.vendor == "postgresql":
        kind = OneStatement
    elif connection.vendor == "mysql" and verb != "INSERT":
        kind = SessionVariables
    elif state.dialect.returns_rows(connection, verb):
        kind = Returning
    elif connection.vendor == "mysql":
        kind = ReadBack
    else:
        return None
    capture = kind(columns, connection)
    return capture if capture.levels else None
