"""The parser may fail to understand a statement, but must never misunderstand one."""

import pytest
from django.db import connection, models

from django_cachecontract.capture import statements
from django_cachecontract.capture.opaque import Opaque
from django_cachecontract.capture.statements import Write
from django_cachecontract.planning import lexer
from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.tables import has_one_spelling, tables_read
from django_cachecontract.planning.watches import Watch, by_table

MYSQL_ONLY = ("# ", "`", r"it\'s")


def parse(sql, vendor=None):
    is_mysql = any(part in sql for part in MYSQL_ONLY)
    return statements.parse(sql, vendor or ("mysql" if is_mysql else "postgresql"))


def test_the_orms_update():
    statement = parse(
        'UPDATE "T" SET "a" = %s, "B" = (SELECT 1, \', WHERE \' FROM "u" WHERE "x" = %s) '
        'WHERE ("T"."id" = %s AND NOT ("T"."c" = %s) AND "T"."d" IN (%s)) RETURNING "T"."a"'
    )
    assert (statement.table, statement.assigned, statement.counts) == ("t", ("a", "b"), (2, 3, 0))
    assert (statement.pinned, statement.returning) == ({"id", "d"}, '"T"."a"')


@pytest.mark.parametrize("value", ["'$.a; -- #'", '("b" #>> %s)', r"E'\\'"])
def test_quoted_punctuation_and_json_paths_are_understood(value):
    assert parse(f'UPDATE "t" SET "a" = {value} WHERE "t"."id" = %s').pinned == {"id"}


@pytest.mark.parametrize(
    "where",
    [
        '"t"."id" = %s OR 1 = 1',
        '("t"."id" = %s) OR ("t"."id" = %s)',
        'NOT ("t"."id" = %s)',
        '"t"."id" IN (%s, %s)',
        'COALESCE(x AND "t"."id" = %s AND y, true)',
        '"t"."a" BETWEEN 1 AND "t"."id" = %s',
        '"t"."id" = %s + "t"."a"',
    ],
)
def test_conditions_that_pin_nothing(where):
    statement = parse(f'DELETE FROM "t" WHERE {where}')
    assert isinstance(statement, Write)
    assert statement.pinned == set()


@pytest.mark.parametrize(
    "sql",
    [
        'UPDATE "t" SET "a" = 1; DELETE FROM "u"',
        'UPDATE "t" SET "a" = "u"."a" FROM "u" WHERE "t"."id" = %s',
        'UPDATE "t" SET ("a", "b") = (1, 2)',
        'UPDATE "t" SET "a" = 1, b = 2',
        'UPDATE "t" x SET "a" = 1',
        'UPDATE "t" SET "a" = \'\\\', "b" = \'\' -- \'',
        'UPDATE "t" SET "a" = $$ WHERE $$',
        'UPDATE "t" SET "a" = $$\'$$, "b" = $$\'$$',
        'UPDATE "t" SET "a" = 1 # \'\n, "b" = 2 # \'',
        'UPDATE "t" SET "a" = %(a)s',
        'DELETE FROM "t" USING "u" WHERE "t"."id" = %s',
        'DELETE FROM "t" WHERE CURRENT OF c',
        'DELETE FROM "t" WHERE "a" = 1 LIMIT 1',
        'INSERT INTO "t" ("a") SELECT "a" FROM "u"',
        'INSERT INTO "t" ("a") VALUES (1) ON CONFLICT ("a") DO UPDATE SET b = 1',
        'INSERT OR REPLACE INTO "t" ("a") VALUES (1)',
        "select 1; update t set a = 1",
        "-- select\nupdate t set a = 1",
        "copy t from stdin",
        "/* /* */ select */ update t set a = 1",
        "/* don't */ update t set a = ' */ select'",
        "set statement max_statement_time = 1 for update t set a = 1",
        "with x as (delete from t returning 1) select * from x for update",
    ],
)
def test_other_writes_name_their_table(sql):
    statement = parse(sql)
    assert isinstance(statement, Opaque)
    assert statement.names("t")
    assert not statement.names("t2")


@pytest.mark.parametrize(
    "sql",
    [
        "select * from t for update",
        "/* note */ SELECT updated, deleted_at FROM t",
        "(SELECT 1 FROM t) UNION (SELECT 2 FROM t FOR NO KEY UPDATE)",
        "WITH x AS (SELECT replace(a, 'b', 'c') FROM t) SELECT * FROM x",
        '(SELECT "t"."copy" AS "update" FROM "t") UNION (SELECT "t"."load" FROM "t")',
        "/* note */ SELECT 1 FROM t WHERE action = 'delete' FOR UPDATE /* note */",
        "CREATE INDEX i ON t (a)",
        'SAVEPOINT "t"',
        "-- Load the report\nSELECT id FROM t",
        "WITH x AS (SELECT sum(a) AS load, 'needs update' AS why, copy FROM t) SELECT * FROM x",
        "(SELECT 'call back' FROM t) UNION (SELECT $$; delete from t$$ FROM t)",
        "/* /* nested */ update t set a = 1 */ select 1 from t",
        "explain update t set a = 1",
        "copy (select 1 from t for update) to stdout",
        "lock t in share update exclusive mode",
    ],
)
def test_reads_name_none(sql):
    assert not parse(sql).names("t")


