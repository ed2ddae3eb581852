"""Our own connections to the Redis primary: short timeouts, and no retry loops."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from typing import Any

import redis
from django.conf import settings
from django.core.cache import caches
from django_redis.cache import RedisCache
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from ...conf import config, on_reset
from .breaker import Breaker, RedisUnavailable
from .connection import Callback, Command, RedisConnection


class Script:
    def __init__(self, source: bytes) -> None:
        self.source = source
        self.sha = sha1(source, usedforsecurity=False).hexdigest().encode()


class RedisClient:
    """One server, or the primary that Sentinel names."""

    #: Whether a script can reach any key.
    has_one_slot = True

    def __init__(self, backend: Any, alias: dict[str, Any]) -> None:
        self.key_prefix = f"{backend.key_prefix}:" if backend.key_prefix else ""
        self.breaker = Breaker(self._check_health)
        #: Rises when a connection is closed, by either end. The next may lead to another server.
        self.reconnections = 0
        self._backend = backend
        self._alias = alias
        self._client: Any = None
        self._idle: list[RedisConnection] = []

    @property
    def client(self) -> Any:
        """A redis-py client, for occasional work. Call it through ``breaker.call()``."""
        if self._client is None:
            self._client = self._connect()
        return self._client

    def ask(self, *command: bytes) -> Any:
        return self.breaker.call(self._send, command)

    def run(
        self,
        script: Script,
        keys: Sequence[Any],
        args: Sequence[Any],
        later: Callback | None = None,
    ) -> Any:
        """With ``later``, nobody waits for the reply, and it goes there in the end."""
        return self.breaker.call(self._run, script, (len(keys), *keys, *args), later)

    async def try_on_loop(self, script: Script, keys: Sequence[Any], args: Sequence[Any]) -> Any:
        """``run()`` on a line that is open already. None means that a thread has to do it."""
        # Windows's event loop can't watch a socket that it doesn't own.
        if os.name == "nt" or self.breaker.is_open or not (line := self._take_line()):
            return None
        try:
            self.breaker.call(line.send, (b"EVALSHA", script.sha, len(keys), *keys, *args))
            reply = await line.receive(config().REDIS_TIMEOUT)
        except NoScriptError:
            reply = None
        except (RedisError, RedisUnavailable) as error:
            self._hang_up(line)
            if isinstance(error, redis.TimeoutError):
                self.breaker.trip(error)
            return None
        except BaseException:
            self._hang_up(line)
            raise
        self._idle.append(line)
        return reply

    def _run(self, script: Script, arguments: Command, later: Callback | None = None) -> Any:
        try:
            return self._send((b"EVALSHA", script.sha, *arguments), later)
        except NoScriptError:
            return self._send((b"EVAL", script.source, *arguments), later)

    def _send(self, command: Command, later: Callback | None = None) -> Any:
        reused = self._take_line()
        line = reused or RedisConnection(self.client.connection_pool)
        try:
            reply = line.exchange(command, later)
        except NoScriptError:
            self._idle.append(line)
            raise
        except BaseException as error:
            self._hang_up(line)
            if reused and isinstance(error, redis.ConnectionError):
                return self._send(command, later)  # The server may just have closed an idle line.
            raise
        self._idle.append(line)
        return reply

    def _take_line(self) -> RedisConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _hang_up(self, line: RedisConnection) -> None:
        self.reconnections += 1
        line.close()
        while idle := self._take_line():
            idle.close()

    def _check_health(self) -> None:
        """Raise if Redis is unwell in a way that the next command may not show."""

    def _patience(self) -> dict[str, Any]:
        timeout = config().REDIS_TIMEOUT
        return {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
        }

    def _settings(self, pool: Any) -> dict[str, Any]:
        """The alias's address, credentials and TLS options, with our own patience."""
        given = {
            name: value
            for name, value in pool.connection_kwargs.items()
            if not name.startswith(("retry", "maint", "orig_", "connection_pool", "parser_class"))
        }
        return {**given, **self._patience(), "decode_responses": False, "protocol": 2}

    def _pools(self) -> list[Any]:
        """django-redis's own pool for each of the alias's servers. The first is the primary's."""
        location = self._alias["LOCATION"]
        urls = location.split(",") if isinstance(location, str) else location
        return [
            self._backend.client.connection_factory.connect(url).connection_pool for url in urls
        ]

    def _connect(self) -> Any:
        pool, options = self._pools()[0], self._alias.get("OPTIONS", {})
        own = {**self._settings(pool), "connection_class": pool.connection_class}
        if isinstance(pool, SentinelConnectionPool):
            asking = {**(options.get("SENTINEL_KWARGS") or {}), **self._patience()}
            sentinel = Sentinel(options["SENTINELS"], sentinel_kwargs=asking)
            return sentinel.master_for(pool.service_name, **own)
        return redis.Redis(connection_pool=redis.ConnectionPool(**own))


class ClusterClient(RedisClient):
    """A Redis Cluster, found through the alias's ``LOCATION``."""

    has_one_slot = False

    def _send(self, command: Any, later: Callback | None = None) -> Any:
        reply = self.client.execute_command(command[0].decode(), *command[1:])
        return later(reply) if later else reply

    def _check_health(self) -> None:
        # Or the ledger's node would close the breaker, and a lost one open it, over and over.
        self.client.ping(target_nodes=redis.RedisCluster.PRIMARIES)

    def _connect(self) -> Any:
        pools = self._pools()
        own = self._settings(pools[0])
        for name in ("host", "port", "db"):
            own.pop(name, None)
        nodes = [
            redis.cluster.ClusterNode(
                pool.connection_kwargs["host"], pool.connection_kwargs["port"]
            )  # type: ignore[no-untyped-call]
            for pool in pools
        ]
        tls = issubclass(pools[0].connection_class, redis.SSLConnection)
        return redis.RedisCluster(startup_nodes=nodes, ssl=tls, require_full_coverage=False, **own)


@cache
def redis_client() -> RedisClient | None:
    """The process's link to Redis, or None in embedded mode."""
    if (name := config().CACHE) is None:
        return None
    backend = caches[name]
    if not isinstance(backend, RedisCache):
        return None
    alias = settings.CACHES[name]
    return (ClusterClient if config().REDIS_CLUSTER else RedisClient)(backend, alias)


on_reset(redis_client.cache_clear)
