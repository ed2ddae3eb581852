"""This release, on what the last one stored and beside it."""

import pytest
from django.core.management import call_command
from django.db import connection

from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Log
from django_cachecontract.monitoring import statistics
from django_cachecontract.outbox import log
from tests.app.models.faults import Ticket
from tests.faults.tools import drain, new_ticket, read, warm


def package_has(module):
    from importlib.util import find_spec

    return find_spec(f"django_cachecontract.{module}") is not None


def call_tool(name, pk, shop_id, *args):
    from tests.app.models.faults import Ticket
    from tests.faults import tools

    return getattr(tools, name)(Ticket(pk=pk, shop_id=shop_id), *args)


def drain_it():
    from tests.faults import tools

    tools.drain()


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-embedded")
def test_each_release_invalidates_for_the_other_whichever_numbers_the_outbox(stack):
    ticket, old = new_ticket(), stack.released_process()
    key = (ticket.pk, ticket.shop_id)
    assert package_has("compat") and not old.call(package_has, "compat")
    rows = Ticket.objects.filter(shop=ticket.shop_id)
    many = [Ticket(shop_id=ticket.shop_id) for _ in range(600)]
    Ticket.objects.bulk_create(many)

    for turn, tidy in enumerate([lambda: None, drain, lambda: old.call(drain_it)]):
        for way, changed in [("one", rows.filter(pk=ticket.pk)), ("all", rows)]:
            old.call(call_tool, "warm", *key)
            changed.update(text=f"{way} {turn}")
            tidy()
            assert old.call(call_tool, "read", *key) == f"{way} {turn}"
        warm(ticket)
        old.call(call_tool, "write", *key, f"old {turn}")
        tidy()
        assert read(ticket) == f"old {turn}"


def live_for_a_while():
    from django.core.management import call_command

    from django_cachecontract.monitoring import statistics
    from django_cachecontract.operations import controls
    from tests.faults import tools

    call_command("migrate", verbosity=0, skip_checks=True)
    call_command("migrate", verbosity=0, skip_checks=True, run_syncdb=True)
    ticket = tools.new_ticket()
    tools.warm(ticket)
    controls.set_switch("app.Ticket.brief", "shadow", 40)
    statistics.catch_up()
    tools.write(ticket, "stored")
    return ticket.pk, ticket.shop_id, statistics.summary("app.Ticket.by_id").reads


def stored_rows():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT payload FROM cachecontract_outbox UNION SELECT nonce FROM cachecontract_log "
            "UNION SELECT definition FROM cachecontract_watch"
        )
        return {text for (text,) in cursor.fetchall()}


def upgrade(pk, shop_id):
    before = stored_rows()
    call_command("migrate", "cachecontract", verbosity=0, skip_checks=True)
    database, state = open_database("default")
    page = log.read(state, database.catalog.prefix, Log.objects.get().pruned_through, ())
    return {
        "lost": before - stored_rows(),
        "undecodable": [change for change in page.changes if change.verb == "UNDECODABLE"],
        "has the write": any(change.table == "app_ticket" for change in page.changes),
        "switches": database.catalog.switches,
        "reads": statistics.summary("app.Ticket.by_id").reads,
        "text": warm(Ticket(pk=pk, shop_id=shop_id)),
    }


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded")
def test_what_the_last_release_stored_opens_whole(stack):
    stack.databases.create("test_upgraded")
    settings = {"DATABASES": {"default": stack.databases.settings("test_upgraded")}}
    old, new = stack.released_process(settings=settings), stack.process(settings=settings)
    *key, reads = old.call(live_for_a_while)
    assert reads > 0

    assert new.call(upgrade, *key) == {
        "lost": set(),
        "undecodable": [],
        "has the write": True,
        "switches": {"app.Ticket.brief": ("shadow", 40)},
        "reads": reads,
        "text": "stored",
    }
    old.call(call_tool, "write", *key, "by the old release")
    assert new.call(call_tool, "read", *key) == "by the old release"
