"""Makes a redis-py client from a cache alias: its address and credentials, with our timeouts."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.core.cache.backends.redis import RedisCache as DjangoRedisCache
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from ...compat.caches import primary_client
from ...conf import config

DEFAULT_PORT = 6379
#: Options that are about the alias's own retries, parser and pool, and not about the server.
_NOT_COPIED = ("retry", "maint", "orig_", "oss_", "connection_pool", "parser_class")


class UndeclaredCluster(ImproperlyConfigured):
    hint = "Set CACHECONTRACT['REDIS_CLUSTER'] to True."

    def __init__(self) -> None:
        super().__init__(f"Redis is a cluster. {self.hint}")


def is_redis(alias: str) -> bool:
    try:
        backend = import_string(settings.CACHES[alias]["BACKEND"])
    except (KeyError, ImportError):  # The system checks report these.
        return False
    return isinstance(backend, type) and issubclass(backend, RedisCache | DjangoRedisCache)


def urls_of(alias: str) -> list[str]:
    """The first is the primary's."""
    location: Any = settings.CACHES[alias].get("LOCATION") or ()
    listed = location.replace(";", ",").split(",") if isinstance(location, str) else location
    return [url.strip() for url in listed]


def connect(alias: str) -> Any:
    """To one server, or to the primary that Sentinel names."""
    theirs = primary_client(alias, urls_of(alias)[0])
    if isinstance(theirs, redis.RedisCluster):
        raise UndeclaredCluster
    pool = theirs.connection_pool
    options = {**_options(pool), "connection_class": pool.connection_class}
    if not isinstance(pool, SentinelConnectionPool):
        return redis.Redis(connection_pool=redis.ConnectionPool(**options))
    manager = pool.sentinel_manager
    sentinels = [each.connection_pool.connection_kwargs for each in manager.sentinels]
    addresses = [(each["host"], each["port"]) for each in sentinels]
    sentinel = Sentinel(addresses, sentinel_kwargs={**manager.sentinel_kwargs, **_timeouts()})
    return sentinel.master_for(pool.service_name, **options)


def connect_to_cluster(alias: str) -> Any:
    theirs = primary_client(alias, urls_of(alias)[0])
    if isinstance(theirs, redis.RedisCluster):  # From a connection factory of the project's own.
        cluster: Any = theirs
        addresses = [(node.host, node.port) for node in cluster.get_nodes()]
        pool = cluster.get_redis_connection(cluster.get_default_node()).connection_pool
    else:
        urls = map(urlsplit, urls_of(alias))
        addresses = [(url.hostname, url.port or DEFAULT_PORT) for url in urls]
        pool = theirs.connection_pool
    nodes = [redis.cluster.ClusterNode(*each) for each in addresses]  # type: ignore[no-untyped-call]
    options = _options(pool)
    for name in ("host", "port", "db", "redis_connect_func"):
        options.pop(name, None)
    return redis.RedisCluster(
        startup_nodes=nodes,
        ssl=issubclass(pool.connection_class, redis.SSLConnection),
        require_full_coverage=False,
        **options,
    )


def _options(pool: Any) -> dict[str, Any]:
    given = pool.connection_kwargs
    copied = {name: value for name, value in given.items() if not name.startswith(_NOT_COPIED)}
    return {**copied, **_timeouts(), "decode_responses": False, "protocol": 2}


def _timeouts() -> dict[str, Any]:
    timeout = config().REDIS_TIMEOUT
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
    }
