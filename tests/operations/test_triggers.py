"""Writes that go past Django, judged by a warm reader with no Celery running."""

import subprocess
import time
from datetime import date
from uuid import UUID

import django
import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.test import override_settings

from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Outbox
from django_cachecontract.operations.triggers.base import MAX_ROWS, TriggeredTable
from django_cachecontract.operations.triggers.postgresql import PostgreSQLTriggers
from django_cachecontract.planning.changes import Change
from tests.app.models import operations as models
from tests.app.models.operations import Depot, Parcel
from tests.harness import find_program
from tests.harness.factories import ShopFactory
from tests.operations.helpers import command, is_cached, read, warm

each_database = pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
on_postgres = pytest.mark.stacks("postgres-redis")
TOKEN, DUE = UUID(int=0xABC), date(2030, 1, 2)
INSERT = "INSERT INTO app_parcel (shop_id, code, route, weight, fragile)"


@pytest.fixture
def parcel(stack):
    values = {"depot": Depot.objects.create(), "token": TOKEN, "due": DUE, "fragile": True}
    found = Parcel.objects.create(shop=ShopFactory(), code='it\'s "é"', **values)
    found.foreign = Parcel.objects.create(shop=ShopFactory(), code="foreign")
    command("drain")
    return found


def outside(stack, *statements):
    cursor = stack.raw_connection().cursor()
    for sql in statements:
        cursor.execute(sql)


def after_a_drain(label, shop, *key):
    command("drain")
    return read(f"app.Parcel.{label}", shop, *key)[0]


def new_changes(before):
    return [Change.decode(row.payload) for row in Outbox.objects.all() if row.mark not in before]


def marks():
    return set(Outbox.objects.values_list("mark", flat=True))


def test_an_outside_write_arrives_within_the_bound(stack, parcel):
    reader, arguments = stack.process(), ("app.Parcel.by_id", parcel.shop_id, parcel.pk)
    reader.call(warm, *arguments)
    before = marks()
    outside(stack, f"UPDATE app_parcel SET weight = 7 WHERE id = {parcel.pk}")
    time.sleep(1 if stack.redis else 0)
    assert reader.call(read, *arguments)[0]["weight"] == 7
    [mark] = marks() - before
    assert mark < 0


@each_database
def test_each_kind_of_write_invalidates_its_own_keys_and_no_others(stack, parcel):
    shop, mine = parcel.shop_id, f"WHERE id = {parcel.pk}"
    reads = {
        "row": ("by_id", shop, parcel.pk),
        "code": ("by_code", shop, parcel.code),
        "kind": ("by_kind", shop, TOKEN, DUE, True),
        "route 1": ("on_route", shop, 1),
        "route 2": ("on_route", shop, 2),
        "route 3": ("on_route", shop, 3),
        "foreign": ("by_id", parcel.foreign.shop_id, parcel.foreign.pk),
    }
    # MariaDB's text has several spellings, so any of the tenant's writes invalidates a code.
    coarse = {"code"} if stack.vendor == "mariadb" else set()
    for sql, expected in [
        (f"UPDATE app_parcel SET route = 2 {mine}", {"row", "code", "kind", "route 1", "route 2"}),
        (f"{INSERT} VALUES ({shop}, 'new', 3, 0, FALSE)", {"route 3", *coarse}),
        ("UPDATE app_depot SET name = 'renamed'", {"row"}),
        ("UPDATE app_parcel SET route = 9 WHERE 1 = 0", set()),
        (f"DELETE FROM app_parcel {mine}", {"row", "code", "kind", "route 2"}),
    ]:
        for label, *arguments in reads.values():
            warm(f"app.Parcel.{label}", *arguments)
        outside(stack, sql)
        command("drain")
        missed = {n for n, (label, *a) in reads.items() if not is_cached(f"app.Parcel.{label}", *a)}
        assert missed == expected, sql


@each_database
def test_a_rollback_leaves_no_trace(stack, parcel):
    before = marks()
    outside(stack, "BEGIN", "UPDATE app_parcel SET weight = 1", "ROLLBACK")
    assert marks() == before


@each_database
def test_bulk_statements_make_few_rows_and_miss_none(stack, parcel):
    shop, count = parcel.shop_id, 20 * MAX_ROWS
    values = ", ".join(f"({shop}, 'bulk {n}', 5, 0, FALSE)" for n in range(count))
    last = f"bulk {count - 1}"
    for sql, weight in [
        (f"{INSERT} VALUES {values}", 0),
        ("UPDATE app_parcel SET weight = 1 WHERE route = 5", 1),
        ("UPDATE app_parcel SET weight = 2 WHERE route = 5", 2),
        ("DELETE FROM app_parcel WHERE route = 5", None),
    ]:
        warm("app.Parcel.by_code", shop, last)
        warm("app.Parcel.by_code", parcel.foreign.shop_id, "foreign")
        before = marks()
        outside(stack, sql)
        assert len(new_changes(before)) <= (1 if stack.vendor == "postgres" else MAX_ROWS + 2)
        assert (after_a_drain("by_code", shop, last) or {}).get("weight") == weight
        if stack.vendor == "postgres":
            assert is_cached("app.Parcel.by_code", parcel.foreign.shop_id, "foreign")


