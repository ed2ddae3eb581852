"""A hook around each SELECT that the ORM compiles. ``execute_wrapper()`` shows only the SQL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models.sql.compiler import SQLCompiler, SQLDeleteCompiler, SQLUpdateCompiler
from django.db.models.sql.constants import GET_ITERATOR_CHUNK_SIZE, MULTI, SINGLE

from .connections import Connection

Row = tuple[Any, ...]
Wrapper = Callable[["Select", Callable[[], Any]], Any]

_wrappers: tuple[Wrapper, ...] = ()
#: Is offered the next SELECT ahead of the wrappers. It returns the rows, or None to decline.
answer_next_select: ContextVar[Callable[[Select], Sequence[Row] | None] | None] = ContextVar(
    "cachecontract_answer", default=None
)


class Select:
    """A compiled query that is about to run."""

    __slots__ = ("_execute", "_options", "compiler", "connection", "params", "query", "sql")

    def __init__(self, compiler: Any, execute: Any, options: tuple[Any, bool, int]) -> None:
        self.compiler, self.query, self.connection = compiler, compiler.query, compiler.connection
        self._execute, self._options = execute, options
        self.sql, self.params = compiler.as_sql()

    def redirect(self, connection: Connection) -> None:
        """Run it on another connection to the same data. Instances keep their ``_state.db``."""
        self.connection = connection

    def _as_result(self, rows: Sequence[Row]) -> Any:
        """What ``execute_sql()`` would return if the driver gave it these rows."""
        compiler = self.compiler
        if self._options[0] == SINGLE:
            return rows[0][: compiler.col_count] if rows else None
        if getattr(compiler, "has_extra_select", False):
            return [[row[: compiler.col_count] for row in rows]]
        return [list(rows)]

    def _run(self) -> Any:
        proceed: Callable[[], Any] = self._send
        for wrapper in _wrappers:
            proceed = partial(wrapper, self, proceed)
        return proceed()

    def _send(self) -> Any:
        compiler = self.compiler
        compiled_for = compiler.connection
        # Django's method starts by compiling, which is too slow to do twice.
        compiler.as_sql, compiler.connection = lambda: (self.sql, self.params), self.connection
        try:
            return self._execute(compiler, *self._options)
        finally:
            del compiler.as_sql
            compiler.connection = compiled_for


def add_select_wrapper(wrapper: Wrapper) -> None:
    """Call ``wrapper(select, proceed)`` around each SELECT that reaches a database."""
    global _wrappers
    intercept_selects()
    if wrapper not in _wrappers:
        _wrappers = (*_wrappers, wrapper)


def remove_select_wrapper(wrapper: Wrapper) -> None:
    global _wrappers
    _wrappers = tuple(other for other in _wrappers if other != wrapper)


@cache
def intercept_selects() -> None:
    """Patches ``SQLCompiler.execute_sql()``."""
    execute = SQLCompiler.execute_sql

    @wraps(execute)
    def execute_sql(
        self: Any,
        result_type: Any = MULTI,
        chunked_fetch: bool = False,
        chunk_size: int = GET_ITERATOR_CHUNK_SIZE,
    ) -> Any:
        answer = None if chunked_fetch else answer_next_select.get()
        if (
            not (answer or _wrappers)
            or result_type not in (MULTI, SINGLE)
            or isinstance(self, SQLUpdateCompiler | SQLDeleteCompiler)
            or self.query.explain_info
        ):
            return execute(self, result_type, chunked_fetch, chunk_size)
        try:
            select = Select(self, execute, (result_type, chunked_fetch, chunk_size))
        except EmptyResultSet:
            return iter([]) if result_type == MULTI else None
        if answer and select.sql and (rows := answer(select)) is not None:
            return select._as_result(rows)
        return select._run() if select.sql else select._send()

    SQLCompiler.execute_sql = execute_sql  # type: ignore[method-assign]
