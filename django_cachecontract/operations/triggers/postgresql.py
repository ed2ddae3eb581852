"""Statement triggers, which look their columns up when they fire and so survive any migration."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ...planning.dependency_keys import digest_of
from .base import (
    EVENTS,
    MAX_PAYLOAD,
    MAX_ROWS,
    PREFIX,
    UNNAMED,
    NotATable,
    Trigger,
    TriggeredTable,
    Triggers,
)

# It runs as its owner, so that a writer needs no rights on the outbox. Its arguments are the
# table's name, then lists of columns to try: all that are watched, then the tenant's alone. It
# leaves out virtual generated columns, which a trigger sees as NULL.
_FUNCTION = """() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $cachecontract$
DECLARE
  change jsonb := jsonb_build_object('table', TG_ARGV[0], 'verb', 'OUTSIDE');
  names jsonb; listed text; source text; images jsonb;
BEGIN
  IF to_regclass({outbox_text}) IS NULL THEN RETURN NULL; END IF;
  FOR attempt IN 1 .. TG_NARGS - 1 LOOP
    SELECT jsonb_agg(lower(attname) ORDER BY attnum),
           string_agg(quote_ident(attname), ', ' ORDER BY attnum)
      INTO names, listed FROM pg_attribute
      WHERE attrelid = TG_RELID AND NOT attisdropped AND attgenerated <> 'v'
        AND TG_ARGV[attempt]::jsonb ? lower(attname);
    CONTINUE WHEN names IS NULL;
    source := concat_ws(' UNION ALL ',
      CASE WHEN TG_OP <> 'INSERT' THEN format('SELECT %s FROM old_rows', listed) END,
      CASE WHEN TG_OP <> 'DELETE' THEN format('SELECT %s FROM new_rows', listed) END);
    EXECUTE format(
      'SELECT jsonb_agg(jsonb_build_array(%s)) FROM (SELECT %s * FROM (%s) a LIMIT %s) b',
      listed, CASE WHEN attempt > 1 THEN 'DISTINCT' END, source, {max_rows} + 1) INTO images;
    IF images IS NULL THEN RETURN NULL; END IF;
    IF jsonb_array_length(images) <= {max_rows} AND length(images::text) < {max_payload} THEN
      change := change || jsonb_build_object('columns', names, 'rows', images);
      EXIT;
    END IF;
  END LOOP;
  -- Not random(), which a session can seed.
  INSERT INTO {outbox} (mark, payload) VALUES (
    -1 - ('x' || left(md5(gen_random_uuid()::text), 15))::bit(60)::bigint, change::text);
  RETURN NULL;
END $cachecontract$"""


class PostgreSQLTriggers(Triggers):
    @property
    def _function(self) -> tuple[str, str]:
        body = _FUNCTION.format(
            outbox=self.outbox,
            outbox_text=self.literal(self.outbox),
            max_rows=MAX_ROWS,
            max_payload=MAX_PAYLOAD,
        )
        return f"{self.prefix}{PREFIX}record_{digest_of(body).hex()}", body

    def triggers(self, target: TriggeredTable) -> Iterator[Trigger]:
        # A statement fires the triggers of the table that it names, which may be a partition.
        family = self.state.query(
            "WITH RECURSIVE family(id) AS (SELECT to_regclass(%s)::oid UNION "
            "SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = id) "
            "SELECT oid::regclass::text, relkind FROM pg_class JOIN family ON oid = id",
            [self.quote(target.db_table)],
        )
        attempts = [c for c in (target.columns, target.tenant_columns) if c]
        lists = [self.literal(json.dumps(columns)) for columns in attempts]
        for table, kind in family:
            if kind not in ("r", "p"):
                raise NotATable
            for event, images in {**EVENTS, "TRUNCATE": []}.items():
                tables = " ".join(f"{image} TABLE AS {image.lower()}_rows" for image in images)
                arguments = [self.literal(target.name), *(lists if images else ())]
                create = (
                    f"CREATE TRIGGER {UNNAMED} AFTER {event} ON {table} "
                    f"{tables and 'REFERENCING'} {tables} FOR EACH STATEMENT "
                    f"EXECUTE FUNCTION {self._function[0]}({', '.join(arguments)})"
                )
                # Also for tools that set session_replication_role to get past foreign keys.
                always = f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {UNNAMED}"
                yield Trigger(table, (create, always))

    def installed(self) -> dict[tuple[str, str], bool]:
        found = self.state.query(
            "SELECT tgrelid::regclass::text, tgname, tgenabled IN ('A', 'O') FROM pg_trigger "
            "JOIN pg_proc ON pg_proc.oid = tgfoid "
            "WHERE tgname ~ %s AND pronamespace::regnamespace::text || '.' = %s",
            [f"^{PREFIX}[0-9a-f]{{16}}$", self.prefix],
        )
        return {(table, name): enabled for table, name, enabled in found}

    def is_visible(self, table: str) -> bool:
        return bool(self.state.query("SELECT pg_table_is_visible(%s::regclass)", [table])[0][0])

    def create(self, trigger: Trigger) -> None:
        function, body = self._function
        if not self.state.query("SELECT to_regproc(%s)", [function])[0][0]:
            self.run(f"CREATE FUNCTION {function}{body}")
            self.run(f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC")
        super().create(trigger)

    def drop(self, table: str, name: str) -> None:
        self.run(f"DROP TRIGGER IF EXISTS {name} ON {table}")

    def tidy(self) -> None:
        unused = self.state.query(
            "SELECT oid::regprocedure::text FROM pg_proc WHERE proname ~ %s "
            "AND pg_has_role(proowner, 'USAGE') AND oid NOT IN (SELECT tgfoid FROM pg_trigger)",
            [f"^{PREFIX}record_[0-9a-f]{{16}}$"],
        )
        for (function,) in unused:
            self.run(f"DROP FUNCTION {function}")