@pytest.mark.stacks("mariadb-redis")
def test_statements_that_share_a_timestamp_are_all_recorded(stack, parcel):
    values = ", ".join(f"({parcel.shop_id}, '{n}', 5, 0, FALSE)" for n in range(2 * MAX_ROWS))
    cursor = stack.raw_connection().cursor()
    cursor.execute(f"{INSERT} VALUES {values}")
    cursor.execute("SET timestamp = UNIX_TIMESTAMP()")
    for weight in (1, 2):
        warm("app.Parcel.by_id", parcel.shop_id, parcel.pk)
        cursor.execute(f"UPDATE app_parcel SET weight = {weight}")
        assert after_a_drain("by_id", parcel.shop_id, parcel.pk)["weight"] == weight


@pytest.mark.stacks("sqlite-embedded", "mariadb-redis")
def test_a_row_that_replace_pushes_out_is_invalidated(stack, parcel):
    foreign = parcel.foreign
    warm("app.Parcel.by_id", foreign.shop_id, foreign.pk)
    replace = INSERT.replace("INSERT", "REPLACE")
    outside(stack, f"{replace} VALUES ({parcel.shop_id}, 'foreign', 1, 0, FALSE)")
    assert after_a_drain("by_id", foreign.shop_id, foreign.pk) is None


@on_postgres
def test_psql_copy_and_truncate_by_a_user_with_no_rights_on_the_outbox(stack, parcel, postgres):
    def psql(sql, text=None):
        address = [f"--host={postgres.host}", f"--port={postgres.port}", "--username=importer"]
        program = [find_program("psql"), "--no-psqlrc", *address, "test_default", "-c", sql]
        subprocess.run(program, input=text, text=True, check=True, capture_output=True)

    outside(stack, "CREATE ROLE importer LOGIN", "GRANT ALL ON app_parcel TO importer")
    stack.callback(outside, stack, "DROP OWNED BY importer", "DROP ROLE importer")
    shop = parcel.shop_id
    assert warm("app.Parcel.by_code", shop, "copied") is None
    columns = "shop_id, code, route, weight, fragile"
    psql(f"COPY app_parcel ({columns}) FROM STDIN CSV", f"{shop},copied,1,4,f\n")
    assert after_a_drain("by_code", shop, "copied")["weight"] == 4
    warm("app.Parcel.by_code", shop, "copied")
    psql("TRUNCATE app_parcel")
    assert after_a_drain("by_code", shop, "copied") is None


@on_postgres
def test_a_new_child_table_needs_triggers_of_its_own(stack, parcel):
    outside(stack, "CREATE TABLE parcel_archive () INHERITS (app_parcel)")
    stack.callback(outside, stack, "DROP TABLE parcel_archive")
    with pytest.raises(CommandError, match="missing or outdated on app_parcel"):
        command("triggers")
    command("triggers", "install")
    warm("app.Parcel.by_code", parcel.shop_id, "old")
    archive = INSERT.replace("app_parcel (", "parcel_archive (id, ")
    outside(stack, f"{archive} VALUES (0, {parcel.shop_id}, 'old', 1, 3, FALSE)")
    assert after_a_drain("by_code", parcel.shop_id, "old")["weight"] == 3


@on_postgres
def test_installing_in_one_schema_spares_the_triggers_of_another(stack):
    outside(stack, "CREATE SCHEMA north", "CREATE TABLE north.app_depot (LIKE app_depot)")
    stack.callback(outside, stack, "DROP SCHEMA north CASCADE")
    stack.connect("default", OPTIONS={"options": "-c search_path=north,public"})
    command("triggers", "install")
    stack.connect("default")
    command("triggers", "install")
    before = marks()
    outside(stack, "INSERT INTO north.app_depot VALUES (1, 'a')", "DELETE FROM north.app_depot")
    outside(stack, "INSERT INTO app_depot (name) VALUES ('b')")
    assert len(new_changes(before)) == 3


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_view_is_reported_as_not_covered(stack):
    outside(stack, "ALTER TABLE app_depot RENAME TO depots")
    outside(stack, "CREATE VIEW app_depot AS SELECT * FROM depots")
    stack.callback(outside, stack, "DROP VIEW app_depot", "ALTER TABLE depots RENAME TO app_depot")
    with pytest.raises(CommandError, match="can't cover app_depot"):
        command("triggers")


