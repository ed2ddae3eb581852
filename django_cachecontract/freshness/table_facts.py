"""A process's copy of the facts about the tables that it has asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from django.apps import apps

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.databases.facts import TableFacts
from ..backends.transaction import Sight
from ..planning.tables import table_name

#: Seconds between asking whether the tables' definitions have changed.
CHECK_EVERY = 1.0
#: Seconds between reading them again, where the database has no cheap way to ask that...
REREAD_EVERY = 30.0
#: ...and where it has, for the changes that the question misses, such as another table's trigger.
REREAD_ANYWAY = 300.0
MAX_SCHEMAS = 1_000


@dataclass
class _Known:
    """The facts as one role sees them on one search path. None stands for a missing table."""

    facts: dict[str, TableFacts | None] = field(default_factory=dict)
    spellings: dict[str, set[str]] = field(default_factory=dict)
    version: object = None
    checked: float = field(default_factory=lambda: clock.now())
    read: float = field(default_factory=lambda: clock.now())


class TableFactsCache:
    def __init__(self, on_change: Callable[[bool], None]) -> None:
        """``on_change`` is told whether other processes may not know of the change yet."""
        self._on_change = on_change
        self._by_session: dict[object, _Known] = {}

    def get(self, state: ConnectionState, names: Collection[str]) -> dict[str, TableFacts]:
        """A name is a watch's, or a statement's own with its quotes. Missing ones are left out."""
        held = self._known_to(state)
        self._recheck(state, held)
        if new := [name for name in names if name not in held.facts]:
            spellings = _spellings(state, new)
            facts = _read(state, spellings)
            # Replaced and not updated, since other threads may be iterating over them.
            held.spellings, held.facts = held.spellings | spellings, held.facts | facts
        else:
            facts = {}
        return {name: found for name in names if (found := facts.get(name) or held.facts.get(name))}

    def get_one(self, state: ConnectionState, name: str) -> TableFacts | None:
        held = self._known_to(state)
        self._recheck(state, held)
        facts = held.facts  # Another thread may replace them.
        return facts[name] if name in facts else self.get(state, [name]).get(name)

    def recheck(self, state: ConnectionState) -> None:
        if self._by_session:
            self._recheck(state, self._known_to(state))

    def expire(self) -> None:
        for held in list(self._by_session.values()):
            held.checked = clock.NEVER

    def forget(self) -> None:
        self._by_session = {}
        self._on_change(False)  # So that whoever relies on the facts asks again.

    def _known_to(self, state: ConnectionState) -> _Known:
        key: object = state.schema
        if key is None or state.search_path.has_changed_role:
            key = state.dialect.session_key(state.query)
        if (held := self._by_session.get(key)) is None:
            if len(self._by_session) >= MAX_SCHEMAS:
                self.forget()
            held = self._by_session.setdefault(key, _Known())
        return held

    def _recheck(self, state: ConnectionState, held: _Known) -> None:
        now = clock.now()
        if now - held.checked < CHECK_EVERY or not held.facts:
            return
        if state.began and state.began.time < held.checked and state.sight() is Sight.OLD:
            return  # This snapshot knows nothing newer than is known.
        was_told, spellings = held.checked == clock.NEVER, held.spellings
        held.checked = now
        version = state.dialect.schema_version(
            state.query, sorted(set().union(*spellings.values()))
        )
        patience = REREAD_EVERY if version is None else REREAD_ANYWAY
        if version == held.version and now - held.read < patience:
            return
        known = held.facts
        facts = {
            # An unchanged table keeps its object, so that callers can compare by identity.
            name: known.get(name) if found == known.get(name) else found
            for name, found in _read(state, spellings).items()
        }
        held.facts, held.version, held.read = facts, version, now
        if any(found is not known.get(name) for name, found in facts.items()):
            self._on_change(not was_told)


def _spellings(state: ConnectionState, names: Collection[str]) -> dict[str, set[str]]:
    """How SQL names each table. Models in different schemas may share one lower-case name."""
    quote = state.connection.ops.quote_name
    of_models: dict[str, set[str]] = {}
    for model in apps.get_models(include_auto_created=True):
        db_table = model._meta.db_table
        of_models.setdefault(table_name(db_table), set()).add(quote(db_table))
    return {name: of_models.get(name) or {quote(name)} for name in names}


def _read(state: ConnectionState, spellings: dict[str, set[str]]) -> dict[str, TableFacts | None]:
    found = state.dialect.table_facts(state.query, set().union(*spellings.values()))
    return {
        name: max(
            (found[spelling] for spelling in sorted(options) if spelling in found),
            key=lambda facts: (facts.row_security, facts.is_view),
            default=None,
        )
        for name, options in spellings.items()
    }
