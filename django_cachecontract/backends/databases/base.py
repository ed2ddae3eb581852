"""What the package needs from a database, where the SQL differs between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.db.transaction import atomic

from ...compat.connections import Connection
from .facts import TableFacts

Query = Callable[..., list[Any]]
#: Migrations create this table last, so where it exists the others do.
LAST_TABLE = "cachecontract_switch"
#: SQLite takes 999 parameters. MariaDB turns a list of 1,000 into a join, which may scan a table.
_MAX_LISTED = 900


def in_parts(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Parts that are each short enough to list in one statement."""
    return (values[start : start + _MAX_LISTED] for start in range(0, len(values), _MAX_LISTED))


class Location(NamedTuple):
    """Where our tables are."""

    #: What goes before their names.
    prefix: str
    #: Whether the connection's role may read them.
    is_readable: bool = True
    #: Whether the outbox has the columns that ``outbox/log.py`` describes as its horizon.
    has_horizon: bool = False


class Dialect:
    begin = "BEGIN"
    #: An outbox row's payload, in a form that can be fetched whatever it holds.
    payload = "payload"
    #: Appended to a SELECT in an unobtrusive transaction, to lock its rows without waiting.
    lock_if_free = " FOR UPDATE"
    #: Goes after the outbox's name, where an UPDATE could lock rows that it only scans.
    by_key = ""
    has_row_security = False
    #: SQL for the schemas in which names are looked up.
    path_sql = "NULL"

    def locate(self, query: Query) -> Location | None:
        """None where our tables don't exist."""
        raise NotImplementedError

    def has_left_its_schema(self, connection: Connection, query: Query) -> bool:
        """Whether something has chosen another schema than the connection started with."""
        return False

    def identity_sql(self, prefix: str) -> str:
        """Two columns: what sets this database apart from its copies, and whether it may lag."""
        raise NotImplementedError

    def identity(self, reported: object) -> str:
        return str(reported)

    def seconds_ago(self, seconds: float) -> str:
        raise NotImplementedError

    def returns_rows(self, connection: Connection, verb: str) -> bool:
        """Whether this kind of statement takes RETURNING."""
        return bool(connection.features.can_return_rows_from_bulk_insert)

    def in_transaction(self, connection: Connection) -> bool | None:
        """What the driver says, or None if it can't tell."""
        return None

    def commits_by_itself(self, sql: str) -> bool:
        """Whether this statement commits an open transaction, without saying so."""
        return False

    def session_state(self, sql: str) -> tuple[str, bool] | None:
        """A state that it enters or leaves, in which a transaction of ours would do harm."""
        return None

    def has_failed(self, connection: Connection) -> bool:
        """Whether COMMIT would roll back."""
        return False

    def isolation(self, connection: Connection, query: Query, *, customised: bool) -> str:
        return "repeatable read"

    def is_busy(self, error: BaseException | None) -> bool:
        """Whether the driver's error means that somebody else holds a lock."""
        return False

    def has_written(self, query: Query) -> bool | None:
        """Whether the open transaction wrote anything, by any means. None if that's unknown."""
        return None

    def table_facts(self, query: Query, tables: Collection[str]) -> dict[str, TableFacts]:
        """The facts of those tables that exist. They are named as SQL would name them."""
        return {}

    def schema_version(self, query: Query, tables: Collection[str]) -> object:
        """Cheap to ask, and different once these tables' definitions are. None if unknown."""
        return None

    def session_key(self, query: Query) -> object:
        """Equal for two connections only if they get the same facts."""
        return None

    def add_outbox_row(self, query: Query, outbox: str, outbox_id: int, payload: str) -> None:
        query(f"INSERT INTO {outbox} (mark, payload) VALUES (%s, %s)", [outbox_id, payload])

    def delete_outbox_rows(self, query: Query, outbox: str, condition: str) -> None:
        """Without meeting the lock on any other row."""
        query(f"DELETE FROM {outbox} WHERE {condition}")

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        """For upkeep. It neither queues behind the application's transactions nor fails them."""
        with atomic(using=connection.alias):
            yield
