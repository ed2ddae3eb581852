"""Functions that fault tests run, in their own process and in others."""

import os
import signal
import subprocess
import time
import traceback
from unittest import mock

import pytest
from django.db import connections

from django_cachecontract import SHARED, CachedRow, register, tallies, tenant
from django_cachecontract.freshness.database import open_database
from tests.app.models.faults import Memo, Ticket
from tests.harness import die, loads, wait_until
from tests.harness.factories import ShopFactory

DELIVERY = "django_cachecontract.capture.delivery.deliver"
one_of_each = pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")


def new_ticket(text="old", shop_id=None, **values):
    return Ticket.objects.create(text=text, shop_id=shop_id or ShopFactory().pk, **values)


def read(ticket, contract="by_id"):
    """The ticket's text by the cache, or None if it doesn't exist."""
    with tenant(ticket.shop_id):
        found = getattr(Ticket.cached, contract).get_many([ticket.pk])
    return found[ticket.pk].text if found else None


def is_hit(ticket, contract="by_id"):
    with loads() as seen:
        read(ticket, contract)
    return not seen


def warm(ticket, contract="by_id"):
    """Read until it hits, so that a later right answer can't be for want of a cache."""
    wait_until(lambda: is_hit(ticket, contract), "a hit")
    return read(ticket, contract)


def write(ticket, text):
    """Returns whether the delivery succeeded, which on a busy machine it may not."""
    before = tallies.project.events["delivered"]
    Ticket.objects.filter(pk=ticket.pk).update(text=text)
    return tallies.project.events["delivered"] > before


def write_and_deliver(ticket, text):
    wait_until(lambda: write(ticket, text), "a delivery", interval=0.1)


def write_without_delivery(ticket, text):
    with mock.patch(DELIVERY):
        write(ticket, text)


def drain(alias="default"):
    database, transaction = open_database(alias)
    return database.drain(transaction)


def outwait(contract="by_id"):
    time.sleep(getattr(Ticket.cached, contract).contract.max_stale)


def reconnect():
    """What Django does between requests."""
    connections.close_all()


def in_a_fork(function, *args):
    """Returns the child's exit code: 0, 1 for an exception, or minus the signal that killed it."""
    reconnect()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def killed_at(step, function, *args):
    """Run the function in a fork, which gets SIGKILL on reaching the step with that dotted name."""
    with mock.patch(step, die):
        assert in_a_fork(function, *args) == -signal.SIGKILL


def on_redis():
    return bool(open_database("default")[0].follower.stamp.position)


def warm_on_redis(ticket, contract="by_id"):
    """Drained too: on leaving Redis, a process hears again of all since the last drain."""

    def is_warm():
        drain()
        return read(ticket, contract) and on_redis() and is_hit(ticket, contract)

    wait_until(is_warm, "a hit while following Redis")


def own_server(stack, server):
    """Point `default` at a new PostgreSQL with a copy of the stack's database, free to break."""
    shared, name = stack.databases.server, connections["default"].settings_dict["NAME"]
    stack.enter_context(server)
    dump = subprocess.check_output([shared.programs / "pg_dump", "--create", shared.url(name)])
    subprocess.check_output([shared.programs / "psql", "-X", server.url()], input=dump)
    stack.connect("default", PORT=server.port)
    return server


def deploy_memos(**terms):
    """Make this process a release that caches memos."""
    terms = {"tenant": SHARED, "owner": "tests", "max_stale": 0.2, "ttl": 3600} | terms
    register(Memo, CachedRow(name="by_id", key=["pk"], **terms))


def read_memo(memo):
    found = Memo.cached.by_id.get_many([memo.pk])
    return found[memo.pk].text if found else None


def warm_memo(memo):
    def hits():
        with loads() as seen:
            read_memo(memo)
        return not seen

    wait_until(hits, "a hit")
    return read_memo(memo)


def unlist_afterwards(stack):
    """The list of watches outlives a test, so remove what this one's releases add."""
    raw = stack.raw_connection().cursor()
    raw.execute("SELECT MAX(id) FROM cachecontract_watch")
    stack.callback(raw.execute, f"DELETE FROM cachecontract_watch WHERE id > {raw.fetchone()[0]}")
