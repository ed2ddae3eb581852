"""What must be done for a statement, worked out once for the current watches and tables."""

from __future__ import annotations

from collections.abc import Iterable

from django.apps import apps
from django.db.models import Model

from ..backends.connection_state import ConnectionState
from ..backends.databases.facts import TableFacts
from ..contracts.keys import AnyField, stored_as
from ..planning.changes import Change, tenant_columns
from ..planning.tables import column_name, table_name, tables, unique_keys
from ..planning.watches import MAX_COLUMNS_WRITTEN, Watches
from .row_capture import capture_for
from .row_capture.base import Columns, RowCapture
from .statements import Write

#: The kinds of field whose values a database reports in the way that a dependency key spells them.
_REPORTABLE: tuple[str, ...] = (
    "IntegerField",
    "AutoField",
    "BooleanField",
    "DateField",
    "UUIDField",
)
_REPORTABLE += ("CharField", "TextField", "SlugField")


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
    def __init__(
        self, statement: Write, watches: Watches, facts: TableFacts | None, state: ConnectionState
    ) -> None:
        self._statement, self._watches, self._facts = statement, watches, facts
        #: The change when nothing is known of its rows.
        self.whole = Change(statement.table, statement.verb, changed=self._changed())
        cascaded = reached([statement.table], "cascades") if statement.verb == "DELETE" else set()
        # A partition's rows are its parent's too.
        family = (facts.parents | facts.children) if facts else set()
        #: The changes that the database itself makes to other tables.
        self.others = [
            Change(table, "CASCADE") for table in sorted(cascaded | (family & watches.keys()))
        ]
        self.changes = [self.whole, *self.others]
        self.is_watched = any(is_watched(change, watches) for change in self.changes)
        columns = self._columns() if self.is_watched else None
        #: None where the rows can't be known, or needn't be. The statement then runs untouched.
        self.capture: RowCapture | None = capture_for(columns, state) if columns else None

    @classmethod
    def of(
        cls, statement: Write, watches: Watches, facts: TableFacts | None, state: ConnectionState
    ) -> Route:
        alias = state.connection.alias
        route: Route | None = statement.routes.get(alias)
        if route is None or route._watches is not watches or route._facts is not facts:
            route = statement.routes[alias] = cls(statement, watches, facts, state)
        return route

    def _changed(self) -> tuple[str, ...] | None:
        """The columns that may have changed, or None for any."""
        statement, facts = self._statement, self._facts
        if statement.verb != "UPDATE" or (facts and (facts.has_triggers or facts.has_rules)):
            return None
        table = tables().get(statement.table)
        changed = tuple(
            dict.fromkeys([*statement.assigned, *sorted(table.generated if table else ())])
        )
        watches = self._watches.get(statement.table, ())
        spares_some = not watches or not all(watch.affected_by(changed) for watch in watches)
        return changed if spares_some or len(changed) <= MAX_COLUMNS_WRITTEN else None

    def _columns(self) -> Columns | None:
        statement, facts = self._statement, self._facts
        table = tables().get(statement.table)
        if not (table and table.managed and facts) or "*" in statement.returning:
            return None
        # Here RETURNING is refused, or reports other rows than those that were written.
        if facts.is_view or facts.has_rules or facts.row_security:
            return None
        if "SELECT" not in facts.privileges or not facts.columns.keys() >= set(table.primary_key):
            return None
        watches = self._watches.get(statement.table, frozenset())
        wanted = {c for w in watches if w.affected_by(self.whole.changed) for c in w.columns}
        # Another release's watch may name a column that is about to be dropped or changed, and
        # mid-migration the table may lack one of this release's.
        model = _model_of(statement.table)
        usable = map(column_name, filter(_is_reportable, model._meta.local_concrete_fields))
        watched = wanted.intersection(usable, facts.columns)
        may_move = {*statement.assigned, *table.generated}
        if facts.has_triggers:
            may_move = watched
        return Columns(
            statement=statement,
            table=table,
            facts=facts,
            whole=self.whole,
            watched=tuple(sorted(watched, key=lambda c: (c not in table.primary_key, c))),
            tenants=tenant_columns(statement.table, watches),
            moved=frozenset(watched & may_move if statement.assigned else ()),
            is_one_row=statement.listed_rows == 1
            or any(statement.pinned.issuperset(map(column_name, k)) for k in unique_keys(model)),
        )


def _model_of(table: str) -> type[Model]:
    models = apps.get_models(include_auto_created=True)
    return next(m for m in models if table_name(m._meta.db_table) == table and not m._meta.proxy)


def _is_reportable(field: AnyField) -> bool:
    return stored_as(field).get_internal_type().endswith(_REPORTABLE)
