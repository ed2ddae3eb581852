"""Answers a queryset from the cache, by the shortest way that is known to be right.

A query that was seen before is recognised by its fingerprint, and its result is copied. Any other
runs through Django as usual, and only its rows come from the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from cachebox import LRUCache
from django import db
from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import Model
from django.utils.timezone import get_current_timezone

from ..compat import querysets
from ..compat.fingerprints import Fingerprint
from ..compat.querysets import Ask
from ..compat.routing import may_be_replicated
from ..compat.selects import Row, Select, answer_next_select
from ..contracts import registry
from ..reads.events import note_bypass
from ..reads.outcomes import Reason
from . import guarding, records, repeats, shapes
from .blocks import Block
from .repeats import Repeat
from .source import Result, has_only_immutables, oversized
from .statements import Shape, Statement, Unkeyable, spell, statement_of

#: After storing this many results in a row with no hit, a shape stores only what it sees twice.
MAX_COLD_STREAK = 100
#: After this many like it in a row weren't cached, a query isn't worth taking a fingerprint of.
MAX_DECLINED = 8
_declined: dict[tuple[Any, ...], int] = {}
_seen_once: LRUCache[int, bool] = LRUCache(20_000)
#: The ``get()`` call that the next queryset is being evaluated for.
_get_call: ContextVar[tuple[type[Model], Fingerprint] | None] = ContextVar(
    "cachecontract_get_call", default=None
)
_revision = -1


def forget() -> None:
    shapes.forget()
    repeats.forget()
    _declined.clear()


def _databases(model: Any, using: str | None, hints: dict[str, Any]) -> tuple[str, str] | None:
    """Where the ORM would read, and the primary. None if the one mayn't stand in for the other."""
    global _revision
    if model not in registry.query_contracts():
        return None
    if _revision != registry.revision:
        _revision = registry.revision
        forget()
    if not router.routers:
        instance = hints.get("instance")
        chosen = using or (instance is not None and instance._state.db) or DEFAULT_DB_ALIAS
        return _ONLY_DEFAULT if chosen == DEFAULT_DB_ALIAS else None
    try:
        primary = router.db_for_write(model)
        # An instance that came from a replica would pass that replica off as the primary.
        if (using or primary) != primary or router.db_for_write(model, **hints) != primary:
            return None
    except Exception:  # Some routers refuse to name a primary during a GET.
        return None
    chosen = using or router.db_for_read(model, **hints)
    return (chosen, primary) if chosen == primary or may_be_replicated(model, primary) else None


_ONLY_DEFAULT = (DEFAULT_DB_ALIAS, DEFAULT_DB_ALIAS)


def get_one(
    block: Block,
    model: Any,
    using: str | None,
    hints: dict[str, Any],
    recipe: Fingerprint,
    run: Callable[[], Any],
) -> Model:
    if not (block.may_cache() and (databases := _databases(model, using, hints))):
        return run()  # type: ignore[no-any-return]
    repeat = repeats.known.get((databases[0], recipe))
    if repeat and _applies(repeat, block, databases[1]):
        result = _read(repeat.statement, repeat.key, databases[0])
        if result is None:
            return _uncached(block, run)  # type: ignore[no-any-return]
        if len(result.rows) == 1:
            copier: Any = result.copiers.get(repeat.form) or repeat.form.copier_of(result)
            return copier()[0]  # type: ignore[no-any-return]
        if not result.rows:
            raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")
    token = _get_call.set((model, recipe))
    try:
        return run()  # type: ignore[no-any-return]
    finally:
        _get_call.reset(token)


def _uncached(block: Block, run: Callable[[], Any]) -> Any:
    block.holds.append(run)
    try:
        return run()
    finally:
        block.holds.remove(run)


def evaluate(
    block: Block, queryset: Any, ask: Ask, run: Callable[[], Any], arguments: Any = None
) -> Any:
    recipe = None
    if call := _get_call.get():
        _get_call.set(None)
        recipe = call[1] if querysets.is_made_by_get(queryset, call[0]) else None
    databases = (
        block.may_cache()
        and not querysets.is_for_writing(queryset)
        and _databases(queryset.model, *querysets.routing_of(queryset))
    )
    if not databases:
        return run()
    outline = querysets.outline(queryset, ask)
    if (declined := _declined.pop(outline, 0)) >= MAX_DECLINED:
        return _Evaluation(block, queryset, ask, databases, [None], (outline, declined)).run(run)
    found = querysets.fingerprint(queryset, ask, arguments)
    repeat = repeats.known.get((databases[0], found)) if found else None
    result = None
    if repeat and _applies(repeat, block, databases[1]):
        if recipe:
            repeats.remember(databases[0], recipe, repeat)
        result = _read(repeat.statement, repeat.key, databases[0])
        if result is None:
            return run()
        if copier := result.copiers.get(repeat.form) or repeat.form.copier_of(result):
            outcome = copier()
            if repeat.form.layout:
                querysets.attach_known_objects(queryset, outcome)
            return outcome

    evaluation = _Evaluation(block, queryset, ask, databases, [found, recipe], (outline, declined))
    if querysets.has_unbuilt_filter(queryset):
        querysets.build_filter(queryset)
        evaluation.fingerprints.insert(0, querysets.fingerprint(queryset, ask, arguments))
    if repeat and result:
        evaluation.read_already = (repeat.statement, result)
    return evaluation.run(run)


