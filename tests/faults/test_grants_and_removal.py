"""Roles with the manual's grants, and databases that are emptied or lose the app."""

import re
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import DatabaseError, connections, transaction

from django_cachecontract.freshness.database import open_database
from tests.app.models.faults import Memo, Ticket
from tests.faults.tools import drain, new_ticket, one_of_each, read, warm
from tests.harness import ROOT

SITE, IMPORTER = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/removing.md").read_text(), re.DOTALL)
with_roles = pytest.mark.stacks("postgres-redis", "mariadb-redis")


def become(stack, role, *grants):
    run = stack.raw_connection().cursor().execute
    run(f"CREATE USER {role}")
    stack.callback(run, f"DROP USER {role}")
    if stack.vendor == "postgres":
        stack.callback(run, f"DROP OWNED BY {role}")
    for grant in [*(f"GRANT ALL ON {t} TO {role}" for t in ("app_ticket", "app_memo")), *grants]:
        run(grant)
    stack.connect("default", USER=role)


def rename(ticket, text):
    Ticket.objects.filter(pk=ticket.pk).update(text=text)


@pytest.mark.stacks("postgres-embedded")
def test_the_sites_role_caches_writes_and_drains(stack):
    ticket = new_ticket()
    become(stack, "site", SITE)
    assert warm(ticket) == "old"
    rename(ticket, "new")
    drain()
    assert read(ticket) == warm(ticket) == "new"


@with_roles
def test_an_importers_writes_reach_the_site(stack):
    ticket, site = new_ticket(), stack.process()
    site.call(warm, ticket)
    become(stack, "importer", *IMPORTER.strip().splitlines())
    with transaction.atomic():
        rename(ticket, "imported")
    assert site.call(read, ticket) == "imported"


@with_roles
def test_a_role_without_grants_writes_only_what_nobody_caches(stack):
    ticket = new_ticket()
    become(stack, "stranger")
    Memo.objects.create(text="alone")
    transaction.atomic(Memo.objects.create)(text="in a transaction")
    assert Memo.objects.count() == 2
    with pytest.raises(DatabaseError, match="denied"):
        rename(ticket, "unrecorded")
    assert read(ticket) == "old"


OUR_OBJECTS = {
    "sqlite": "SELECT name FROM sqlite_master",
    "postgres": "SELECT relname FROM pg_class UNION SELECT tgname FROM pg_trigger "
    "UNION SELECT proname FROM pg_proc",
    "mariadb": "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() "
    "UNION SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = DATABASE()",
}


@one_of_each
def test_migrating_to_zero_leaves_nothing_of_ours(stack):
    stack.connect("removed")
    cursor = stack.raw_connection("removed").cursor()

    def ours():
        cursor.execute(OUR_OBJECTS[stack.vendor])
        return [name for (name,) in cursor.fetchall() if name.startswith("cachecontract")]

    assert any(re.fullmatch("cachecontract_[0-9a-f]{16}", name) for name in ours())
    stack.callback(call_command, "migrate", "cachecontract", database="removed", verbosity=0)
    call_command("migrate", "cachecontract", "zero", database="removed", verbosity=0)
    assert ours() == []


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded")
def test_a_database_that_is_made_anew_under_its_name_can_be_migrated(stack):
    name = "test_made_anew"
    stack.databases.create(name)
    connections.settings["anew"] = stack.databases.settings(name)
    connections.configure_settings(connections.settings)
    identities = set()
    for _ in range(2):
        call_command("migrate", "cachecontract", database="anew", verbosity=0, skip_checks=True)
        identities.add(open_database("anew")[0].identity)
        connections["anew"].close()
        if stack.vendor == "sqlite":
            (stack.databases.server / f"{name}.sqlite3").unlink()
        else:
            with closing(stack.databases.server.connect()) as server:
                server.execute(f"DROP DATABASE {name}")
        stack.databases.create(name)
    assert len(identities - {None}) == 2
