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
from .base import NotATable, Trigger, TriggeredTable, Triggers
from .mariadb import MariaDBTriggers
from .postgresql import PostgreSQLTriggers
from .sqlite import SQLiteTriggers
from .targets import declared, targets

logger = logging.getLogger("django_cachecontract")

_BY_VENDOR: dict[str, type[Triggers]] = {
    "postgresql": PostgreSQLTriggers,
    "sqlite": SQLiteTriggers,
    "mysql": MariaDBTriggers,
}


@dataclass
class TriggerSurvey:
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


def _triggers_of(database: Database, state: ConnectionState) -> Triggers | None:
    """None where there is no outbox to write to."""
    database.refresh(state)
    prefix = database.catalog.prefix
    return None if prefix is None else _BY_VENDOR[state.connection.vendor](state, prefix)


def _compare(vendor: Triggers, wanted: Collection[TriggeredTable]) -> TriggerSurvey:
    found, installed = TriggerSurvey(), vendor.installed()
    needed: set[tuple[str, str]] = set()
    for target in wanted:
        try:
            triggers = list(vendor.triggers(target))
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
        elif not wanted or vendor.is_visible(each[0]):  # Other schemas have their own turn.
            found.unneeded.append(each)
    return found


def survey(database: Database, state: ConnectionState) -> TriggerSurvey:
    vendor = _triggers_of(database, state)
    return _compare(vendor, targets(database, state)) if vendor else TriggerSurvey()


def install(
    database: Database, state: ConnectionState, *, keep_unneeded: bool = False
) -> TriggerSurvey:
    """Returns how things stood before."""
    return _apply(database, state, targets(database, state), keep_unneeded)


def uninstall(database: Database, state: ConnectionState) -> TriggerSurvey:
    return _apply(database, state, [], keep_unneeded=False)


def _apply(
    database: Database, state: ConnectionState, wanted: list[TriggeredTable], keep_unneeded: bool
) -> TriggerSurvey:
    if not (vendor := _triggers_of(database, state)):
        return TriggerSurvey()
    found = _compare(vendor, wanted)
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
                vendor.drop(trigger.table, trigger.name)  # It may be there, but disabled.
                vendor.create(trigger)
        for table, name in surplus:
            vendor.drop(table, name)
        vendor.tidy()
        # Nobody knows what was written while they were missing.
        for table in found.missing:
            publish(state, Change(table, "TRIGGERS"))
    return found


def before_migrate(using: str, plan: Any = None, **kwargs: object) -> None:
    """Drop the triggers with the outbox, and keep those that name columns out of the way."""
    database, state = open_database(using)
    ours = [(step.name, undone) for step, undone in plan or () if step.app_label == "cachecontract"]
    names_columns = state.connection.vendor in ("sqlite", "mysql")
    if not (plan and (names_columns or ("0001_initial", True) in ours)):
        return
    vendor = _triggers_of(database, state)
    if vendor and vendor.installed():
        # A migration of ours may rebuild the outbox, or drop it.
        wanted = [] if ours else [replace(each, columns=()) for each in targets(database, state)]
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
