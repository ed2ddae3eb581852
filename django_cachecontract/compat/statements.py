"""A hook around every statement, on every thread's connection, for the advisor's recordings."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from time import perf_counter
from typing import Any

from django.db.backends.utils import CursorWrapper

#: Each is given a statement's SQL, the database's vendor and the seconds that it took.
statement_listeners: list[Callable[[Any, str, float], None]] = []


@cache
def time_statements() -> None:
    """Patches ``CursorWrapper._execute_with_wrappers()``."""
    execute = CursorWrapper._execute_with_wrappers  # type: ignore[attr-defined]

    @wraps(execute)
    def timed(self: CursorWrapper, sql: Any, *args: Any, **kwargs: Any) -> Any:
        if not statement_listeners:
            return execute(self, sql, *args, **kwargs)
        began = perf_counter()
        result = execute(self, sql, *args, **kwargs)
        for listener in statement_listeners:
            listener(sql, self.db.vendor, perf_counter() - began)
        return result

    CursorWrapper._execute_with_wrappers = timed  # type: ignore[attr-defined]
