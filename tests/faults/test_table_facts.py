"""What each database's catalog says about a table, and how a later change is noticed."""

import pytest

from django_cachecontract.freshness.database import open_database
from tests.faults.tools import drain, is_hit, new_ticket, warm, warm_on_redis
from tests.harness import wait_until

pytestmark = pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-redis")


@pytest.fixture
def run(stack):
    """Runs SQL past Django, in a database that has the tables facts_a and facts_b."""
    cursor = stack.raw_connection().cursor()
    for table in ("facts_a", "facts_b"):
        cursor.execute(f"CREATE TABLE {table} (id integer, code varchar(9))")
        stack.callback(
            cursor.execute, f"DROP TABLE {table}" + " CASCADE" * (stack.vendor == "postgres")
        )
    return cursor.execute


def facts(name):
    database, state = open_database("default")
    return database.table(state, name)


def test_a_plain_table_and_a_missing_one(run):
    plain = facts("facts_a")
    assert list(plain.columns) == ["id", "code"]
    assert "(9)" in plain.columns["code"].type
    assert not (plain.is_view or plain.row_security or plain.has_rules or plain.has_triggers)
    assert not plain.columns["id"].merges_spellings
    assert facts("facts_nowhere") is None
    assert facts("facts_a") is plain


def test_a_view_shows_its_tables_through_another_view(stack, run):
    for view, source in [("facts_inner", "facts_a"), ("facts_outer", "facts_inner")]:
        run(f"CREATE VIEW {view} AS SELECT id FROM {source}")
        stack.callback(run, f"DROP VIEW {view}")
    assert facts("facts_outer").is_view
    assert facts("facts_outer").view_tables == {"facts_a"}


def test_a_table_that_a_trigger_writes(stack, run):
    write = "INSERT INTO facts_b (id) VALUES (NEW.id);"
    action = f"BEGIN {write} END"
    if stack.vendor == "postgres":
        body = f"$$ BEGIN {write} RETURN NULL; END $$"
        run(f"CREATE FUNCTION facts_copy() RETURNS trigger LANGUAGE plpgsql AS {body}")
        stack.callback(run, "DROP FUNCTION facts_copy CASCADE")
        action = "EXECUTE FUNCTION facts_copy()"
    run(f"CREATE TRIGGER facts_copy AFTER UPDATE ON facts_a FOR EACH ROW {action}")
    assert (facts("facts_a").has_triggers, facts("facts_a").written_by_triggers) == (True, False)
    assert (facts("facts_b").has_triggers, facts("facts_b").written_by_triggers) == (False, True)


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded")
def test_a_column_that_is_dropped_later_is_noticed(run):
    assert "code" in facts("facts_a").columns
    catalog = open_database("default")[0].catalog
    revision = catalog.revision
    run("ALTER TABLE facts_a DROP COLUMN code")
    wait_until(lambda: "code" not in facts("facts_a").columns)
    assert catalog.revision > revision


@pytest.mark.stacks("sqlite-embedded")
def test_sqlites_collations_are_read_from_the_tables_text(run):
    run("ALTER TABLE facts_a ADD \"Loose\" text DEFAULT 'a, b' COLLATE NOCASE")
    run("ALTER TABLE facts_a ADD exact text DEFAULT 'collate' COLLATE BINARY")
    assert [c.name for c in facts("facts_a").columns.values() if c.merges_spellings] == ["Loose"]


@pytest.mark.stacks("postgres-embedded")
def test_what_only_postgresql_has(stack, run):
    run("ALTER TABLE facts_b INHERIT facts_a")
    run("ALTER TABLE facts_a ENABLE ROW LEVEL SECURITY")
    run("CREATE RULE facts_keep AS ON DELETE TO facts_a DO INSTEAD NOTHING")
    run("ALTER TABLE facts_b ADD padded char(3)")
    run("CREATE VIEW facts_view AS SELECT * FROM facts_a")
    run("CREATE ROLE facts_role LOGIN; GRANT SELECT, DELETE ON facts_a TO facts_role")
    stack.callback(run, "DROP OWNED BY facts_role; DROP ROLE facts_role")
    stack.callback(run, "ALTER TABLE facts_b NO INHERIT facts_a")
    stack.connect("default", USER="facts_role")
    parent, child = facts("facts_a"), facts("facts_b")
    assert (parent.schema, parent.children, child.parents) == ("public", {"facts_b"}, {"facts_a"})
    assert parent.row_security and parent.has_rules and facts("facts_view").row_security
    assert (parent.privileges, child.privileges) == ({"SELECT", "DELETE"}, set())
    assert [c.name for c in child.columns.values() if c.merges_spellings] == ["padded"]


@pytest.mark.stacks("postgres-embedded", "postgres-redis")
def test_a_process_that_only_hits_learns_of_row_security(stack):
    """With Redis, its contract's bound is an hour, so that only the drainer can tell it."""
    ticket, reader, run = new_ticket(), stack.process(), stack.raw_connection().execute
    contract = "patient" if stack.redis else "by_id"
    drain()
    reader.call(warm_on_redis if stack.redis else warm, ticket, contract)
    run("ALTER TABLE app_ticket ENABLE ROW LEVEL SECURITY")
    stack.callback(run, "ALTER TABLE app_ticket DISABLE ROW LEVEL SECURITY")

    def is_refused():
        drain()
        return not any(reader.call(is_hit, ticket, contract) for _ in range(3))

    wait_until(is_refused, interval=0.1)


@pytest.mark.stacks("postgres-embedded")
def test_a_collation_that_ignores_case_on_postgresql(stack, run):
    options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
    run(f"CREATE COLLATION facts_loose ({options})")
    stack.callback(run, "DROP COLLATION facts_loose CASCADE")
    assert not facts("facts_a").columns["code"].merges_spellings
    run("ALTER TABLE facts_a ALTER code TYPE varchar(9) COLLATE facts_loose")
    wait_until(lambda: facts("facts_a").columns["code"].merges_spellings)
