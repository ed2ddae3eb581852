"""Row triggers. ``NOW()`` stands still during a statement, which is how they count its rows."""

from __future__ import annotations

from collections.abc import Iterator

from ...models.bookkeeping import UNNUMBERED
from ...planning.dependency_keys import digest_of
from .base import EVENTS, MAX_ROWS, PREFIX, UNNAMED, RowTriggers, Trigger, TriggeredTable

# Not RAND(), which has too few states, and which a session can seed. MySQL 9.6 has no MD5().
_NEW_ID = "-1 - CAST(CONV(LEFT(SHA2(UUID(), 256), 15), 16, 10) AS SIGNED)"

# Past the limit, one table-wide row covers the statement. Each further row gives it a new id, so
# that it counts even if an earlier statement wrote it after all.
_BODY = """BEGIN
DECLARE new_mark BIGINT DEFAULT {mark};
DECLARE covered BOOL DEFAULT FALSE;
IF NOT ({state}_time <=> CAST(NOW(6) AS CHAR)) THEN
  SET {state}_time = CAST(NOW(6) AS CHAR), {state}_rows = 0;
END IF;
SET {state}_rows = {state}_rows + 1;
IF {state}_rows > {limit} + 1 THEN
  UPDATE {outbox} SET mark = new_mark WHERE mark = {state}_mark AND batch = {unnumbered};
  SET covered = ROW_COUNT() > 0;
END IF;
IF NOT covered THEN
  INSERT INTO {outbox} (mark, payload)
  VALUES (new_mark, IF({state}_rows > {limit}, {wide}, {payload}));
END IF;
SET {state}_mark = new_mark;
END"""


class MariaDBTriggers(RowTriggers):
    def triggers(self, target: TriggeredTable) -> Iterator[Trigger]:
        if not (table := self.find(target.db_table)):
            return
        columns = self.columns(table, target)
        for event, images in EVENTS.items():
            payload = self.payload(target, columns, images, "CHAR")
            yield self._trigger(table, event, target, payload, MAX_ROWS if columns else 0)
        # A cascade fires no trigger, so the deletion that starts it must.
        for parent in filter(None, map(self.find, target.cascaded_from)):
            yield self._trigger(parent, "DELETE", target, self.table_wide(target), 0)

    def _trigger(
        self, table: str, event: str, target: TriggeredTable, payload: str, limit: int
    ) -> Trigger:
        body = _BODY.format(
            # Unqualified, so that a copy of the database writes to its own.
            outbox="cachecontract_outbox",
            state=f"@{PREFIX}{digest_of(table, event, target.name, payload).hex()}",
            mark=_NEW_ID,
            limit=limit,
            unnumbered=UNNUMBERED,
            wide=self.table_wide(target),
            payload=payload,
        )
        head = f"CREATE TRIGGER {UNNAMED} AFTER {event} ON {self.quote(table)} FOR EACH ROW"
        return Trigger(table, (f"{head} {body}",))

    def installed(self) -> dict[tuple[str, str], bool]:
        found = self.state.query(
            "SELECT event_object_table, trigger_name FROM information_schema.triggers "
            "WHERE trigger_schema = DATABASE() AND trigger_name REGEXP %s",
            [f"^{PREFIX}[0-9a-f]{{16}}$"],
        )
        return dict.fromkeys(map(tuple, found), True)
