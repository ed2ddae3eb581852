"""Our own way to the Redis primary. Whatever goes wrong is raised as ``RedisUnavailable``."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from typing import Any

import redis
from django.conf import settings
from redis.exceptions import NoScriptError

from ...compat.interrupts import is_interruption
from ...conf import config, on_reset
from . import aliases
from .breaker import Breaker, RedisUnavailable
from .connection import Callback, Command, RedisConnection

#: MOVED, ASK or CROSSSLOT. Some versions of redis-py leave out the first word.
_FROM_A_CLUSTER = re.compile(r"^(MOVED |ASK )?\d+ \S*:\d+$|hash to the same slot")


class Script:
    def __init__(self, source: bytes) -> None:
        self.source = source
        self.sha = sha1(source, usedforsecurity=False).hexdigest().encode()


class RedisClient:
    """One server, or the primary that Sentinel names."""

    #: Whether a script can reach any key.
    has_one_slot = True

    def __init__(self, alias: str) -> None:
        prefix = settings.CACHES[alias].get("KEY_PREFIX")
        self.key_prefix = f"{prefix}:" if prefix else ""
        self.breaker = Breaker(self.check_health)
        #: Rises when a connection is closed, by either end. The next may lead to another server.
        self.reconnections = 0
        self._alias = alias
        self._client: Any = None
        self._idle: list[RedisConnection] = []

    @property
    def client(self) -> Any:
        """A redis-py client, for occasional work. Call it through ``breaker.call()``."""
        if self._client is None:
            self._client = self._connect()
        return self._client

    def primaries(self) -> list[Any]:
        """A redis-py client for each server that holds keys. Call it through ``breaker.call()``."""
        return [self.client]

    def ask(self, *command: Any) -> Any:
        return self.breaker.call(self._send, (command,))[0]

    def ask_all(self, commands: Sequence[Command]) -> list[Any]:
        """A few commands in one round trip, with their replies as Redis sent them."""
        return self.breaker.call(self._send, commands)

    def pipeline(self, commands: Sequence[Command], *, strict: bool = True) -> list[Any]:
        """Commands for any nodes, by redis-py. Unless ``strict``, a refusal is a reply."""

        def run() -> list[Any]:
            pipeline = self.client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=strict))

        return self.breaker.call(run)

    def run(
        self,
        script: Script,
        keys: Sequence[Any],
        args: Sequence[Any],
        later: Callback | None = None,
        then: Command | None = None,
    ) -> Any:
        """Run a script that does no harm if it runs twice, and return its reply.

        With ``later``, nobody waits for the reply, and it goes there in the end. The command
        ``then`` follows in the same round trip, and the result is a list of both replies.
        """
        replies = self.breaker.call(self._run, script, (len(keys), *keys, *args), later, then)
        return replies if then else replies[0]

    def run_once(self, script: Script, keys: Sequence[Any], args: Sequence[Any]) -> Any:
        """Run a script, and never send it again. A failure says whether it ``may_have_run``."""
        sent = False

        def run() -> Any:
            nonlocal sent
            pool, idle = self._server_of(keys[0])
            connection = self._take_open(idle) or RedisConnection(pool)
            try:
                sent, arguments = True, (len(keys), *keys, *args)
                try:
                    [reply] = connection.exchange([(b"EVALSHA", script.sha, *arguments)])
                except NoScriptError:
                    [reply] = connection.exchange([(b"EVAL", script.source, *arguments)])
            except BaseException:
                self._hang_up(connection, idle)
                raise
            idle.append(connection)
            return reply

        try:
            return self.breaker.call(run)
        except RedisUnavailable as error:
            error.may_have_run = sent and not isinstance(error.__cause__, redis.ResponseError)
            raise

    async def try_on_loop(self, commands: Sequence[Command]) -> list[Any] | None:
        """``ask_all()`` on a connection that is open already. None if a thread has to do it."""
        # Windows's event loop can't watch a socket that it doesn't own.
        if os.name == "nt" or self.breaker.is_open or not (connection := _take(self._idle)):
            return None
        try:
            replies = await connection.aexchange(commands, config().REDIS_TIMEOUT)
        except BaseException as error:
            self._hang_up(connection, self._idle)
            if is_interruption(error):
                raise
            if isinstance(error, redis.TimeoutError):  # The thread would only wait as long again.
                self.breaker.trip(error)
            return None
        self._idle.append(connection)
        return replies

    def check_health(self) -> None:
        """Raise if Redis is unfit in a way that the next command may not show."""
        # A cluster's node answers for its own keys, so the breaker would close and open for ever.
        self._send([(b"EVAL", b"return 1", 2, *(f"{self.key_prefix}cc:{n}" for n in "ab"))])

    def _connect(self) -> Any:
        return aliases.connect(self._alias)

    def _server_of(self, key: bytes | str) -> tuple[Any, list[RedisConnection]]:
        """The pool of the server that has this key, and our idle connections to it."""
        return self.client.connection_pool, self._idle

    def _run(
        self, script: Script, arguments: Command, later: Callback | None, then: Command | None
    ) -> list[Any]:
        following = (then,) if then else ()
        try:
            return self._send(((b"EVALSHA", script.sha, *arguments), *following), later)
        except NoScriptError:
            return self._send(((b"EVAL", script.source, *arguments), *following), later)

    def _send(self, commands: Sequence[Command], later: Callback | None = None) -> list[Any]:
        reused = _take(self._idle)
        connection = reused or RedisConnection(self.client.connection_pool)
        try:
            replies = connection.exchange(commands, later)
        except NoScriptError:
            self._idle.append(connection)
            raise
        except BaseException as error:
            self._hang_up(connection, self._idle)
            if reused and isinstance(error, redis.ConnectionError):
                return self._send(commands, later)  # Servers close connections that sit idle.
            if isinstance(error, redis.ResponseError) and _FROM_A_CLUSTER.search(str(error)):
                raise aliases.UndeclaredCluster from error
            raise
        self._idle.append(connection)
        return replies

    def _take_open(self, idle: list[RedisConnection]) -> RedisConnection | None:
        if connection := _take(idle):
            try:
                connection.check_open()
            except redis.ConnectionError:
                self._hang_up(connection, idle)
                return None
        return connection

    def _hang_up(self, connection: RedisConnection, idle: list[RedisConnection]) -> None:
        """Close a connection, and the idle ones, which may lead to a server that has gone."""
        self.reconnections += 1
        connection.close()
        while other := _take(idle):
            other.close()


class ClusterClient(RedisClient):
    """A Redis Cluster. Commands go through redis-py's client, which follows moved slots."""

    has_one_slot = False

    def __init__(self, alias: str) -> None:
        super().__init__(alias)
        self._idle_by_node: defaultdict[str, list[RedisConnection]] = defaultdict(list)

    def primaries(self) -> list[Any]:
        client = self.client
        return [client.get_redis_connection(node) for node in client.get_primaries()]

    def check_health(self) -> None:
        # Before 7.2, redis-py forgets each node that times out, and can't recover from none.
        self._client = None
        # Or the ledger's node would close the breaker, and a lost one open it, over and over.
        self.client.ping(target_nodes=redis.RedisCluster.PRIMARIES)

    def _connect(self) -> Any:
        return aliases.connect_to_cluster(self._alias)

    def _server_of(self, key: bytes | str) -> tuple[Any, list[RedisConnection]]:
        client = self.client
        node = client.get_node_from_key(key)
        return client.get_redis_connection(node).connection_pool, self._idle_by_node[node.name]

    def _send(self, commands: Sequence[Command], later: Callback | None = None) -> list[Any]:
        replies = [self.client.execute_command(name.decode(), *rest) for name, *rest in commands]
        if later:
            later(replies[0])
        return replies


def _take(idle: list[RedisConnection]) -> RedisConnection | None:
    try:
        return idle.pop()  # Not "if idle": another thread may take the last one.
    except IndexError:
        return None


@cache
def redis_client() -> RedisClient | None:
    """The process's client, or None in embedded mode. It connects when it is first used."""
    alias = config().CACHE
    if alias is None or not aliases.is_redis(alias):
        return None
    return (ClusterClient if config().REDIS_CLUSTER else RedisClient)(alias)


on_reset(redis_client.cache_clear)
