"""Real databases, Redis, processes and Celery for tests.

The `stack` fixture
-------------------
A test that takes `stack` runs on sqlite-embedded, sqlite-redis, postgres-embedded, postgres-redis
and mariadb-redis. Choose among these, postgres-pgbouncer (with Redis), mariadb-embedded and
mysql-redis (set CACHECONTRACT_MYSQL to MySQL's bin directory) with a marker on the test, class or
module, or with `pytest -k sqlite-embedded`::

    @pytest.mark.stacks("postgres-redis", "postgres-pgbouncer")
    def test_a_write_reaches_another_process(stack):
        product = ProductFactory()
        reader = stack.process()
        reader.call(read_name, product.shop_id, product.pk)
        ...

In every thread, `default` and CACHES point at the stack. Commits are real, tables start empty (ids
do not restart) and Redis is new. Whatever else a test changes in the database, it must undo. Don't
combine `stack` with pytest-django's `db`, which gives in-memory SQLite inside a transaction.

    stack.name, stack.vendor     "postgres-redis"; "sqlite", "postgres" or "mariadb"
    stack.redis                  the Redis server, or None in embedded mode
    stack.connect("other")       add an alias on a second, migrated, empty database
    stack.connect("twin", database="default")         a second route to the same database
    stack.connect("default", ATOMIC_REQUESTS=True)    reconnect with other settings
    stack.forget()               drop this process's cached state (so does connect())
    stack.raw_connection()       a driver connection in autocommit, unseen by Django
    stack.enter_context(x)       keep a context manager open until the test ends

Other processes
---------------
They inherit DATABASES, DATABASE_ROUTERS, CACHES and CACHECONTRACT as they stand at the start.

    process = stack.process(settings={...}, env={...})    both optional; env starts slower
    process.call(function, *args)     a module-level function; returns or raises as it did
    process.start(function, *args)    don't wait; later process.done(), process.result()
    process.kill(), .pause(), .resume(), .pid, .exitcode
    stack.released_process()          the same, running the last release's code
    die                               patch it over a step to be killed there: ProcessDied

    worker = stack.celery(beat=True, include=[__name__], concurrency=1, settings={...})
    worker.call(task, *args), .log, .kill(), .start(), .broker

Servers
-------
`Redis`, `PostgreSQL`, `PgBouncer` and `MariaDB` are context managers, on free loopback ports. The
fixtures `postgres`, `pgbouncer` and `mariadb` are shared by the run; `redis_server` is the test's
own. For another program, subclass `Server`.

    server.port, .log, .stop(), .kill(), .start(), .pause(), .resume()
    Redis("--maxmemory", "1mb"), redis.url, .client(), .flush(), .save()
    redis.restart(data="current" | "snapshot" | "none")

A missing program skips the tests that need it, and the summary names them. Under
CACHECONTRACT_REQUIRE_ALL=1, as in CI, any skip fails: narrow a test with `stacks`, or define it
under `if django.VERSION >= ...`, instead of skipping it.

Helpers
-------
    with loads() as seen: ...    the list of SELECTs on application tables, from all threads
    wait_until(lambda: ...)      poll for a true result, and return it
    tests.harness.factories      factory-boy factories for the shop's models

Models for tests go in a new module under tests/app/models/, and need no migration.
"""

from tests.harness.processes import ProcessDied, die
from tests.harness.queries import loads
from tests.harness.servers import (
    ROOT,
    MariaDB,
    PgBouncer,
    PostgreSQL,
    Redis,
    Server,
    find_program,
    free_port,
)
from tests.harness.waiting import wait_until

__all__ = [
    "ROOT",
    "MariaDB",
    "PgBouncer",
    "PostgreSQL",
    "ProcessDied",
    "Redis",
    "Server",
    "die",
    "find_program",
    "free_port",
    "loads",
    "wait_until",
]
