"""What differs between database vendors: settings, creating a database, and emptying it."""

import sqlite3
from contextlib import closing

# Rows that migrate made. A contract serves from cache only a second after it is first listed,
# so emptying the package's two would make every test wait.
KEPT_TABLES = {
    "auth_permission",
    "cachecontract_log",
    "cachecontract_watch",
    "django_content_type",
    "django_migrations",
}


class Databases:
    """The named databases of one server, each migrated when a test first asks for it."""

    before_emptying = ()

    def __init__(self, server):
        self.server = server
        self.tables = {}  # For each migrated database, the quoted tables to empty.

    def connect(self, name):
        return self.server.connect(name)

    def create(self, name):
        with closing(self.server.connect()) as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")

    def empty(self, name):
        with closing(self.connect(name)) as connection:
            cursor = connection.cursor()
            for statement in self.before_emptying:
                cursor.execute(statement)
            for table in self.tables[name]:
                cursor.execute(f"DELETE FROM {table}")
            # As pruning would have it. Otherwise followers take the missing rows for a restore.
            cursor.execute("UPDATE cachecontract_log SET pruned_through = last_batch")


class SQLiteDatabases(Databases):
    """`server` is a directory. The journal and transaction modes are Django's defaults."""

    before_emptying = ("PRAGMA journal_mode = DELETE", "PRAGMA synchronous = OFF")

    def settings(self, name):
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(self.server / f"{name}.sqlite3"),
            "OPTIONS": {"timeout": 20, "init_command": "PRAGMA synchronous = OFF"},
        }

    def connect(self, name):
        return sqlite3.connect(self.settings(name)["NAME"], isolation_level=None)

    def create(self, name):
        """The first connection makes the file."""


class PostgreSQLDatabases(Databases):
    before_emptying = ("SET session_replication_role = replica; SET lock_timeout = '10s'",)

    def settings(self, name):
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name,
            "USER": "postgres",
            "HOST": self.server.host,
            "PORT": self.server.port,
        }


class MariaDBDatabases(Databases):
    before_emptying = ("SET foreign_key_checks = 0, innodb_lock_wait_timeout = 10",)

    def settings(self, name):
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": name,
            "USER": "root",
            "HOST": self.server.host,
            "PORT": self.server.port,
            "OPTIONS": {"ssl_disabled": True},
        }
