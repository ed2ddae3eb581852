"""Points Django at one database server and one cache for the length of a test."""

import os
import time
from contextlib import ExitStack, closing
from unittest import mock

from asgiref.local import Local
from django.conf import settings
from django.core.cache import caches
from django.core.management import call_command
from django.db import connections
from django.db.backends.signals import connection_created
from django.test import override_settings

from tests.harness.databases import KEPT_TABLES
from tests.harness.processes import Process
from tests.harness.released import ReleasedProcess
from tests.harness.servers import Redis
from tests.harness.workers import CeleryWorker

STACKS = ["sqlite-embedded", "sqlite-redis", "postgres-embedded", "postgres-redis", "mariadb-redis"]
OPTIONAL_STACKS = ["postgres-pgbouncer", "mariadb-embedded", "mysql-redis"]

# A newly listed contract reads the database for its first second.
LISTING_DELAY = 1.2


class Stack(ExitStack):
    """Whatever is given to `enter_context()` or `callback()` ends with the test."""

    def __init__(self, name, databases, pgbouncer=None):
        super().__init__()
        self.name = name
        self.vendor = name.partition("-")[0]
        self.databases = databases
        self.pgbouncer = pgbouncer
        self.redis = None
        self._prepared = set()
        self._opened = []

    def open(self):
        cache = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
        if not self.name.endswith("-embedded"):
            # A new server takes milliseconds, and no fault or CONFIG SET outlives its test.
            self.redis = self.enter_context(Redis())
            cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": self.redis.url}
            self.enter_context(mock.patch.dict("django_redis.pool.ConnectionFactory._pools"))
        # Each thread's connections hang on this object, so a new one repoints them all.
        self.enter_context(mock.patch.object(connections, "_connections", Local(True)))
        self.enter_context(mock.patch.dict(connections.settings, clear=True))
        connection_created.connect(self._note_connection)
        self.callback(connection_created.disconnect, self._note_connection)
        self.callback(self._close_connections)
        self.enter_context(override_settings(CACHES={"default": cache}))
        if not self.redis:
            caches["default"].clear()
        self.connect("default")

    def connect(self, alias, *, database=None, **overrides):
        """Point `alias` at the database of that name, or at `database`, with more settings."""
        name = f"test_{database or alias}"
        configuration = self.databases.settings(name)
        if self.pgbouncer:
            configuration |= {"PORT": self.pgbouncer.port, "DISABLE_SERVER_SIDE_CURSORS": True}
        options = configuration.get("OPTIONS", {}) | overrides.get("OPTIONS", {})
        configuration |= overrides | {"OPTIONS": options}
        self._close_connections()
        connections._connections = Local(True)
        connections.settings[alias] = configuration
        connections.configure_settings(connections.settings)
        self.forget()
        if name not in self._prepared:
            if name not in self.databases.tables:
                self._migrate(alias, name)
            self.databases.empty(name)
            self._prepared.add(name)
        return alias

    def forget(self):
        """Make this process drop all that it holds in memory, as a restart would."""
        from django.contrib.contenttypes.models import ContentType

        from django_cachecontract.backends.search_path import schema_switching

        ContentType.objects.clear_cache()
        schema_switching.clear()
        with override_settings(CACHES=settings.CACHES):
            pass

    def raw_connection(self, database="default"):
        """A driver connection in autocommit: an outside writer, or an onlooker."""
        return self.enter_context(closing(self.databases.connect(f"test_{database}")))

    def process(self, *, settings=None, env=None):
        return self.enter_context(Process(settings=settings, env=env))

    def released_process(self, *, settings=None):
        return self.enter_context(ReleasedProcess(settings=settings))

    def celery(self, **options):
        # A broker of its own, so that the cache's Redis can fail while Celery runs.
        broker = self.enter_context(Redis())
        self.enter_context(mock.patch.dict(os.environ))
        # Celery lets its own variables overrule settings, which could reach a developer's broker.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        return self.enter_context(CeleryWorker(broker, **options))

    def _migrate(self, alias, name):
        self.databases.create(name)
        # Twice, because the test app has no migrations and points to apps that do.
        call_command("migrate", database=alias, verbosity=0, skip_checks=True)
        call_command("migrate", database=alias, verbosity=0, skip_checks=True, run_syncdb=True)
        connection = connections[alias]
        tables = set(connection.introspection.table_names()) - KEPT_TABLES
        # The package's tables go last: a trigger on another table may add to the outbox.
        ordered = sorted(tables, key=lambda table: table.startswith("cachecontract_"))
        self.databases.tables[name] = [connection.ops.quote_name(table) for table in ordered]
        time.sleep(LISTING_DELAY)
        self.forget()

    def _note_connection(self, connection, **kwargs):
        self._opened.append(connection)

    def _close_connections(self):
        while self._opened:
            connection = self._opened.pop()
            connection.inc_thread_sharing()
            connection.close()
