"""Several processes in one thread, on a real database and a real Redis, with a simulated clock.

Each process has its own connection, context and copy of the package's state. Every statement and
every Redis command is a point at which something else can happen, or the process can be killed.
"""

import contextvars
from contextlib import ExitStack, suppress
from unittest import mock

import redis
from django.db import connections

from django_cachecontract import clock
from django_cachecontract.backends import connection_state, memory
from django_cachecontract.backends.redis import client, ledger
from django_cachecontract.contracts import registry
from django_cachecontract.freshness import database
from django_cachecontract.reads.reader import readers_of

_Memory, _Client = memory.Memory, client.RedisClient


class Killed(BaseException):
    """Raised by all of a dead process's I/O, so that its cleanup code reaches nobody."""


class Simulation(ExitStack):
    def __init__(self, contracts):
        super().__init__()
        self.time = clock.now()
        self.current = None
        self._labels = [contract.label for contract in contracts]
        #: Called before each I/O, and after each Redis command.
        self.at_io = lambda: None
        source = ledger._SCRIPT.source.replace(b"redis.call('TIME')", b"{0, clock}")
        assert source != ledger._SCRIPT.source
        for target, name, value in [
            (clock, "now", self.now),
            (clock, "sleep", self.sleep),
            (ledger, "_SCRIPT", client.Script(b"local clock = table.remove(ARGV) " + source)),
            (memory, "Memory", lambda capacity: self.current.part(_Memory, capacity)),
            (client, "RedisClient", lambda *args: self.current.part(_SimulatedClient, self, *args)),
            (registry, "contracts", lambda: {each.label: each for each in contracts}),
        ]:
            self.enter_context(mock.patch.object(target, name, value))
        self._outside = self._take_state()
        self.callback(self._put_state, self._outside)

    def now(self):
        self.time += 1e-6
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def run(self, process, function, *args):
        """Calls may nest: the outer process stands still meanwhile."""
        outer = self.current
        self._switch(process)
        try:
            return process.context.run(function, *args)
        finally:
            self._switch(outer)

    def _switch(self, process):
        if self.current:
            self.current.state = self._take_state()
        self.current = process
        self._put_state(process.state if process else self._outside)

    def _readers(self):
        """Those of cached queries come and go."""
        return [reader for label in self._labels for reader in readers_of(label)]

    def _take_state(self):
        readers = {reader: dict(vars(reader)) for reader in self._readers()}
        shared = dict(database.databases), dict(connection_state.uncommitted)
        return connections["default"], *shared, readers

    def _put_state(self, state):
        connections["default"], databases, uncommitted, readers = state
        for live, kept in [
            (database.databases, databases),
            (connection_state.uncommitted, uncommitted),
        ]:
            live.clear()
            live.update(kept)
        for reader in self._readers():
            vars(reader).update(readers[reader]) if reader in readers else reader._forget()
        memory.memory.cache_clear()
        client.redis_client.cache_clear()


class SimulatedProcess:
    def __init__(self, simulation):
        self.simulation = simulation
        self.connection = connections.create_connection("default")
        self.connection.execute_wrappers.append(self._execute)
        self.state = (self.connection, {}, {}, {})
        self.context = contextvars.Context()
        self.is_dead = False
        #: None, "requests" (Redis hears nothing) or "replies" (it acts, but doesn't answer).
        self.loses = None
        self.deliveries = 0
        self._parts = {}

    def part(self, kind, *args):
        if kind not in self._parts:
            self._parts[kind] = kind(*args)
        return self._parts[kind]

    def io(self):
        if not self.is_dead:
            self.simulation.at_io()
        if self.is_dead:
            raise Killed

    def _execute(self, execute, *args):
        self.io()
        return execute(*args)

    def bury(self):
        self.is_dead = True
        if self.connection.connection:
            with suppress(self.connection.Database.Error):
                self.connection.connection.rollback()  # At once, so that its locks are gone.
            self.connection.connection.close()
            self.connection.connection = None


class _SimulatedClient(_Client):
    def __init__(self, simulation, *args):
        super().__init__(*args)
        self.simulation, self.process = simulation, simulation.current

    def ask(self, *command):
        return self.breaker.call(self._simulate, lambda now: self._send([command]))[0]

    def ask_all(self, commands):
        """One at a time, since other clients can get between them."""
        return [self._ask_time() if each == (b"TIME",) else self.ask(*each) for each in commands]

    def _ask_time(self):
        return self.breaker.call(self._simulate, lambda now: divmod(now, 1_000_000))

    def run(self, script, keys, args, later=None, then=None):
        def run(now):
            return self._run(script, (len(keys), *keys, *args, now), None, None)[0]

        reply = self.breaker.call(self._simulate, run)
        self.process.deliveries += args[0] == b"deliver"
        if then:  # Other clients can get between the two.
            return [reply, self.ask(*then)]
        return later(reply) if later else reply

    def _simulate(self, send):
        process = self.process
        process.io()
        if process.loses == "requests":
            raise redis.ConnectionError
        reply = send(int(self.simulation.now() * 1e6))
        process.io()
        if process.loses:
            raise redis.TimeoutError
        return reply
