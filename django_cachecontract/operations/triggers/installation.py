"""Compares a database's triggers with what the contracts need, and makes them match."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from django import db
from django.db.transaction import atomic

from ...backends.connection_state import ConnectionState
from ...capture.delivery import publish
from ...freshness.database import Database, open_database
from ...planning.changes import Change
from .dialect import Dialect, NotATable, Target, Trigger
from .mariadb import MariaDB
from .postgresql import PostgreSQL
from .sqlite import SQLite
from .targets import declared, targets

logger = logging.getLogger("django_cachecontract")

_DIALECTS: dict[str, type[Dialect]] = {"postgresql": PostgreSQL, "sqlite": SQLite, "mysql": MariaDB}


@dataclass
class Survey:
    """One database's triggers. Tables go by the names that changes carry."""

    covered: list[str] = field(default_factory=list)
    #: The triggers that are missing, outdated or disabled.
    missing: dict[str, list[Trigger]] = field(default_factory=dict)
    views: list[str] = field(default_factory=list)
    #: By table and name: earlier forms of the needed triggers, and those that nothing needs.
    outdated: list[tuple[str, str]] = field(default_factory=list)
    unneeded: list[tuple[str, str]] = field(default_factory=list)

    def problems(self) -> list[tuple[str, str]]:
        """What is wrong, and what to do about it."""
        found = []
        if self.missing:
            what = f"Triggers for outside_writers are missing or outdated on {_names(self.missing)}"
            found.append((what, "Run `manage.py cachecontract triggers install`."))
        if self.views:
            what = f"outside_writers can't cover {_names(self.views)}, which isn't a plain table"
            found.append((what, "Cache the tables behind it, or rely on ttl."))
        return found


def _names(tables: Iterable[str]) -> str:
    return ", ".join(sorted(tables))


def _dialect(database: Database, state: ConnectionState) -> Dialect | None:
    """None where there is no outbox to write to."""
    database.refresh(state)
    prefix = database.catalog.prefix
    return None if prefix is None else _DIALECTS[state.connection.vendor](state, prefix)


def _compare(dialect: Dialect, wanted: Collection[Target]) -> Survey:
    found, installed = Survey(), dialect.installed()
    needed: set[tuple[str, str]] = set()
    for target in wanted:
        try:
            triggers = list(dialect.triggers(target))
        except NotATable:
            found.views.append(target.name)
            continue
        needed.update((trigger.table, trigger.name) for trigger in triggers)
        if lacking := [t for t in triggers if not installed.get((t.table, t.name))]:
            found.missing.setdefault(target.name, []).extend(lacking)
        elif triggers:
            found.covered.append(target.name)
    tables = {table for table, _ in needed}
    for each in sorted(installed.keys() - needed):
        if each[0] in tables:
            found.outdated.append(each)
        elif not wanted or dialect.is_visible(each[0]):  # Other schemas have their own turn.
            found.unneeded.append(each)
    return found


def survey(database: Database, state: ConnectionState) -> Survey:
    dialect = _dialect(database, state)
    return _compare(dialect, targets(database, state)) if dialect else Survey()


def install(database: Database, state: ConnectionState, *, keep_unneeded: bool = False) -> Survey:
    """Returns how things stood before."""
    return _apply(database, state, targets(database, state), keep_unneeded)


def uninstall(database: Database, state: ConnectionState) -> Survey:
    return _apply(database, state, [], keep_unneeded=False)


def _apply(
    database: Database, state: ConnectionState, wanted: list[Target], keep_unneeded: bool
) -> Survey:
    if not (dialect := _dialect(database, state)):
        return Survey()
    found = _compare(dialect, wanted)
    surplus = found.outdated + ([] if keep_unneeded else found.unneeded)
    if not (found.missing or surplus):
        return found
    together: AbstractContextManager[Any] = nullcontext()
    if state.connection.features.can_rollback_ddl:
        together = atomic(using=database.alias)
    with together:
        # The new before the old go, so that no write falls between them.
        for triggers in found.missing.values():
            for trigger in triggers:
                dialect.drop(trigger.table, trigger.name)  # It may be there, but disabled.
                dialect.create(trigger)
        for table, name in surplus:
            dialect.drop(table, name)
        dialect.tidy()
        # Nobody knows what was written while they were missing.
        for table in found.missing:
            publish(state, Change(table, "TRIGGERS"))
    return found


def before_migrate(using: str, plan: Any = None, **kwargs: object) -> None:
    """Keep triggers out of the migrations' way, where they name columns."""
    database, state = open_database(using)
    if not plan or state.connection.vendor not in ("sqlite", "mysql"):
        return
    dialect = _dialect(database, state)
    if not (dialect and dialect.installed()):
        return
    wanted = [replace(target, columns=()) for target in targets(database, state)]
    if any(migration.app_label == "cachecontract" for migration, _ in plan):
        wanted = []  # The outbox itself may be rebuilt or dropped.
    _apply(database, state, wanted, keep_unneeded=False)


def after_migrate(using: str, **kwargs: object) -> None:
    if not declared():
        return
    try:
        # The release that is still running may need the others.
        install(*open_database(using), keep_unneeded=True)
    except db.Error as error:
        logger.error(
            "Triggers for outside_writers weren't installed on %r (%s). Run `manage.py "
            "cachecontract triggers install` as a user who may create them.",
            *(using, error),
        )
