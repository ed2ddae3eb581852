"""The database goes back in time, or has a twin, while processes and Redis stay warm."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from django.conf import settings
from django.db import connection

from tests.faults.tools import (
    drain,
    new_ticket,
    outwait,
    own_server,
    read,
    reconnect,
    warm,
    warm_on_redis,
    write,
    write_and_deliver,
)
from tests.harness import PostgreSQL, find_program, wait_until


def run(*command, given=None):
    return subprocess.run([*map(str, command)], input=given, check=True, capture_output=True).stdout


def back_up(stack, tmp_path):
    """Returns a function that restores the backup over the live database, in the usual way."""
    server, name = stack.databases.server, connection.settings_dict["NAME"]
    if stack.vendor == "sqlite":
        shutil.copy(name, tmp_path / "backup")
        return lambda: shutil.copy(tmp_path / "backup", name)
    tables = ["app_ticket", *(f"cachecontract_{table}" for table in ("log", "outbox", "watch"))]
    if stack.vendor == "postgres":
        url = server.url(name)
        dump = run(server.programs / "pg_dump", "--clean", *(f"--table={t}" for t in tables), url)
        return lambda: run(
            server.programs / "psql", "-X", "-1", "-vON_ERROR_STOP=1", url, given=dump
        )
    login = ["--no-defaults", f"--host={server.host}", f"--port={server.port}", "--user=root", name]
    dump = run(find_program("mariadb-dump"), *login, *tables)
    return lambda: run(find_program("mariadb"), *login, given=dump)


@pytest.mark.parametrize("drained", [False, True], ids=["undrained", "drained"])
def test_a_backup_is_restored(stack, tmp_path, drained):
    ticket = new_ticket()
    restore = back_up(stack, tmp_path)
    write(ticket, "lost")
    if drained:
        drain()
    assert warm(ticket, "brief") == "lost"

    restore()
    if drained:  # The restored log grows past where the old one was.
        other = stack.process()
        for _ in range(3):
            other.call(new_ticket, shop_id=ticket.shop_id)
            other.call(drain)
    outwait("brief")

    assert read(ticket, "brief") == "old"
    stack.forget()
    assert warm(ticket, "brief") == "old"


@pytest.mark.stacks("sqlite-redis", "mariadb-redis")
@pytest.mark.parametrize("fault", ["flush", "kill"])
def test_a_backup_is_restored_and_redis_is_lost_too(stack, tmp_path, fault):
    ticket, writer = new_ticket(), stack.process()
    writer.call(write, ticket, "old")
    warm_on_redis(ticket, "patient")
    restore = back_up(stack, tmp_path)
    writer.call(write_and_deliver, ticket, "lost")
    assert warm(ticket, "patient") == "lost"

    restore()
    getattr(stack.redis, fault)()

    assert read(ticket, "patient") == "old"


@pytest.mark.stacks("sqlite-redis")
def test_a_connection_to_a_replaced_file_fills_nothing(stack, tmp_path):
    ticket, live = new_ticket(), Path(connection.settings_dict["NAME"])
    shutil.copy(live, tmp_path / "backup")
    write(ticket, "lost")
    warm(ticket, "brief")

    shutil.move(tmp_path / "backup", live.with_suffix(".new"))
    live.with_suffix(".new").replace(live)
    restarted = stack.process()
    restarted.call(warm, ticket, "brief")
    outwait("brief")
    assert read(ticket, "patient") == "lost"  # As the ORM would, until it reconnects.

    assert restarted.call(read, ticket, "patient") == "old"
    reconnect()
    assert read(ticket, "patient") == "old"


@pytest.mark.stacks("postgres-redis")
def test_postgresql_is_restored_from_its_data_directory_and_then_restarted(stack):
    server = own_server(stack, PostgreSQL())
    ticket, data, other = new_ticket(), server.directory / "data", stack.process()
    server.stop()
    run("cp", "-a", data, server.directory / "backup")
    server.start()
    reconnect()
    write(ticket, "lost")
    assert warm(ticket, "brief") == other.call(warm, ticket, "brief") == "lost"

    server.stop()
    shutil.rmtree(data)
    (server.directory / "backup").rename(data)
    server.start()
    reconnect(), other.call(reconnect)
    outwait("brief")
    assert read(ticket, "brief") == other.call(read, ticket, "brief") == "old"

    # A process that only hits has no cause to notice the restart, but must hear of writes.
    other.call(warm_on_redis, ticket, "patient")
    server.stop()
    server.start()
    reconnect(), other.call(reconnect)
    write_and_deliver(ticket, "new")
    assert other.call(read, ticket, "patient") == "new"


def copy_of_the_database(stack, tmp_path):
    name, server = connection.settings_dict["NAME"], stack.databases.server
    reconnect()
    if stack.vendor == "sqlite":
        return str(shutil.copy(name, tmp_path / "copy"))
    admin = stack.enter_context(closing(server.connect())).cursor()
    admin.execute("CREATE DATABASE a_copy")
    if stack.vendor == "postgres":
        stack.callback(admin.execute, "DROP DATABASE a_copy WITH (FORCE)")
        dump = run(server.programs / "pg_dump", server.url(name))
        run(server.programs / "psql", "-X", "-1", server.url("a_copy"), given=dump)
    else:
        stack.callback(admin.execute, "DROP DATABASE a_copy")
        login = ["--no-defaults", f"--host={server.host}", f"--port={server.port}", "--user=root"]
        dump = run(find_program("mariadb-dump"), *login, name)
        run(find_program("mariadb"), *login, "a_copy", given=dump)
    return "a_copy"


@pytest.mark.stacks("sqlite-redis", "postgres-redis", "mariadb-redis")
def test_a_copy_of_the_database_shares_redis_but_no_entries(stack, tmp_path):
    ticket = new_ticket()
    copy = settings.DATABASES["default"] | {"NAME": copy_of_the_database(stack, tmp_path)}
    staging = stack.process(settings={"DATABASES": {"default": copy}})

    staging.call(write, ticket, "staging")
    staging.call(warm_on_redis, ticket)

    assert warm(ticket) == "old"
    write(ticket, "production")
    warm_on_redis(ticket)
    assert staging.call(read, ticket) == "staging"
    assert wait_until(lambda: len(stack.redis.client().keys("cc:*:ledger")) == 2)
