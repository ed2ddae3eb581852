"""Row triggers. The clock stands still during a statement, which is how they tell its rows."""

from __future__ import annotations

from collections.abc import Iterator

from ...models.bookkeeping import UNNUMBERED
from .base import EVENTS, MAX_ROWS, PREFIX, UNNAMED, RowTriggers, Trigger, TriggeredTable

_NEW_ID = "-1 - (random() & 0x3fffffffffffffff)"
_NOW = "strftime('%Y-%m-%d %H:%M:%f', 'now')"


class SQLiteTriggers(RowTriggers):
    def triggers(self, target: TriggeredTable) -> Iterator[Trigger]:
        if not (table := self.find(target.db_table)):
            return
        columns = self.columns(table, target)
        for event, images in EVENTS.items():
            payload = self.payload(target, columns, images, "TEXT")
            yield self._trigger(table, f"AFTER {event}", "", target, payload)
        if not columns:
            return
        # REPLACE deletes the rows that are in its way without firing a trigger.
        wide = self.table_wide(target)
        for event in ("INSERT", "UPDATE"):
            if in_the_way := " OR ".join(self._conflicts(table, event)):
                yield self._trigger(table, f"BEFORE {event}", f"WHEN {in_the_way}", target, wide)

    def _conflicts(self, table: str, event: str) -> Iterator[str]:
        """For each unique index, SQL for whether the new row may collide with another."""
        query = self.state.query
        primary = query("SELECT name, 'BINARY' FROM pragma_table_info(%s) WHERE pk", [table])
        indexes = [primary] + [
            query("SELECT name, coll FROM pragma_index_xinfo(%s) WHERE key", [index])
            for (index,) in query('SELECT name FROM pragma_index_list(%s) WHERE "unique"', [table])
        ]
        conditions = set()
        for index in filter(None, indexes):
            # An expression has no name. Leaving it out finds too many collisions, never too few.
            parts = [(self.quote(name), collation) for name, collation in index if name]
            same = [f"other.{name} = NEW.{name} COLLATE {collation}" for name, collation in parts]
            if event == "UPDATE" and primary:
                pk = [self.quote(name) for name, _ in primary]
                same.append(f"NOT ({' AND '.join(f'other.{name} IS OLD.{name}' for name in pk)})")
            where = " AND ".join(same) or "1"
            conditions.add(f"EXISTS (SELECT 1 FROM {self.quote(table)} AS other WHERE {where})")
        yield from sorted(conditions)

    def _trigger(
        self, table: str, event: str, when: str, target: TriggeredTable, payload: str
    ) -> Trigger:
        outbox, wide = self.outbox, self.table_wide(target)
        last = f"(SELECT MAX(rowid) FROM {outbox})"
        covering = (
            f"rowid > {last} - 20 AND payload = {wide} AND created = {_NOW} "
            f"AND +batch = {UNNUMBERED}"
        )
        is_bulk = f"(SELECT created FROM {outbox} WHERE rowid = {last} - {MAX_ROWS}) = {_NOW}"
        # A new id makes the covering row count even if an earlier statement wrote it after all.
        statement = (
            f"CREATE TRIGGER {UNNAMED} {event} ON {self.quote(table)} {when} BEGIN "
            f"UPDATE {outbox} SET mark = {_NEW_ID} WHERE {covering}; "
            f"INSERT INTO {outbox} (mark, payload) "
            f"SELECT {_NEW_ID}, CASE WHEN {is_bulk} THEN {wide} ELSE {payload} END "
            f"WHERE changes() = 0; END"
        )
        return Trigger(table, (statement,))

    def installed(self) -> dict[tuple[str, str], bool]:
        found = self.state.query(
            "SELECT tbl_name, name FROM sqlite_master WHERE type = 'trigger' AND name GLOB %s",
            [PREFIX + "[0-9a-f]" * 16],
        )
        return dict.fromkeys(map(tuple, found), True)
