"""Two schemas hold a row with the same key. However one is chosen, each gets its own row."""

from contextlib import contextmanager

import pytest
from django.db import connection, connections
from django.db.backends.postgresql import base
from django.db.backends.signals import connection_created

from tests.faults.tools import is_hit, new_ticket, read, warm

pytestmark = pytest.mark.stacks("postgres-redis")
SCHEMAS = ["north", "south"]
chosen = ["public"]


@pytest.fixture
def ticket(stack):
    ticket, run = new_ticket("public"), stack.raw_connection().execute
    for name in SCHEMAS:
        run(f"CREATE SCHEMA {name}")
        stack.callback(run, f"DROP SCHEMA {name} CASCADE")
        run(f"CREATE TABLE {name}.app_ticket AS TABLE app_ticket")
        run(f"UPDATE {name}.app_ticket SET text = '{name}'")
    stack.callback(connections.close_all)
    return ticket


@contextmanager
def choose(name):
    chosen.append(name)
    yield
    chosen.pop()


def set_path():
    return f"SET search_path = {chosen[-1]}, public"


def assert_each_gets_its_own(ticket, enter=choose):
    for name in ["north", "north", "north", "south", "north", "public", "south"]:
        with enter(name):
            assert read(ticket) == name


def read_under_pgschemas(ticket):
    from django_pgschemas.schema import Schema

    for name in SCHEMAS:
        with Schema.create(name):
            assert warm(ticket) == name
    assert_each_gets_its_own(ticket, Schema.create)


def test_django_pgschemas(stack, ticket):
    """In a process of its own, since importing the package connects receivers for good."""
    database = connection.settings_dict | {"ENGINE": "django_pgschemas.postgresql"}
    settings = {"DATABASES": {"default": database}, "TENANTS": {"public": {"APPS": []}}}
    stack.process(settings=settings).call(read_under_pgschemas, ticket)


def test_an_unknown_backend_that_chooses_when_a_cursor_opens(stack, ticket, monkeypatch, caplog):
    class DatabaseWrapper(base.DatabaseWrapper):
        def _cursor(self, name=None):
            cursor = super()._cursor(name)
            if chosen[-1] != "public" or hasattr(self, "has_left"):
                self.has_left = self.connection.execute(set_path())
            return cursor

    monkeypatch.setattr(base, "DatabaseWrapper", DatabaseWrapper)
    stack.connect("default")
    assert read(ticket) == read(ticket) == "public"
    assert_each_gets_its_own(ticket)
    assert "schema isn't known before a read" in caplog.text


@pytest.mark.parametrize("through", ["the driver", "Django"])
def test_an_execute_wrapper_that_chooses_for_each_statement(stack, ticket, through):
    def wrapper(execute, sql, *args):
        if not sql.startswith("SET"):
            opener = connection.connection if through == "the driver" else connection
            opener.cursor().execute(set_path())
        return execute(sql, *args)

    stack.connect("default")
    with connection.execute_wrapper(wrapper):
        assert_each_gets_its_own(ticket)


def test_a_receiver_that_chooses_for_each_new_connection(stack, ticket):
    def receiver(connection, **kwargs):
        connection.cursor().execute(set_path())

    @contextmanager
    def request(name):
        with choose(name):
            yield
        connection.close()

    connection_created.connect(receiver)
    stack.callback(connection_created.disconnect, receiver)
    stack.connect("default")
    assert_each_gets_its_own(ticket, request)
    with request("north"):
        assert warm(ticket) == "north"


def test_a_path_in_the_connections_options_is_cached(stack, ticket):
    stack.connect("default", OPTIONS={"options": "-c search_path=south,public"})
    assert warm(ticket) == "south"
    assert is_hit(ticket)
