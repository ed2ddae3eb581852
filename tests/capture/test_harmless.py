"""A write that works without this app works with it, and looks the same to those who watch it."""

import json
import time
from contextlib import nullcontext
from unittest import mock

import pytest
from django.db import DataError, ProgrammingError, connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_cachecontract import scope, tenant
from django_cachecontract.compat.connections import Replay
from django_cachecontract.context import current_scope
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Outbox
from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.watches import Watch
from tests.app.models.catalog import Diary
from tests.app.models.faults import Ticket
from tests.faults.tools import new_ticket, read, unlist_afterwards, warm

one_of_each = pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-embedded")
on_postgres = pytest.mark.stacks("postgres-embedded")
on_mariadb = pytest.mark.stacks("mariadb-embedded")
in_and_out_of_a_transaction = pytest.mark.parametrize(
    "block", [nullcontext, transaction.atomic], ids=["autocommit", "atomic"]
)


def run(sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchall() if cursor.description else None


def rename(ticket, text="new"):
    return Ticket.objects.filter(pk=ticket.pk).update(text=text)


def recorded_by(write):
    before = list(Outbox.objects.values_list("pk", flat=True))
    write()
    return [Change.decode(row.payload) for row in Outbox.objects.exclude(pk__in=before)]


def rows_of(change):
    return [dict(zip(change.columns, row, strict=True)) for row in change.rows]


@pytest.fixture
def ticket(stack):
    ticket = new_ticket()
    warm(ticket, "patient")
    return ticket


def cached(ticket):
    return read(ticket, "patient")


# Those who watch.


@one_of_each
def test_logs_and_wrappers_see_the_applications_own_statements(stack, ticket):
    def writes(model, **values):
        seen = []

        def watch(execute, sql, params, many, context):
            result = execute(sql, params, many, context)
            if sql.startswith(("INSERT", "UPDATE", "DELETE")) and "cachecontract" not in sql:
                seen.append(("RETURNING" in sql, sql.count(","), context["cursor"].rowcount))
            return result

        with CaptureQueriesContext(connection) as log, connection.execute_wrapper(watch):
            model.objects.filter(pk=987_654).update(text="x")
            model.objects.filter(text="old").update(text="it's 100%")
            model.objects.filter(text="it's 100%").delete()
        table = model._meta.db_table
        return seen, [query["sql"].replace(table, "t") for query in log]

    Diary.objects.create(text="old")
    assert writes(Ticket) == writes(Diary)


@on_mariadb
def test_logging_a_write_survives_a_driver_that_cant_show_its_parameters(stack, ticket):
    # As mysqlclient does for bytes that aren't UTF-8.
    error = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte")
    with (
        mock.patch.object(Replay, "mogrify", side_effect=error, create=True),
        CaptureQueriesContext(connection) as log,
    ):
        assert rename(ticket) == 1
    [logged] = [query["sql"] for query in log]
    assert "UPDATE" in logged and "'new'" in logged and "cachecontract" not in logged
    assert cached(ticket) == "new"


@on_postgres
def test_a_parameter_that_the_driver_refuses_raises_djangos_error_while_logging(stack, ticket):
    with CaptureQueriesContext(connection), pytest.raises(DataError, match="NUL"):
        rename(ticket, "\0")


@on_postgres
def test_the_status_message_is_that_of_the_applications_statement(stack, ticket):
    def messages(model, **values):
        seen = []

        def watch(execute, sql, params, many, context):
            result = execute(sql, params, many, context)
            if sql.startswith(("INSERT", "UPDATE", "DELETE")) and "cachecontract" not in sql:
                seen.append(context["cursor"].statusmessage)
            return result

        with connection.execute_wrapper(watch):
            model.objects.create(text="old", **values)
            model.objects.update(text="new")
            model.objects.all().delete()
        return seen

    expected = ["INSERT 0 1", "UPDATE 2", "DELETE 2"]
    assert messages(Ticket, shop_id=ticket.shop_id) == expected


def commented(execute, sql, *rest):
    return execute(f"{sql} /*controller='index'*/", *rest)


def with_a_statement_first(execute, sql, params, many, context):
    sql = f"SELECT set_config('audit.user', %s, true); {sql}"
    result = execute(sql, ["ann", *(params or ())], many, context)
    while context["cursor"].nextset():
        pass
    return result


@one_of_each
def test_a_wrapper_that_adds_to_a_statement_costs_no_precision(stack, ticket):
    for wrapper in [commented, *[with_a_statement_first] * (stack.vendor == "postgres")]:
        with connection.execute_wrapper(wrapper):
            [change] = recorded_by(lambda: rename(ticket, wrapper.__name__))  # noqa: B023
        assert {row["id"] for row in rows_of(change)} == {ticket.pk}
        assert cached(ticket) == wrapper.__name__


@one_of_each
def test_a_wrapper_that_changes_a_statement_has_its_way(stack, ticket):
    other = new_ticket(shop_id=ticket.shop_id)

    def redirect(execute, sql, params, *rest):
        return execute(sql, ["theirs", ticket.pk] if params[:1] == ("new",) else params, *rest)

    with connection.execute_wrapper(redirect):
        assert len(recorded_by(lambda: rename(other))) == 1
    assert (cached(ticket), cached(other)) == ("theirs", "old")


@on_postgres
def test_a_wrappers_own_failure_never_repeats_the_write(stack, ticket):
    def audit(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if sql.startswith("UPDATE"):
            execute("SELECT no_such_column", None, many, context)
        return result

    with pytest.raises(ProgrammingError), connection.execute_wrapper(audit):
        Ticket.objects.update(lane=F("lane") + 1, text="new")
    assert (Ticket.objects.get().lane, cached(ticket)) == (1, "new")


@pytest.mark.stacks("sqlite-embedded")
def test_sqlites_last_insert_rowid_is_the_applications(stack, ticket):
    for text in "ab":
        new = new_ticket(shop_id=ticket.shop_id)
        rename(ticket, text), rename(new, text)
        assert run("SELECT last_insert_rowid()") == [(new.pk,)]
        assert cached(ticket) == text


@pytest.mark.stacks("postgres-embedded", "mariadb-embedded")
def test_a_write_in_autocommit_holds_its_locks_for_one_round_trip(stack, ticket):
    tickets, sent = Ticket.objects.filter(shop=ticket.shop_id), []

    def note(execute, sql, *rest):
        if not sql.lstrip().startswith("SELECT"):  # Once a second, the catalog is read first.
            sent.append(sql.split()[0])
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        ticket.save()
        tickets.update(lane=F("lane") + 1)
        tickets.filter(code="").update(text="new")
    assert (sent, cached(ticket)) == (["UPDATE"] * 3, "new")


@on_mariadb
def test_a_write_locks_no_row_that_the_plain_statement_wouldnt(stack, ticket):
    theirs = new_ticket()
    Ticket.objects.bulk_create(Ticket(shop_id=ticket.shop_id) for _ in range(300))
    run("ANALYZE TABLE app_ticket")
    run("SET innodb_lock_wait_timeout = 1")
    neighbour = stack.raw_connection().cursor()
    neighbour.execute("BEGIN")
    neighbour.execute(f"UPDATE app_ticket SET text = 'locked' WHERE id = {theirs.pk}")
    with transaction.atomic():
        assert Ticket.objects.filter(shop=ticket.shop_id).update(lane=2) == 301


@on_postgres
def test_a_condition_that_chooses_at_random_is_asked_once(stack, ticket):
    Ticket.objects.bulk_create(Ticket(shop_id=ticket.shop_id) for _ in range(40))
    some = Ticket.objects.filter(pk__in=Ticket.objects.order_by("?")[:5])
    [change] = recorded_by(lambda: some.update(lane=7))
    moved = set(Ticket.objects.filter(lane=7).values_list("pk", flat=True))
    found = {(row["id"], row["lane"]) for row in rows_of(change)}
    assert (len(moved), found) == (5, {(pk, lane) for pk in moved for lane in (0, 7)})


def test_a_scope_knows_that_it_took_a_lock(db):
    def has_locked(sql):
        with scope():
            with scope(), connection.execute_wrapper(lambda *args: None):
                connection.cursor().execute(sql)
            return current_scope.get().has_locked

    assert has_locked("SELECT 1 FROM t FOR NO KEY UPDATE")
    assert has_locked("select 1 from t for\tshare")
    assert has_locked("SELECT pg_try_advisory_xact_lock(1)")
    assert has_locked("select GET_LOCK('a', 1)")
    assert has_locked("LOCK t")
    assert not has_locked("SELECT blocked, format, updated FROM clock")


# PostgreSQL's rules, roles and families of tables.


@pytest.fixture
def role(stack):
    raw = stack.raw_connection()
    raw.execute("CREATE ROLE clerk")
    stack.callback(raw.execute, "DROP OWNED BY clerk; DROP ROLE clerk")
    stack.callback(connection.close)
    return raw


@on_postgres
@in_and_out_of_a_transaction
def test_a_rule(stack, ticket, block):
    run(
        "CREATE RULE soft AS ON DELETE TO app_ticket "
        "DO INSTEAD UPDATE app_ticket SET text = 'gone' WHERE id = OLD.id"
    )
    stack.callback(run, "DROP RULE soft ON app_ticket")
    with block():
        assert Ticket.objects.filter(pk=ticket.pk).delete()[0] == 0
    assert cached(ticket) == "gone"


@on_postgres
@in_and_out_of_a_transaction
def test_a_role_that_may_delete_but_not_update(stack, ticket, role, block):
    role.execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk")
    role.execute("REVOKE UPDATE ON app_ticket FROM clerk")
    run("SET ROLE clerk")
    with block():
        assert Ticket.objects.filter(text="old").delete()[0] == 1
    assert cached(ticket) is None


@on_postgres
@in_and_out_of_a_transaction
def test_a_row_that_its_writer_may_not_read(stack, ticket, role, block):
    role.execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk")
    run("ALTER TABLE app_ticket ENABLE ROW LEVEL SECURITY")
    run("CREATE POLICY anyone ON app_ticket FOR INSERT WITH CHECK (true)")
    stack.callback(role.execute, "DROP POLICY anyone ON app_ticket")
    stack.callback(role.execute, "ALTER TABLE app_ticket DISABLE ROW LEVEL SECURITY")
    run("SET ROLE clerk")
    with block():
        Ticket.objects.bulk_create([Ticket(pk=987_654, shop_id=ticket.shop_id)], None, True)
    run("RESET ROLE")
    assert Ticket.objects.count() == 2


@on_postgres
@in_and_out_of_a_transaction
def test_a_role_with_no_rights_on_our_tables_writes_an_unwatched_one(stack, role, block):
    role.execute("GRANT ALL ON app_diary TO clerk")
    run("SET ROLE clerk")
    stack.forget()
    with block():
        Diary.objects.create()
    assert Diary.objects.count() == 1


@on_postgres
def test_such_a_role_commits_from_an_old_snapshot(stack, role):
    role.execute("GRANT ALL ON app_diary TO clerk")
    run("SET ROLE clerk")
    stack.forget()
    with transaction.atomic():
        run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        Diary.objects.create()
        time.sleep(1.2)  # Its copy of the list of watches is now too old to trust.
    assert Diary.objects.count() == 1


@on_postgres
def test_raw_sql_on_a_tables_child(stack, ticket):
    run("CREATE TABLE archive () INHERITS (app_ticket)")
    stack.callback(run, "DROP TABLE IF EXISTS archive")
    old = Ticket(pk=987_654, shop_id=ticket.shop_id)
    insert = (
        "INSERT INTO archive (id, shop_id, lane, code, text) "
        f"VALUES ({old.pk}, {old.shop_id}, 0, '', 'archived')"
    )
    for sql, text in [
        (insert, "archived"),
        ("update archive set text = 'raw'", "raw"),
        ("""UPDATE "archive" SET "text" = 'quoted'""", "quoted"),
        ("TRUNCATE archive", None),
        (insert, "archived"),
        ("DROP TABLE archive", None),
    ]:
        warm(old, "patient")
        run(sql, ())
        assert cached(old) == text, sql


# Migrations in other processes.


@one_of_each
def test_a_column_that_only_another_release_watches_is_dropped(stack, ticket):
    unlist_afterwards(stack)
    migration = stack.raw_connection().cursor()
    migration.execute("ALTER TABLE app_ticket ADD COLUMN legacy integer")
    stack.forget()
    watch = Watch("app_ticket", ("shop_id", "legacy"))
    database = open_database("default")[0]
    database.watch([watch])
    try:
        [change] = recorded_by(ticket.save)
    finally:
        migration.execute("ALTER TABLE app_ticket DROP COLUMN legacy")
    assert watch.key([str(ticket.shop_id)]) in change.affected_keys(database.catalog.watches)
    with transaction.atomic():
        ticket.save()
        rename(new_ticket()), rename(ticket)
    assert cached(ticket) == "new"


@one_of_each
def test_a_watched_column_goes_away_under_a_running_process(stack, ticket):
    migration = stack.raw_connection().cursor()
    rename(ticket, "before")
    migration.execute("ALTER TABLE app_ticket RENAME COLUMN lane TO gone")
    try:
        assert len(recorded_by(lambda: rename(ticket))) == 1
    finally:
        migration.execute("ALTER TABLE app_ticket RENAME COLUMN gone TO lane")
    assert cached(ticket) == "new"


@on_postgres
def test_a_key_column_becomes_a_decimal(stack, ticket):
    def lane():
        with tenant(ticket.shop_id):
            return [each.text for each in Ticket.cached.in_lane.get(0)]

    migration = stack.raw_connection()
    assert lane() == ["old"]
    migration.execute("ALTER TABLE app_ticket ALTER lane TYPE numeric(10, 2)")
    stack.callback(migration.execute, "ALTER TABLE app_ticket ALTER lane TYPE integer")
    assert rename(ticket) == 1
    assert (cached(ticket), lane()) == ("new", ["new"])


def count_rows(payloads):
    from django_cachecontract.declarations.changes import Change

    return [len(Change.decode(payload).rows) for payload in payloads]


@pytest.mark.stacks("postgres-embedded", "mariadb-embedded")
def test_the_last_release_reads_the_payloads_that_the_database_builds(stack, ticket):
    Outbox.objects.all().delete()
    Ticket.objects.update(lane=1)
    payloads = list(Outbox.objects.values_list("payload", flat=True))
    assert stack.released_process().call(count_rows, payloads) == [2]


def test_a_payload_loses_the_columns_that_keys_cant_be_made_of():
    payload = {"table": "t", "verb": "UPDATE", "columns": ["a", "b"], "rows": [[1, 1.5], [1, 2]]}
    assert Change.decode(json.dumps(payload)) == Change("t", "UPDATE", ("a",), ((1,),))


# MariaDB's session states.


@on_mariadb
@pytest.mark.parametrize(
    ("enter", "leave"),
    [
        (["lock tables app_ticket write"], ["UNLOCK TABLES"]),
        (["lock tables app_ticket write"], ["BEGIN", "ROLLBACK"]),
        (["lock tables app_ticket write"], [None]),
        (["SET autocommit=0", "LOCK TABLE app_ticket WRITE"], ["COMMIT", "UNLOCK TABLES"]),
        (["SET @@autocommit=0"], ["set autocommit = ON"]),
        (["SET @@autocommit=0"], ["COMMIT"]),
        (["XA START 'a'"], ["XA END 'a'", "XA PREPARE 'a'", "XA COMMIT 'a'"]),
    ],
)
def test_a_write_is_recorded_when_the_sessions_state_ends(stack, ticket, enter, leave):
    onlooker = stack.raw_connection().cursor()
    before = onlooker.execute("SELECT 1 FROM cachecontract_outbox")
    for step in enter:
        run(step)
    assert rename(ticket) == 1
    assert cached(ticket) == "new"
    for step in leave:
        run(step) if step else connection.close()
    assert onlooker.execute("SELECT 1 FROM cachecontract_outbox") == before + 1
    assert cached(ticket) == "new"


@on_mariadb
def test_a_write_under_raw_autocommit_off_can_be_rolled_back(stack, ticket):
    run("SET autocommit = 0")
    rename(ticket)
    assert cached(ticket) == "new"
    run("ROLLBACK")
    assert cached(ticket) == Ticket.objects.get().text == "old"


@on_mariadb
def test_a_mode_that_refuses_our_additions(stack, ticket):
    run("SET sql_mode = CONCAT(@@sql_mode, ',SIMULTANEOUS_ASSIGNMENT')")
    assert Ticket.objects.filter(pk=ticket.pk).update(lane=F("lane") + 1, text="new") == 1
    assert (Ticket.objects.get().lane, cached(ticket)) == (1, "new")


# After the commit.


@on_postgres
@in_and_out_of_a_transaction
@pytest.mark.parametrize(
    "step",
    [
        "django_cachecontract.capture.delivery.deliver",
        "django_cachecontract.freshness.database.Database.do_chores",
    ],
)
def test_nothing_is_raised_after_a_commit(stack, ticket, block, step, caplog):
    chores = mock.patch("django_cachecontract.freshness.database.Database.has_chores", True)
    with scope():
        assert cached(ticket) == "old"
        with chores, mock.patch(step, side_effect=KeyError("a fault of ours")), block():
            assert rename(ticket) == 1
        assert cached(ticket) == "new"
    assert "a fault of ours" in caplog.text
