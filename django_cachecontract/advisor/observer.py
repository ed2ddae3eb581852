"""Turns this process's queries into ``Traffic``, in bounded memory and without ever failing one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import msgspec
from cachebox import LRUCache
from django.http import HttpRequest

from ..capture.statements import Write, parse
from ..compat.selects import Select, add_select_wrapper, remove_select_wrapper
from ..compat.statements import statement_listeners, time_statements
from ..context import current_scope
from ..contracts.contract import DEFAULT_TTL
from ..monitoring import periods
from ..reads import codec
from . import shapes
from .loops import LoopFinder
from .traffic import Key, RecordedShape, Traffic, Writes

logger = logging.getLogger("django_cachecontract")

MAX_SHAPES = 2_000
#: Keys are sampled so that a process keeps about this many, and a shape at most so many.
MAX_KEYS, MAX_KEYS_PER_SHAPE = 30_000, 256
MAX_RESULTS_PER_KEY, MAX_VIEWS, MAX_COLUMN_SETS = 16, 8, 20
#: A change further down a long result goes unnoticed.
MAX_ROWS_COMPARED = 100


class TrafficObserver:
    def __init__(self, recording: int, start: float, end: float) -> None:
        self.recording, self.start, self.end = recording, start, end
        self._traffic = Traffic()
        self._shapes: dict[str, tuple[RecordedShape, Sequence[int]]] = {}
        #: By a query's quick hash: its digest, and the quick hash of its latest result.
        self._seen: LRUCache[int, list[int]] = LRUCache(MAX_KEYS)
        self._loop_finder = LoopFinder(self._traffic.loops)
        self._lock = threading.Lock()

    def begin(self) -> None:
        time_statements()
        add_select_wrapper(self._around_select)
        statement_listeners.append(self._after_statement)

    def stop(self) -> None:
        remove_select_wrapper(self._around_select)
        if self._after_statement in statement_listeners:
            statement_listeners.remove(self._after_statement)

    def as_json(self) -> str:
        with self._lock:
            return msgspec.json.encode(self._traffic).decode()

    def _around_select(self, select: Select, proceed: Callable[[], Any]) -> Any:
        began = perf_counter()
        result = proceed()
        seconds = perf_counter() - began
        # Another thread's turn isn't worth waiting for. Nor is a query that planning makes.
        if self._lock.acquire(True, 0.002):
            try:
                self._note_read(select, result, seconds)
            except Exception:
                self._traffic.dropped_reads += 1
                logger.debug("A read wasn't recorded.", exc_info=True)
            finally:
                self._lock.release()
        return result

    def _note_read(self, select: Select, result: Any, seconds: float) -> None:
        traffic, scope, now = self._traffic, current_scope.get(), periods.now()
        request = scope and scope.request
        if now > self.end or select.query.model._meta.app_label == "cachecontract":
            return
        if not (request and shapes.would_be_cached(request, select, result)):
            traffic.other_reads += 1
            return
        if (known := self._shapes.get(select.sql)) is None:
            if len(self._shapes) >= MAX_SHAPES:
                traffic.dropped_reads += 1
                return
            known = self._shapes[select.sql] = shapes.describe(select)
            traffic.shapes[self._digest(select.sql)] = known[0]
        shape, group_places = known
        shape.reads += 1
        shape.seconds += seconds
        view = _view_of(request)
        if view in shape.views or len(shape.views) < MAX_VIEWS:
            shape.views[view] = shape.views.get(view, 0) + 1
        slot = _quick_hash((id(shape), *select.params))
        self._loop_finder.note(request, view, shape, slot)
        if shape.refusal:
            return
        if (seen := self._seen.get(slot)) is None:
            seen = self._seen[slot] = [self._digest(select.params), 0]
        digest = seen[0]
        if digest % (1 << shape.thinning) == 0:
            if digest not in shape.keys:
                self._add_key(shape, digest, [select.params[place] for place in group_places])
            if key := shape.keys.get(digest):
                key.reads += 1
                # An entry expires too, which is as if its result had changed.
                found = (int((now - self.start) // DEFAULT_TTL), *_first_rows(result))
                if (latest := _quick_hash(found)) != seen[1]:
                    seen[1] = latest
                    key.loads += 1
                    if len(key.results) < MAX_RESULTS_PER_KEY:
                        key.results.add(self._digest(found))

    def _add_key(self, shape: RecordedShape, digest: int, group: list[Any]) -> None:
        shape.keys[digest] = Key()
        room = min(MAX_KEYS_PER_SHAPE, MAX_KEYS // len(self._shapes))
        if len(shape.groups) < room:
            shape.groups.add(self._digest(group))
        while len(shape.keys) > room:
            shape.thin(shape.thinning + 1)

    def _after_statement(self, sql: Any, vendor: str, seconds: float) -> None:
        if type(sql) is not str or not sql.startswith(("INSERT", "UPDATE", "DELETE")):
            return
        if "cachecontract_" in sql[:40] or periods.now() > self.end:
            return
        if isinstance(statement := parse(sql, vendor), Write) and self._lock.acquire(timeout=0.002):
            try:
                by_columns = self._traffic.writes.setdefault(statement.table, {})
                is_narrow = statement.verb == "UPDATE" and len(by_columns) < MAX_COLUMN_SETS
                columns = " ".join(statement.assigned) if is_narrow else ""
                writes = by_columns.setdefault(columns, Writes())
                writes.count += 1
                writes.seconds += seconds
            finally:
                self._lock.release()

    def _digest(self, value: object) -> int:
        return int.from_bytes(codec.digest(b"%d %a" % (self.recording, value))[:5])


def _quick_hash(values: tuple[Any, ...]) -> int:
    """It differs between processes, and never leaves this one."""
    try:
        return hash(values)
    except TypeError:  # An array.
        return hash(repr(values))


def _view_of(request: HttpRequest) -> str:
    match = getattr(request, "resolver_match", None)
    return match.view_name if match else "middleware"


def _first_rows(result: Any) -> tuple[Any, ...]:
    """The compiler gives a list of chunks, one row, or None."""
    if type(result) is list:
        return tuple(result[0][:MAX_ROWS_COMPARED]) if result else ()
    return (result,)
