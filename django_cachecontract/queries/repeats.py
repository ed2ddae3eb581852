"""Remembers what each query compiled to, so that asking again builds and compiles less."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from sys import getsizeof
from typing import Any, NamedTuple

from django.utils.timezone import get_current_timezone

from ..compat import fingerprints, querysets
from ..compat.fingerprints import Fingerprint
from ..compat.queries import Compiled
from ..compat.selects import Select
from ..conf import on_reset
from ..reads.instances import IMMUTABLE, Layout, RowPrototype, list_copier
from .records import shape_text
from .source import Result, has_only_immutables
from .statements import Statement, spell

logger = logging.getLogger("django_cachecontract")

#: When what is remembered passes this many bytes, it is all forgotten and learned again.
CAPACITY = 16 * 2**20
_FORM_BYTES, _REPEAT_BYTES = 20_000, 400


class QueryRow(RowPrototype):
    """Tells a cached query's instances from those of an explicit contract."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Form:
    """One structure of query, compiled to one text of SQL."""

    structure: tuple[Any, ...]
    #: A fingerprint names fields by their ids, so they must outlive it.
    query: object
    #: Whether the fingerprint stands for the SQL, and the rows for the result.
    is_repeatable: bool
    #: The current time zone, if the SQL depends on it.
    time_zone: object
    #: None if the result isn't instances.
    layout: Layout | None

    def copier_of(self, result: Result) -> Callable[[], Any] | None:
        """Instances can be made from the rows at any time. Other results have to be shown."""
        if self.layout is None:
            return None
        copier = list_copier([QueryRow(self.layout, row) for row in result.rows])
        result.keep_copier(self, copier)
        return copier


class Repeat(NamedTuple):
    form: Form
    statement: Statement
    #: The statement, as the read path takes it.
    key: tuple[Statement]


#: By the database that the router chose, and the fingerprint.
known: dict[tuple[str, Fingerprint], Repeat] = {}
_forms: dict[tuple[Any, ...], Form] = {}
_size = 0


@on_reset
def forget() -> None:
    global _size
    known.clear()
    _forms.clear()
    _size = 0


def _make_room(size: int) -> None:
    global _size
    if _size + size > CAPACITY:
        forget()
    _size += size


def form_of(queryset: Any, wants_instances: bool, found: Fingerprint, select: Select) -> Form:
    key = (select.compiler.using, found[0], select.sql, get_current_timezone())
    form = _forms.get(key)
    if form is None:
        _make_room(_FORM_BYTES + len(select.sql))
        try:
            form = _new_form(queryset, wants_instances, found, select)
        except Exception:  # Django has compiled it once, so it can still be answered the long way.
            logger.exception("This query is compiled every time: %s", shape_text(select.sql))
            form = Form(found[0], queryset.query, False, None, None)
        _forms[key] = form
    return form


def _new_form(queryset: Any, wants_instances: bool, found: Fingerprint, select: Select) -> Form:
    compiler, traced = select.compiler, fingerprints.trace(select.compiler)
    is_repeatable = (
        traced.is_djangos
        and (traced.sql, spell(traced.params)) == (select.sql, spell(select.params))
        and (querysets.can_copy_instances if wants_instances else querysets.converts_plainly)(
            compiler
        )
    )
    return Form(
        found[0],
        queryset.query,
        is_repeatable,
        get_current_timezone() if traced.uses_time_zone else None,
        Layout(Compiled.of(compiler), compiler.using)
        if is_repeatable and wants_instances
        else None,
    )


def remember(alias: str, found: Fingerprint, repeat: Repeat) -> None:
    structure, values = found
    if structure == repeat.form.structure:
        structure = repeat.form.structure  # Shared, to save memory.
    _make_room(_REPEAT_BYTES + getsizeof(structure) + 2 * repeat.statement.size)
    known[alias, (structure, values)] = repeat


def copier_for(outcome: Any) -> Callable[[], Any] | None:
    """What makes copies of a count, an aggregate or a list of values, if they are immutable."""
    if type(outcome) in IMMUTABLE:
        return lambda: outcome
    if type(outcome) is dict:
        return outcome.copy().copy if has_only_immutables([[*outcome.values()]]) else None
    if has_only_immutables([outcome]):
        return outcome.copy().copy  # type: ignore[no-any-return]
    if all(type(row) is dict for row in outcome):
        if has_only_immutables([row.values() for row in outcome]):
            return partial(_copy_each, _copy_each(outcome))
    elif all(isinstance(row, tuple) for row in outcome) and has_only_immutables(outcome):
        return outcome.copy().copy  # type: ignore[no-any-return]
    return None


def _copy_each(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list(map(dict.copy, rows))