def _applies(repeat: Repeat, block: Block, primary: str) -> bool:
    form, statement, _ = repeat
    return (
        statement.shape.alias == primary
        and (form.time_zone is None or form.time_zone == get_current_timezone())
        and not (records.written_by_views and block.view_writes(statement.shape.tables))
        and not (oversized and str(statement) in oversized)
    )


def _read(statement: Statement, key: tuple[Statement], chosen: str) -> Result | None:
    """None if the ORM must read the database that the router has ``chosen`` after all."""
    shape = statement.shape
    before = shape.not_hit
    try:
        result: Result | None = shape.reader.read(key, None, shape.alias, statement.tenant)
    except db.Error:
        if chosen == shape.alias:
            raise
        return None  # The replica may work although the primary doesn't.
    if shape.not_hit == before:
        shape.record.hits += 1
        shape.cold_streak = 0
    return result


class _Evaluation:
    """Runs Django's own code for a queryset, and answers the SELECT that it compiles."""

    __slots__ = (
        "ask", "block", "databases", "fingerprints", "form", "queryset", "read_already", "result",
        "streak",
    )  # fmt: skip

    def __init__(
        self,
        block: Block,
        queryset: Any,
        ask: Ask,
        databases: tuple[str, str],
        fingerprints: list[Fingerprint | None],
        streak: tuple[tuple[Any, ...], int],
    ) -> None:
        self.block, self.queryset, self.ask, self.databases = block, queryset, ask, databases
        #: That of the built query, then those of the calls that lead to it.
        self.fingerprints = fingerprints
        #: The query's outline, and how many in a row with that outline weren't cached.
        self.streak = streak
        self.read_already: tuple[Statement, Result] | None = None
        self.result: Result | None = None
        self.form: repeats.Form | None = None

    def run(self, run: Callable[[], Any]) -> Any:
        token = answer_next_select.set(self.answer)
        try:
            outcome = run()
        finally:
            answer_next_select.reset(token)
        if self.result is None:
            return outcome
        if self.form and not self.form.layout and (copier := repeats.copier_for(outcome)):
            self.result.keep_copier(self.form, copier)
        elif self.ask is Ask.ROWS:
            guarding.guard(outcome, set(map(id, querysets.known_objects(self.queryset))))
        return outcome

    def answer(self, select: Select) -> Sequence[Row] | None:
        answer_next_select.set(None)
        # A custom iterable may run some other query first.
        if not self.block.may_cache() or (
            self.ask is Ask.ROWS and select.query is not self.queryset.query
        ):
            return None
        chosen, primary = self.databases
        try:
            shape = shapes.shape_of(select, self.queryset.model, primary)
        except db.Error:
            if chosen == primary:
                raise
            return None
        statement = self._statement(shape, select.params)
        if statement is None:
            _declined[self.streak[0]] = self.streak[1] + 1
            return None
        key = (statement,)
        if self.read_already and self.read_already[0] == statement:
            self.result = self.read_already[1]
        else:
            self.result = _read(statement, key, self.databases[0])
        if self.result is None:
            return None
        self._learn(select, statement, key)
        rows = self.result.rows
        return rows if has_only_immutables(rows) else _own_copy(rows)

    def _statement(self, shape: Shape, params: Sequence[Any]) -> Statement | None:
        if shape.refusal:
            return _decline(shape, Reason.UNCACHEABLE_QUERY, shape.refusal)
        if self.block.view_writes(shape.tables):
            return _decline(shape, Reason.WRITTEN_BY_VIEW)
        try:
            spelling = spell(params)
            if shape.cold_streak >= MAX_COLD_STREAK and not _was_seen(shape, spelling):
                return _decline(shape, Reason.NEVER_REPEATS)
            statement = statement_of(shape, params, spelling, shapes.tenant_of(shape, params))
        except Unkeyable as why:
            return _decline(shape, Reason.UNCACHEABLE_QUERY, str(why))
        if oversized and str(statement) in oversized:
            return _decline(shape, Reason.TOO_LARGE)
        return statement

    def _learn(self, select: Select, statement: Statement, key: tuple[Statement]) -> None:
        if (built := self.fingerprints[0]) is None:
            return
        wants_instances = self.ask is Ask.ROWS and querysets.makes_instances(self.queryset)
        form = repeats.form_of(self.queryset, wants_instances, built, select)
        if form.is_repeatable:
            self.form, repeat = form, Repeat(form, statement, key)
            for found in filter(None, self.fingerprints):
                repeats.remember(select.compiler.using, found, repeat)


def _was_seen(shape: Shape, spelling: str) -> bool:
    return bool(_seen_once.insert(hash((shape.digest, spelling)), True))


def _decline(shape: Shape, reason: Reason, words: str | None = None) -> Statement | None:
    shape.record.uncached[words or reason.value] += 1
    note_bypass(shape.reader.contract, reason)
    return None


def _own_copy(rows: Sequence[Row]) -> Sequence[Row]:
    try:
        return deepcopy(rows)
    except TypeError:  # Such rows can't be pickled either, so no entry holds them.
        return rows
