"""Reads tables' facts from PostgreSQL's catalog, by index, since it may hold many schemas."""

from __future__ import annotations

from collections.abc import Collection

from ...planning.tables import table_name
from .base import Query
from .facts import ALL_PRIVILEGES, OUR_TRIGGERS, ColumnFacts, TableFacts, tables_written

_THEIR_TRIGGER = f"NOT tgisinternal AND tgname !~ '{OUR_TRIGGERS}'"
_NAMED = "FROM unnest(%s::text[]) spelling JOIN pg_class c ON c.oid = to_regclass(spelling)"

_TABLES = f"""
SELECT spelling, c.oid::bigint, relnamespace::regnamespace::text, relkind, relrowsecurity,
    relhasrules AND (SELECT count(*) FROM pg_rewrite WHERE ev_class = c.oid AND ev_type <> '1') > 0,
    (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid AND {_THEIR_TRIGGER}) > 0,
    ARRAY(SELECT p FROM unnest(%s::text[]) p WHERE has_table_privilege(c.oid, p))
{_NAMED}"""

_COLUMNS = """
SELECT attrelid::bigint, attname, format_type(atttypid, atttypmod),
    attcollation <> 0
        AND NOT (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation)
        OR coalesce(nullif(typbasetype, 0), atttypid)::regtype::text ~ 'citext|^character$',
    attgenerated <> ''
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
WHERE attrelid = ANY(%s::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""

# An index covers a table's partitions, but not its inheritance children. With another collation
# than its column's, it may tell apart values that a query finds equal.
_UNIQUE_KEYS = """
SELECT indrelid::bigint,
    ARRAY(SELECT lower(attname) FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(indkey))
FROM pg_index JOIN pg_class c ON c.oid = indrelid
WHERE indrelid = ANY(%s::oid[]) AND indisunique AND indisvalid AND indimmediate
    AND indpred IS NULL AND indexprs IS NULL AND (relkind = 'p' OR NOT relhassubclass)
    AND NOT EXISTS (
        SELECT FROM unnest(indkey::int2[], indcollation::oid[]) key(place, compared_by)
        JOIN pg_attribute ON attrelid = c.oid AND attnum = place WHERE compared_by <> attcollation
    )"""

_RELATIVES = """
WITH RECURSIVE family(root, id) AS (
    SELECT {near}, {far} FROM pg_inherits WHERE {near} = ANY(%s::oid[])
    UNION SELECT root, {far} FROM pg_inherits JOIN family ON {near} = id
) SELECT root::bigint, (SELECT lower(relname) FROM pg_class WHERE oid = id) FROM family"""

# Built-in functions have no rows in pg_depend, so any function that a view depends on is one that
# may read tables unseen.
_BEHIND_VIEW = """
WITH RECURSIVE used(id, is_function) AS (
    SELECT %s::oid, false UNION
    SELECT refobjid, refclassid = 'pg_proc'::regclass FROM used
    JOIN pg_class v ON v.oid = id AND v.relkind = 'v' AND NOT is_function
    JOIN pg_rewrite r ON ev_class = id AND ev_type = '1'
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
        AND refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass)
)
SELECT array_agg(lower(relname)) FILTER (WHERE relkind <> 'v'),
    bool_or(is_function OR relkind = 'f'), bool_or(relrowsecurity)
FROM used LEFT JOIN pg_class u ON u.oid = id AND NOT is_function"""

_TRIGGER_BODIES = f"""
SELECT prosrc FROM pg_proc WHERE oid IN (SELECT tgfoid FROM pg_trigger WHERE {_THEIR_TRIGGER})
UNION SELECT substring(pg_get_ruledef(oid) FROM ' DO .*') FROM pg_rewrite WHERE ev_type <> '1'"""

# A catalog row's xmin is the transaction that last changed it.
_CHANGED = "sum((SELECT sum(xmin::text::bigint) FROM {}))"
_VERSION = f"""
SELECT current_user::text, sum(c.xmin::text::bigint),
    {_CHANGED.format("pg_attribute WHERE attrelid = c.oid AND attnum > 0")},
    {_CHANGED.format("pg_index WHERE indrelid = c.oid")},
    {_CHANGED.format("pg_trigger WHERE relhastriggers AND tgrelid = c.oid")},
    {_CHANGED.format("pg_rewrite WHERE relhasrules AND ev_class = c.oid")},
    {_CHANGED.format("pg_inherits WHERE relhassubclass AND inhparent = c.oid")}
{_NAMED}"""


def table_facts(query: Query, tables: Collection[str]) -> dict[str, TableFacts]:
    rows = query(_TABLES, [sorted(ALL_PRIVILEGES), _reachable(query, tables)])
    if not (oids := [row[1] for row in rows]):
        return {}
    written = tables_written((body for (body,) in query(_TRIGGER_BODIES)), "postgresql")
    children = _relatives(query, oids, near="inhparent", far="inhrelid")
    parents = _relatives(query, oids, near="inhrelid", far="inhparent")
    columns: dict[int, dict[str, ColumnFacts]] = {oid: {} for oid in oids}
    for oid, *column in query(_COLUMNS, [oids]):
        columns[oid][column[0].lower()] = ColumnFacts(*column)
    unique_keys: dict[int, set[frozenset[str]]] = {oid: set() for oid in oids}
    for oid, key in query(_UNIQUE_KEYS, [oids]):
        unique_keys[oid].add(frozenset(key))
    found = {}
    for table, oid, schema, kind, row_security, has_rules, has_triggers, privileges in rows:
        behind, is_hidden = (), True
        if kind == "v":
            [(behind, is_hidden, row_security)] = query(_BEHIND_VIEW, [oid])
        family = {table_name(table), *children[oid], *parents[oid]}
        found[table] = TableFacts(
            schema=schema,
            columns=columns[oid],
            is_view=kind in ("v", "f"),
            view_tables=None if is_hidden else frozenset(behind or ()),
            row_security=row_security,
            has_rules=has_rules,
            has_triggers=has_triggers,
            written_by_triggers=bool(written & family),
            privileges=frozenset(privileges),
            unique_keys=frozenset(unique_keys[oid]),
            children=frozenset(children[oid]),
            parents=frozenset(parents[oid]),
        )
    return found


def schema_version(query: Query, tables: Collection[str]) -> object:
    return query(_VERSION, [_reachable(query, tables)])


def _relatives(query: Query, oids: list[int], near: str, far: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {oid: [] for oid in oids}
    for oid, name in query(_RELATIVES.format(near=near, far=far), [oids]):
        found[oid].append(name)
    return found


def _reachable(query: Query, tables: Collection[str]) -> list[str]:
    """Leaves out tables in schemas that the role may not use: looking one up is an error."""
    schemas = {table: table.rpartition('"."')[0][1:] for table in tables}
    usable = {""}
    if any(schemas.values()):
        allowed = "SELECT nspname::text FROM pg_namespace WHERE has_schema_privilege(oid, 'USAGE')"
        usable.update(name for (name,) in query(allowed))
    return [table for table, schema in schemas.items() if schema in usable]