@on_postgres
def test_migrate_finishes_for_a_user_who_may_not_create_triggers(stack, caplog):
    command("triggers", "uninstall")
    outside(stack, "CREATE ROLE deployer LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
    stack.callback(command, "triggers", "install")
    stack.callback(outside, stack, "DROP ROLE deployer")
    stack.callback(stack.connect, "default")
    stack.connect("default", USER="deployer")
    call_command("migrate", verbosity=0)
    assert "weren't installed on 'default'" in caplog.text
    with pytest.raises(CommandError, match="permission denied"):
        command("triggers", "install")


def trigger_checks(**options):
    found = run_checks(**options)
    return {each.id for each in found if each.id.endswith("030")}


@each_database
def test_missing_triggers_fail_a_check_and_migrate_installs_them(stack, parcel):
    stack.callback(command, "triggers", "install")
    assert "app_depot, app_parcel" in command("triggers")
    assert trigger_checks(include_deployment_checks=True, databases=["default"]) == set()

    command("triggers", "uninstall")
    warm("app.Parcel.by_id", parcel.shop_id, parcel.pk)
    outside(stack, "UPDATE app_parcel SET weight = 5")
    assert after_a_drain("by_id", parcel.shop_id, parcel.pk)["weight"] == 0
    assert trigger_checks() == set()
    assert trigger_checks(databases=["default"]) == {"cachecontract.W030"}
    assert "cachecontract.E030" in trigger_checks(include_deployment_checks=True)
    with pytest.raises(CommandError, match="triggers install"):
        command("triggers")

    call_command("migrate", verbosity=0, skip_checks=False)
    command("triggers")
    assert after_a_drain("by_id", parcel.shop_id, parcel.pk)["weight"] == 5


@on_postgres
def test_a_disabled_trigger_counts_as_missing(stack):
    outside(stack, "ALTER TABLE app_depot DISABLE TRIGGER USER")
    with pytest.raises(CommandError, match="outdated on app_depot,"):
        command("triggers")
    assert "app_depot" in command("triggers", "install")


@each_database
def test_migrations_can_drop_a_key_column_and_rebuild_a_table(stack, parcel):
    stack.enter_context(
        override_settings(MIGRATION_MODULES={"benchmark": "tests.operations.column_migrations"})
    )
    call_command("migrate", "benchmark", verbosity=0)
    try:
        before = marks()
        outside(stack, "UPDATE app_depot SET name = 'x'", "UPDATE app_parcel SET weight = 2")
        changes = new_changes(before)
        assert {change.table for change in changes} == {"app_depot", "app_parcel"}
        assert all(change.columns and "token" not in change.columns for change in changes)
    finally:
        call_command("migrate", "benchmark", "zero", verbosity=0)
    command("triggers")


@each_database
def test_removing_the_app_leaves_writes_working(stack):
    stack.connect("removed")
    call_command("migrate", "cachecontract", "zero", database="removed", verbosity=0)
    stack.callback(call_command, "migrate", database="removed", verbosity=0)
    stack.raw_connection("removed").cursor().execute("INSERT INTO app_depot (name) VALUES ('a')")
    assert Depot.objects.using("removed").count() == 1


if django.VERSION >= (6, 1):

    @each_database
    def test_a_cascade_in_the_database_is_recorded(stack):
        carton = models.Carton.objects.create(pallet=models.Pallet.objects.create())
        command("drain")
        warm("app.Carton.by_id", None, carton.pk)
        pragma = ["PRAGMA foreign_keys = ON"] * (stack.vendor == "sqlite")
        outside(stack, *pragma, "DELETE FROM app_pallet")
        command("drain")
        assert read("app.Carton.by_id", None, carton.pk)[0] is None


@on_postgres
def test_a_generated_key_is_never_recorded_as_null(stack):
    database, state = open_database("default")
    database.refresh(state)
    kind = "VIRTUAL" if state.connection.pg_version >= 180_000 else "STORED"
    outside(stack, f"CREATE TABLE doubles (a int, b int GENERATED ALWAYS AS (2 * a) {kind})")
    stack.callback(outside, stack, "DROP TABLE doubles")
    vendor = PostgreSQLTriggers(state, database.catalog.prefix)
    for trigger in vendor.triggers(TriggeredTable("doubles", ("a", "b"))):
        vendor.create(trigger)
    before = marks()
    outside(stack, "INSERT INTO doubles VALUES (1)")
    assert [change.rows for change in new_changes(before)] in ([((1,),)], [((1, 2),)])
