"""A clock and a loader under the test's control, and crowds of readers."""

import asyncio
import re
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.conf import settings
from django.db import connections
from django.db.backends.utils import CursorWrapper
from django.test import override_settings

from django_cachecontract import clock, scope, tallies, tenant
from django_cachecontract.backends.redis.client import RedisClient, redis_client
from django_cachecontract.capture.delivery import publish
from django_cachecontract.freshness.database import open_database
from django_cachecontract.planning.changes import Change
from django_cachecontract.reads.single_flight import Claim
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.waiting import PATIENCE

IS_LOAD = re.compile(r"""SELECT .*\bFROM ["`]app_(spare|quote|quotenote|\w*tariff|band)["`]""")


def configure(stack, **options):
    """Change CACHECONTRACT until the test ends. Processes that start later inherit it."""
    stack.enter_context(override_settings(CACHECONTRACT=settings.CACHECONTRACT | options))


def advance(seconds):
    """Move this process's clock on."""
    now = clock.now
    clock.now = lambda: now() + seconds


def read(spare, contract="by_id", how="sync"):
    """The name that a new scope sees."""
    reader = getattr(Spare.cached, contract)
    with scope(), tenant(spare.shop_id):
        return (reader.get if how == "sync" else async_to_sync(reader.aget))(spare.pk).name


def rename(spare, name="new"):
    Spare.objects.filter(pk=spare.pk).update(name=name)


def purge(name):
    publish(open_database("default")[1], Change.of_keys("PURGE", name))


def drain():
    database, transaction = open_database("default")
    database.drain(transaction)


def events(contract="by_id"):
    return tallies.of(f"app.Spare.{contract}").as_counter()


def follows_redis():
    return bool(open_database("default")[0].follower.stamp.position)


def settle():
    """Do what only a process's first read does, so that later counts are exact."""

    def has_joined():
        with tenant(0):
            Spare.cached.in_bin.get(-1)
        return follows_redis() or not redis_client()

    wait_until(has_joined, "this process to follow Redis")


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
        finally:
            connections.close_all()

    threading.Thread(target=run, daemon=True).start()
    return future


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def crowd(spare, count, contract="by_id", how="sync"):
    """The names that concurrent readers see: threads, or coroutines as an ASGI server runs them."""
    if how == "sync":
        return results([in_thread(read, spare, contract) for _ in range(count)])

    async def everyone():
        return await asyncio.gather(*(request(spare, contract) for _ in range(count)))

    return asyncio.run(everyone())


async def request(spare, contract="by_id"):
    async with ThreadSensitiveContext():
        try:
            with scope(), tenant(spare.shop_id):
                return (await getattr(Spare.cached, contract).aget(spare.pk)).name
        finally:
            await sync_to_async(connections.close_all)()


class Loader:
    """Counts the loads of this process. It can hold them once they have read, or fail them."""

    def __init__(self):
        self.queries = []
        self.error = None
        self._gates = []

    @property
    def count(self):
        return len(self.queries)

    def hold_next(self):
        """Returns a gate. The next load stops at it, until ``gate.open()``."""
        self._gates.append(gate := Gate())
        return gate

    @contextmanager
    def installed(self):
        execute = CursorWrapper._execute

        def controlled(cursor, sql, *args):
            bookkeeping = cursor.db.queries_log.maxlen != cursor.db.queries_limit
            if bookkeeping or not IS_LOAD.match(str(sql)):
                return execute(cursor, sql, *args)
            self.queries.append(sql)
            gate = self._gates.pop(0) if self._gates else None
            if self.error:
                raise self.error
            result = execute(cursor, sql, *args)
            if gate:
                gate.pass_through()
            return result

        with mock.patch.object(CursorWrapper, "_execute", controlled):
            yield self


class Gate:
    def __init__(self):
        self._reached, self._result = threading.Event(), Future()

    def pass_through(self):
        self._reached.set()
        self._result.result(PATIENCE)

    def reached(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._result.set_result(None)

    def fail(self, error):
        self._result.set_exception(error)


@contextmanager
def waiters():
    """Yields a function that returns once so many waits for another thread's load have begun."""
    wait, begun = Claim.wait, []

    def noted(claim, seconds):
        begun.append(claim)
        return wait(claim, seconds)

    with mock.patch.object(Claim, "wait", noted):
        yield lambda count: wait_until(lambda: len(begun) >= count, f"{count} waiters")


class ServerLog:
    """The loads that reach PostgreSQL from any process, as the server itself logged them."""

    def __init__(self, stack):
        stack.connect("default", OPTIONS={"options": "-c log_statement=all"})
        self._stack = stack
        self.restart()

    def restart(self):
        self._start = len(self._stack.databases.server.log)

    @property
    def loads(self):
        lines = self._stack.databases.server.log[self._start :].splitlines()
        return sum(": SELECT " in line and bool(IS_LOAD.search(line)) for line in lines)

    @contextmanager
    def loads_blocked(self):
        with self._stack.raw_connection() as connection, connection.transaction():
            connection.execute("LOCK TABLE app_spare")
            yield


_crowd = None


def start_crowd(spare, count, contract, how):
    """For another process: returns once all but one of its readers are waiting for that one."""
    global _crowd
    with waiters() as wait_for:
        _crowd = in_thread(crowd, spare, count, contract, how)
        wait_for(count - 1)


def finish_crowd():
    return _crowd.result(PATIENCE)


@contextmanager
def commands():
    """Counts the ledger's operations that this process sends to Redis."""
    run, sent = RedisClient.run, Counter()

    def noted(self, script, keys, args, *rest, **named):
        sent[args[0].decode()] += 1
        return run(self, script, keys, args, *rest, **named)

    with mock.patch.object(RedisClient, "run", noted):
        yield sent


def entry_keys(server, contract="by_id"):
    return server.client().keys(f"*:app.Spare.{contract}:*")


def lease_keys(server):
    return server.client().keys("*}:" + "[0-9a-f]" * 32)
