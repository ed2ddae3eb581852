"""What must be done for a statement, worked out once for the current watches and tables."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import msgspec

from ..backends.connection_state import ConnectionState
from ..freshness.database import Database
from ..outbox import log
from ..planning.changes import Change
from ..planning.tables import Table, tables
from ..planning.watches import Watches
from .statements import Write


def is_watched(change: Change, watches: Watches) -> bool:
    return any(watch.affected_by(change.changed) for watch in watches.get(change.table, ()))


def reached(start: Iterable[str], by: str) -> set[str]:
    """The tables that ``Table.cascades`` or ``Table.referrers`` lead to, however indirectly."""
    found: set[str] = set()
    known, todo = tables(), list(start)
    while todo:
        table = known.get(todo.pop())
        new: set[str] = getattr(table, by) - found if table else set()
        found |= new
        todo += new
    return found


class Route:
    def __init__(self, statement: Write, database: Database) -> None:
        self.statement = statement
        self._watches, self._columns = database.catalog.watches, database.columns
        changed = statement.assigned if statement.verb == "UPDATE" else None
        watches = self._watches.get(statement.table, ())
        affected = [watch for watch in watches if watch.affected_by(changed)]
        self._key_columns = {column for watch in affected for column in watch.columns}
        if watches and len(affected) == len(watches):
            changed = None  # Listing the columns would spare nobody.
        #: The change when nothing is known of its rows.
        self.whole = Change(statement.table, statement.verb, changed=changed)
        cascaded = reached([statement.table], "cascades") if statement.verb == "DELETE" else ()
        self.cascades = [Change(table, "CASCADE") for table in sorted(cascaded)]
        self.changes = [self.whole, *self.cascades]
        self.is_watched = any(is_watched(change, self._watches) for change in self.changes)
        self._target: Target | None = None

    @classmethod
    def of(cls, statement: Write, database: Database) -> Route:
        route: Route | None = statement.routes.get(database.alias)
        if (
            route is None
            or route._watches is not database.catalog.watches
            or route._columns is not database.columns
        ):
            route = statement.routes[database.alias] = cls(statement, database)
        return route

    def target(self, state: ConnectionState) -> Target | None:
        """None where the rows can't be known, or needn't be."""
        if self._target or not self._key_columns:
            return self._target
        statement = self.statement
        table = tables().get(statement.table)
        if not (table and table.managed):
            return None
        # Mid-migration, or beside another release, the table may lack a column that is watched.
        existing = self._existing_columns(state)
        if not existing.keys() >= {*table.primary_key, *statement.assigned}:
            self._columns.pop(statement.target, None)
        elif watched := self._key_columns & existing.keys():
            columns = {name: existing[name] for name in [*table.primary_key, *sorted(watched)]}
            self._target = Target(self, table, columns, frozenset(watched))
        return self._target

    def _existing_columns(self, state: ConnectionState) -> dict[str, str]:
        target, connection = self.statement.target, state.connection
        if (known := self._columns.get(target)) is None:
            with state.untracked(), connection.cursor() as cursor:
                cursor.execute(f"SELECT * FROM {target} WHERE 1 = 0", ())
                names = [column[0] for column in cursor.description if "%" not in column[0]]
            known = {name.lower(): connection.ops.quote_name(name) for name in names}
            self._columns[target] = known
        return known


class Target:
    """The columns to learn from a statement's rows."""

    def __init__(
        self, route: Route, table: Table, columns: dict[str, str], watched: frozenset[str]
    ) -> None:
        self.statement = statement = route.statement
        self.whole, self.table = route.whole, table
        #: By lower-case name, as SQL. The primary key comes first.
        self.columns = columns
        #: Those that watches are keyed by.
        self.watched = tuple(name for name in columns if name in watched)
        #: Those that may end with another value than they had.
        self.moved = watched & {*statement.assigned, *(statement.assigned and table.generated)}
        if statement.verb == "INSERT":
            self.is_single_row = statement.listed_rows == 1
        else:
            self.is_single_row = statement.pinned.issuperset(table.primary_key)
        self.returning = f"{statement.returning}, " if statement.returning else ""
        self.fits_one_statement = (
            self.is_single_row
            and not route.cascades
            and not (self.moved and statement.verb == "INSERT")
            and "*" not in statement.returning
            and statement.repeatable
        )

    @cached_property
    def payload_opening(self) -> str:
        columns = msgspec.json.encode(self.watched).decode()
        return f'{self.whole.encode()[:-1]},"columns":{columns},"rows":['

    def as_one_statement(self, prefix: str) -> str:
        """PostgreSQL SQL that locks, writes and records one row, and returns the outbox payload.

        Its parameters are the statement's own, with WHERE's twice if ``moved``, then the payload's
        opening and the mark.
        """
        before, after = self._one_statement
        return f"{before}{log.insert_sql(prefix)}{after}"

    @cached_property
    def _one_statement(self) -> tuple[str, str]:
        statement = self.statement
        images = image = f"json_build_array({', '.join(self.columns[c] for c in self.watched)})"
        sql = statement.body
        if self.moved:
            sql = (
                f"{statement.head} FROM (SELECT {image} AS cc_before FROM {statement.target} "
                f"WHERE {statement.where} FOR NO KEY UPDATE) cc_old WHERE {statement.where}"
            )
            images = f"cc_before, ',', {image}"
        change = f"concat(%s::text, {images}, ']}}') AS cc_change"
        written = f"WITH cc_written AS ({sql} RETURNING {self.returning}{change})"
        record = " SELECT %s, cc_change FROM cc_written"
        if statement.returning:
            return f"{written}, cc_logged AS (", f"{record}) SELECT * FROM cc_written"
        return f"{written} ", f"{record} RETURNING payload"