@pytest.mark.parametrize(
    ("vendor", "sql"),
    [
        ("postgresql", r"select '\'; delete from t; --'"),
        ("postgresql", "select 1 # 2; delete from t"),
        ("postgresql", "explain (analyze) delete from t"),
        ("postgresql", "do 'begin delete from t; end'"),
        ("postgresql", "delete from t where a = 'never ends"),
        ("sqlite", "/* /* */ delete from t -- */"),
        ("sqlite", "with x as (select 1) replace into [t] select * from x"),
        ("mysql", "/*!50000 delete from t */"),
        ("mysql", r"select '\'; delete from t; -- '"),
        ("mysql", "select 1--1; delete from t"),
    ],
)
def test_writes_that_another_databases_rules_would_hide(vendor, sql):
    assert parse(sql, vendor).names("t")


@pytest.mark.parametrize("rows", [3, 100_000])
def test_the_orms_bulk_writes_are_understood_at_any_size_from_a_few_tokens(rows):
    values = ", ".join(["(%s, DEFAULT, %s::jsonb)"] * rows)
    insert = f'INSERT INTO "t" ("a", "b", "c") VALUES {values} RETURNING ("t"."id")'
    assert (parse(insert).listed_rows, parse(insert).counts) == (rows, (2 * rows, 0, 0))
    cases, keys = ' WHEN ("t"."id" = %s) THEN %s' * rows, ", ".join(["%s"] * rows)
    update = f'UPDATE "t" SET "a" = (CASE{cases} ELSE NULL END)::int WHERE "t"."id" IN ({keys})'
    found = parse(update)
    assert (found.assigned, found.counts, found.pinned) == (("a",), (2 * rows, rows, 0), set())
    assert found.body == update
    assert all(len(lexer.tokens_of(sql, "postgresql")) < 100 for sql in (insert, update))


def test_an_upsert_as_mysql_spells_it():
    found = parse("INSERT INTO `t` (`a`) VALUES (%s) AS new ON DUPLICATE KEY UPDATE `a` = new.`a`")
    assert (found.assigned, found.listed_rows) == (("a",), 1)


def test_names_and_text_are_not_mistaken_for_commands():
    statement = parse("update t set system = 'create; commit', call = 1 -- don't; rollback")
    assert statement.can_be_wrapped
    assert (statement.changes_schema, statement.controls) == (False, ())


@pytest.mark.parametrize(
    ("sql", "commands"),
    [
        ("begin; do $$ begin update t set a = 1; end $$", ["begin"]),
        ("do $a$ begin perform '$$'; commit; end $a$; commit", ["commit"]),
        ("update t$1 set a = $1; commit", ["commit"]),
        ("create table t (a int); begin; drop table t", ["begin"]),
        ("# that's all\ncommit", ["commit"]),
        (r"select '\'; commit -- '", ["commit"]),
        (r"select 'it\'s; begin', 'it\'s'", []),
        ("xa start 'x'; xa end 'x'; xa commit 'x' one phase", ["begin", "commit"]),
        ('select "a; rollback", `b; end`', []),
        ("begin not atomic do 1; end", []),
        ("if 1 then do 1; end if", []),
        ("create trigger x after insert on t begin select 1; end", []),
    ],
)
def test_transaction_commands_are_told_from_what_looks_like_them(sql, commands):
    assert [kind for kind, _ in parse(sql).controls] == commands


@pytest.mark.parametrize(
    ("sql", "hides"),
    [
        ("update %s set a = 1", True),
        ("delete from public.%(table)s", True),
        ("explain analyze execute prepared", True),
        ("update t set a = %s where b is distinct from %s", False),
        ("update t set \"execute\" = 'execute it'", False),
        ("create trigger x after update on t execute function f()", False),
    ],
)
def test_statements_that_dont_show_their_tables(sql, hides):
    assert parse(sql).hides_tables == hides


@pytest.mark.parametrize("sql", ["reset all", "DISCARD ALL", "/* back */ reset search_path"])
def test_resetting_the_session_switches_schema(sql):
    assert parse(sql).switches_schema


@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ("SELECT ARRAY[(SELECT 1 FROM app_brand)]", ["app_brand"]),
        ("SELECT 1 FROM app_item, public.app_brand", ["app_item", "app_brand"]),
        ("SELECT 1 FROM [main].[app_brand]", ["app_brand"]),
        ('SELECT "app_item"."app_brand", U0."app_brand" AS app_maker FROM app_item', ["app_item"]),
    ],
)
def test_the_tables_that_a_query_reads(sql, tables):
    assert list(tables_read(sql).elements()) == tables


def test_text_with_a_collation_has_several_spellings():
    assert has_one_spelling(models.TextField(), connection)
    assert not has_one_spelling(models.TextField(db_collation="nocase"), connection)


def test_names_are_the_same_in_every_release():
    """Overlapping releases invalidate for each other through these."""
    watch = Watch("shop_product", ("shop_id", "sku"))
    payload = (
        '{"table":"shop_product","verb":"UPDATE","columns":["sku","shop_id"],"rows":[["é",7]]}'
    )
    names = Change.decode(payload).affected_keys(by_table([watch]))
    assert (watch.id, [name.hex() for name in names]) == ("e326a0e6841b96f5", ["0e0538114f806ef1"])


@pytest.mark.parametrize(
    "payload",
    ["", "[]", '{"table":"t"}', '{"table":"t","verb":"X","columns":["a"],"rows":[[]]}',
     '{"table":"t","verb":"X","names":["zz"]}', '{"table":"t","verb":"X","newer":1}'],
)  # fmt: skip
def test_payloads_that_cannot_be_trusted(payload):
    with pytest.raises(ValueError):
        Change.decode(payload)
