"""Keeps up with raw SQL that begins or ends a transaction, or changes the session."""

from __future__ import annotations

from typing import Any

from ..backends.transaction import Control
from ..freshness.database import Database, forget_schema
from . import delivery, sessions
from .commits import Commits
from .opaque import Opaque


def follow(commits: Commits, statement: Opaque, text: str, params: Any) -> None:
    """Call this once the statement has run. It is safe to call twice."""
    state = commits.state
    if statement.changes_schema:
        forget_schema(state)
    if statement.controls and statement.text:
        _follow_script(commits, statement)
    elif statement.controls:
        for kind, name in statement.controls:
            _follow_control(commits, kind, name)
    elif change := state.dialect.session_state(text):
        name, entered = change
        has_changed = state.session_changed(name, entered=entered)
        # Leaving either state commits, and so does taking table locks.
        if (entered and name == "LOCK TABLES") or (has_changed and not entered):
            commits.ended(committed=True)
    elif state.is_open and state.dialect.commits_by_itself(text):
        commits.ended(committed=True)
    sessions.follow_schema(state, statement, text, params)


def _follow_script(commits: Commits, statement: Opaque) -> None:
    """Its writes are somewhere among its commands, so any of them may have committed."""
    state, kinds = commits.state, [kind for kind, _ in statement.controls]
    state.follow_driver(default=kinds[-1] not in ("commit", "rollback"))
    if not {"begin", "savepoint", "release"}.issuperset(kinds):
        state.doubt()
        if state.is_open and state.pending:
            state.committed(and_goes_on=True)
            delivery.after_commit(state, Database.of(state), can_query=False)


def _follow_control(commits: Commits, kind: str, name: str) -> None:
    """A transaction command that came as SQL, as Django's savepoints do."""
    state, was_raw = commits.state, commits.state.control is Control.SQL
    if kind == "savepoint":
        state.savepoint_made(name)
    elif kind in ("undo", "release"):
        state.savepoint_left(name, undo=kind == "undo")
        if kind == "undo" and commits.changed_schema:
            forget_schema(state)
    elif kind != "begin" or commits.connection.vendor == "mysql":
        goes_on = kind == "begin" or ("CHAIN" in name and "NO" not in name)
        # On MySQL, BEGIN commits the open transaction and ends LOCK TABLES.
        if kind == "begin":
            state.session_changed("LOCK TABLES", entered=False)
        commits.ended(committed=kind != "rollback", can_query=not goes_on)
        return state.follow_driver(default=goes_on)
    if state.control is not Control.OURS:
        state.follow_driver(default=was_raw or kind == "begin")
    return None
