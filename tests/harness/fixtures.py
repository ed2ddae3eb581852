"""A pytest plugin with the harness's fixtures. Database servers start on first need."""

import pytest

from tests.harness.databases import MariaDBDatabases, PostgreSQLDatabases, SQLiteDatabases
from tests.harness.servers import MariaDB, MySQL, PgBouncer, PostgreSQL, Redis
from tests.harness.stacks import OPTIONAL_STACKS, STACKS, Stack


def pytest_generate_tests(metafunc):
    if "stack" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stacks")
        names = marker.args if marker else STACKS
        if not names or set(names) - {*STACKS, *OPTIONAL_STACKS}:
            raise ValueError(f"stacks{names} must choose among {STACKS + OPTIONAL_STACKS}.")
        metafunc.parametrize("stack", names, indirect=True)


@pytest.fixture
def stack(request, django_db_blocker):
    name = request.param
    databases = request.getfixturevalue(f"_{name.partition('-')[0]}_databases")
    pgbouncer = request.getfixturevalue("pgbouncer") if name.endswith("-pgbouncer") else None
    with django_db_blocker.unblock(), Stack(name, databases, pgbouncer) as stack:
        stack.open()
        yield stack


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def _sqlite_databases(tmp_path_factory):
    return SQLiteDatabases(tmp_path_factory.mktemp("sqlite"))


@pytest.fixture(scope="session")
def _postgres_databases(postgres):
    return PostgreSQLDatabases(postgres)


@pytest.fixture(scope="session")
def _mariadb_databases(mariadb):
    return MariaDBDatabases(mariadb)


@pytest.fixture(scope="session")
def _mysql_databases():
    with MySQL() as server:
        yield MariaDBDatabases(server)
