"""When ordinary queries may be answered from the cache: in a GET, or in ``cached_queries()``."""

from __future__ import annotations

from asyncio import _get_running_loop
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache

from django.db.models import Model
from django.http import HttpRequest
from django.urls import resolve
from django.urls.converters import get_converters

from ..context import Scope, bypassing, current_scope, query_block
from ..contracts import registry
from ..planning.changes import Change
from ..planning.dependency_keys import canonical
from ..planning.tables import table_name
from ..reads.source import computing
from . import records

#: For each table. Past this, every row of it counts as written by the block.
MAX_REMEMBERED_ROWS = 10_000
#: Stands for middleware that runs before the view is known, and for pages that have none.
_NO_VIEW = "(no view)"


class Block:
    """A stretch of code whose ORM reads may be cached."""

    __slots__ = ("_rows_written", "holds", "models", "outer", "request", "scope")

    def __init__(self, scope: Scope, request: HttpRequest | None = None) -> None:
        self.scope, self.outer = scope, query_block.get()
        self.models = registry.query_contracts()
        #: The GET or HEAD request that it is part of, if any.
        self.request: HttpRequest | None = request or (self.outer and self.outer.request)
        #: Whatever is under way that must read the present, such as an ``atomic()``.
        self.holds: list[object] = []
        if self.outer and request is None:  # An outer block that has merely ended holds nothing.
            self.holds += [each for each in self.outer.holds if each is not self.outer]
        #: Primary keys by table. None stands for any row.
        self._rows_written: dict[str, set[str | None] | None] = {}

    def may_cache(self) -> bool:
        return not (
            self.holds
            or self.scope.has_locked
            or bypassing.get()
            # A cached function has to see its queries, to learn what it depends on.
            or computing.get()
            # The ORM refuses to run on an event loop, and a hit mustn't hide that.
            or _get_running_loop()
        )

    def close(self) -> None:
        """A task or a streamed body that outlives the block reads the database."""
        self.holds.append(self)

    def note_lock(self) -> None:
        scope = current_scope.get()
        while scope:
            scope.has_locked, scope = True, scope.parent

    def note_write(self, change: Change) -> None:
        """Called for each statement that writes."""
        if change.table not in _cached_tables(registry.revision):
            return
        if self.request:
            match = self.request.resolver_match
            records.note_view_write(match.view_name if match else _NO_VIEW, change.table)
        block: Block | None = self
        while block:
            block._remember(change)
            block = block.outer

    def _remember(self, change: Change) -> None:
        rows = self._rows_written.setdefault(change.table, set())
        if rows is not None and change.rows and len(rows) < MAX_REMEMBERED_ROWS:
            for row in change.rows:
                pairs = zip(change.columns, map(canonical, row), strict=True)
                rows.update(f"{column}={value}" for column, value in pairs)
        else:
            self._rows_written[change.table] = None

    def has_written(self, instance: Model) -> bool:
        for model in (type(instance), *instance._meta.get_parent_list()):
            rows = self._rows_written.get(table_name(model._meta.db_table), set())
            if rows is None or (rows and _may_be_among(instance, model, rows)):
                return True
        return self.outer is not None and self.outer.has_written(instance)

    def view_writes(self, tables: frozenset[str]) -> bool:
        """Whether this request's view has been seen to write any of these tables."""
        if not self.request or records.written_by_views.isdisjoint(tables):
            return False
        if match := self.request.resolver_match:
            return not records.tables_written_by(match.view_name).isdisjoint(tables)
        if not records.tables_written_by(_NO_VIEW).isdisjoint(tables):
            return True
        view = _coming_view(self.request)
        return view is None or not records.tables_written_by(view).isdisjoint(tables)


@lru_cache(maxsize=1)
def _cached_tables(revision: int) -> frozenset[str]:
    return frozenset(table_name(model._meta.db_table) for model in registry.query_contracts())


def _may_be_among(instance: Model, model: type[Model], rows: set[str | None]) -> bool:
    for field in model._meta.pk_fields:
        column, value = f"{field.column}=".lower(), getattr(instance, field.attname)
        spellings = {f"{column}{value}", f"{column}{getattr(value, 'hex', value)}"}
        if rows.isdisjoint(spellings) and any(str(each).startswith(column) for each in rows):
            return False
    return True


def _coming_view(request: HttpRequest) -> str | None:
    """Middleware may read a row that the view will write, so the view is looked up early.

    None if that would run the site's own converters, which may query, write or raise.
    """
    if not all(type(each).__module__.startswith("django.") for each in get_converters().values()):
        return None
    try:
        with hold():
            return resolve(request.path_info, getattr(request, "urlconf", None)).view_name
    except Exception:  # Later middleware may yet choose the language or the URLs.
        return None


@contextmanager
def _holding(block: Block) -> Iterator[None]:
    block.holds.append(None)
    try:
        yield
    finally:
        block.holds.remove(None)


_NOTHING_TO_HOLD = nullcontext()


def hold() -> AbstractContextManager[None]:
    """Send the current block's reads to the database for the length of a ``with``."""
    block = query_block.get()
    return _holding(block) if block else _NOTHING_TO_HOLD
