"""The patches through which ordinary ORM reads reach the cache, and what they need of a queryset.

Only the entry points that are patched here can be cached. ``iterator()``, ``explain()``, ``raw()``
and anything that drives a compiler by hand never are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache, wraps
from operator import attrgetter
from typing import Any, Protocol

from asgiref.sync import iscoroutinefunction
from django.core.handlers.base import BaseHandler
from django.db import models, router, transaction
from django.db.models import Model, QuerySet, query
from django.db.models.deletion import Collector
from django.db.models.expressions import ColPairs
from django.db.models.fields.related_descriptors import ForwardManyToOneDescriptor

from . import fingerprints
from .fingerprints import SIMPLE, Fingerprint, Unrecognisable, is_djangos

#: Django 5.2 has no fetch modes.
_DEFAULT_FETCH_MODE = getattr(query, "DEFAULT_FETCH_MODE", None)
_VALUE_ITERABLES = (
    query.ValuesIterable, query.ValuesListIterable, query.FlatValuesListIterable,
    query.NamedValuesListIterable,
)  # fmt: skip
_METHODS_UNDER_GET = (
    "__init__", "__len__", "_chain", "_clone", "_fetch_all", "_filter_or_exclude",
    "_filter_or_exclude_inplace", "db", "filter", "order_by", "query",
)  # fmt: skip


class Ask(Enum):
    """What is wanted of a queryset."""

    ROWS = "rows"
    COUNT = "count"
    EXISTS = "exists"
    AGGREGATE = "aggregate"


class Evaluate(Protocol):
    def __call__(
        self, block: Any, queryset: Any, ask: Ask, run: Callable[[], Any], arguments: Any = None
    ) -> Any:
        """Returns what ``run()``, which is Django's own way, would."""


class GetOne(Protocol):
    def __call__(
        self, block: Any, model: Any, using: str | None, hints: Any, recipe: Fingerprint,
        run: Callable[[], Any],
    ) -> Model: ...  # fmt: skip


def intercept_evaluation(blocks: ContextVar[Any], evaluate: Evaluate) -> None:
    """Patches ``QuerySet._fetch_all()``, ``count()``, ``exists()`` and ``aggregate()``."""
    target: Any = QuerySet
    fetch_all, aggregate = target._fetch_all, target.aggregate

    @wraps(fetch_all)
    def _fetch_all(self: Any) -> None:
        if self._result_cache is None and (block := blocks.get()):
            if self._query.select_for_update:
                block.note_lock()  # SQLite's SQL doesn't show it.
            elif self.model in block.models:
                self._result_cache = evaluate(
                    block, self, Ask.ROWS, lambda: list(self._iterable_class(self))
                )
        fetch_all(self)

    def summarising(original: Any, ask: Ask) -> Any:
        @wraps(original)
        def method(self: Any) -> Any:
            block = blocks.get()
            if block and self.model in block.models and self._result_cache is None:
                return evaluate(block, self, ask, lambda: original(self))
            return original(self)

        return method

    @wraps(aggregate)
    def aggregating(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (block := blocks.get()) and self.model in block.models:
            return evaluate(
                block, self, Ask.AGGREGATE, lambda: aggregate(self, *args, **kwargs), (args, kwargs)
            )
        return aggregate(self, *args, **kwargs)

    target._fetch_all, target.aggregate = _fetch_all, aggregating
    target.count = summarising(target.count, Ask.COUNT)
    target.exists = summarising(target.exists, Ask.EXISTS)


def intercept_get(blocks: ContextVar[Any], get_one: GetOne) -> None:
    """Patches ``QuerySet.get()``, so that a call that was seen before builds no query."""
    original = QuerySet.get

    @wraps(original)
    def get(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        block = blocks.get()
        recipe = block and self.model in block.models and not args and _recipe_of_get(self, kwargs)
        if not recipe:
            return original(self, *args, **kwargs)
        found = get_one(
            block, self.model, self._db, self._hints, recipe, lambda: original(self, **kwargs)
        )
        if self._known_related_objects:
            attach_known_objects(self, [found])
        return found

    QuerySet.get = get  # type: ignore[method-assign, assignment]


def intercept_foreign_keys(blocks: ContextVar[Any], get_one: GetOne) -> None:
    """Patches the descriptor's ``get_object()``, so that following a key builds no query."""
    original = ForwardManyToOneDescriptor.get_object

    @wraps(original)
    def get_object(self: Any, instance: Model) -> Any:
        if block := blocks.get():
            model, attname = _plain_relation(self)
            value = instance.__dict__.get(attname)
            mode = getattr(instance._state, "fetch_mode", None)
            if model in block.models and type(value) in SIMPLE and mode is _DEFAULT_FETCH_MODE:
                recipe, hints = ((self,), (type(value), value)), {"instance": instance}
                return get_one(block, model, None, hints, recipe, lambda: original(self, instance))
        return original(self, instance)

    ForwardManyToOneDescriptor.get_object = get_object  # type: ignore[method-assign]


def follow_atomic_blocks(blocks: ContextVar[Any]) -> None:
    """Patches ``atomic()`` to be in ``block.holds`` while it is open, unless Django opened it.

    Connections can't say: async code has no way to see the one that its queries will use.
    """
    atomic: Any = transaction.Atomic
    enter, leave, make_view_atomic = atomic.__enter__, atomic.__exit__, BaseHandler.make_view_atomic

    @wraps(enter)
    def __enter__(self: Any) -> None:
        enter(self)
        if block := blocks.get():
            block.holds.append(self)

    @wraps(leave)
    def __exit__(self: Any, *exc_info: object) -> Any:
        try:
            return leave(self, *exc_info)
        finally:
            if (block := blocks.get()) and self in block.holds:
                block.holds.remove(self)

    @wraps(make_view_atomic)
    def for_atomic_requests(self: BaseHandler, view: Any) -> Any:
        made, block = make_view_atomic(self, view), blocks.get()
        if made is view or block is None or iscoroutinefunction(view):
            return made
        depth = len(block.holds)

        @wraps(view)
        def inside(*args: Any, **kwargs: Any) -> Any:
            del block.holds[depth:]
            return view(*args, **kwargs)

        return make_view_atomic(self, inside)

    atomic.__enter__, atomic.__exit__ = __enter__, __exit__
    BaseHandler.make_view_atomic = for_atomic_requests  # type: ignore[method-assign]


def hold_while_preparing_writes(hold: Callable[[], AbstractContextManager[object]]) -> None:
    """Patches the methods that read in order to write, or that promise the present."""
    checks = ("clean_fields", "validate_unique", "validate_constraints")
    methods: dict[type, tuple[str, ...]] = {
        Model: ("save_base", "refresh_from_db", *checks),
        QuerySet: ("get_or_create", "bulk_create"),
        Collector: ("collect",),
        models.UniqueConstraint: ("validate",),
    }

    def holding(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            with hold():
                return original(*args, **kwargs)

        return method

    for owner, names in methods.items():
        for name in names:
            setattr(owner, name, holding(getattr(owner, name)))


def is_for_writing(queryset: Any) -> bool:
    return bool(queryset._for_write or queryset._query.select_for_update)


def is_made_by_get(queryset: Any, model: type[Model]) -> bool:
    """A field may run queries of its own while ``get()`` is building its filter."""
    return queryset.model is model and bool(queryset._query.high_mark == query.MAX_GET_RESULTS)


def outline(queryset: Any, ask: Ask) -> tuple[Any, ...]:
    """Tells most queries apart, for a small part of the cost of a fingerprint."""
    built = queryset._query
    return queryset.model, ask._value_, len(built.where.children), len(built.alias_map)


def routing_of(queryset: Any) -> tuple[str | None, dict[str, Any]]:
    """The database that ``using()`` named, and the hints for routers."""
    return queryset._db, queryset._hints


def makes_instances(queryset: Any) -> bool:
    return queryset._iterable_class is query.ModelIterable


def _is_read_plainly(queryset: Any) -> bool:
    if makes_instances(queryset):
        return getattr(queryset, "_fetch_mode", None) is _DEFAULT_FETCH_MODE
    return queryset._iterable_class in _VALUE_ITERABLES


def has_unbuilt_filter(queryset: Any) -> bool:
    """A related manager leaves its filter unbuilt until somebody looks at the query."""
    return queryset._deferred_filter is not None


def build_filter(queryset: Any) -> None:
    queryset.query  # noqa: B018


def fingerprint(queryset: Any, ask: Ask, arguments: Any = None) -> Fingerprint | None:
    """Equal for two querysets only if they give the same result from the same rows."""
    if ask is Ask.ROWS and not _is_read_plainly(queryset):
        return None
    parts: list[Any] = [ask._value_, queryset._iterable_class, queryset._fields]
    values: list[Any] = []
    try:
        _add_queryset(queryset, parts, values)
        if arguments:
            fingerprints.add(arguments, parts, values)
        found = tuple(parts), tuple(values)
        if queryset._fields:
            hash(found[0][2])
    except (Unrecognisable, TypeError, RecursionError):
        return None
    return found


def _add_queryset(queryset: Any, parts: list[Any], values: list[Any]) -> None:
    fingerprints.add_query(queryset._query, parts, values)
    if queryset._deferred_filter:
        negated, args, kwargs = queryset._deferred_filter
        if negated or args or not _builds_plainly(queryset.__class__):
            raise Unrecognisable
        fingerprints.add_filters(queryset.model, kwargs, parts, values)


def _recipe_of_get(queryset: Any, filters: dict[str, Any]) -> Fingerprint | None:
    if (
        is_for_writing(queryset)
        or queryset._prefetch_related_lookups
        or queryset._iterable_class is not query.ModelIterable
        or getattr(queryset, "_fetch_mode", None) is not _DEFAULT_FETCH_MODE
        or not _builds_plainly(queryset.__class__)
    ):
        return None
    parts: list[Any] = ["get", queryset._sticky_filter]
    values: list[Any] = []
    try:
        _add_queryset(queryset, parts, values)
        fingerprints.add_filters(queryset.model, filters, parts, values)
    except (Unrecognisable, RecursionError):
        return None
    return tuple(parts), tuple(values)


@lru_cache(maxsize=4_096)
def _builds_plainly(kind: type) -> bool:
    return is_djangos(kind, _METHODS_UNDER_GET) and is_djangos(QuerySet, ["get"])


@lru_cache(maxsize=8_192)
def _plain_relation(descriptor: Any) -> tuple[Any, str]:
    """The related model and the key's attribute, if only Django's code decides the query."""
    field = descriptor.field
    manager = field.remote_field.model._base_manager
    is_plain = (
        isinstance(field, models.ForeignKey)
        and is_djangos(type(field), ("get_reverse_related_filter", "get_extra_descriptor_filter"))
        and is_djangos(type(descriptor), ("get_queryset",))
        and is_djangos(ForwardManyToOneDescriptor, ("get_object",))
        and is_djangos(type(manager))
        and manager._db is None
        and is_djangos(manager._queryset_class, (*_METHODS_UNDER_GET, "get", "all", "fetch_mode"))
    )
    return field.remote_field.model, field.attname if is_plain else ""


def can_copy_instances(compiler: Any) -> bool:
    """Whether filling in attributes gives what ``ModelIterable`` would."""
    model = compiler.klass_info["model"]
    return (
        is_djangos(query.ModelIterable)
        and is_djangos(query.RelatedPopulator)
        and not any(isinstance(selected, ColPairs) for selected, *_ in compiler.select)
        and not any(hasattr(model, name) for name in compiler.annotation_col_map)
    )


def converts_plainly(compiler: Any) -> bool:
    """Whether equal rows always give equal values. A custom field may go by who is asking."""
    selected = compiler.query.annotation_select.values()
    if compiler.select:
        selected = [expression for expression, *_ in compiler.select]
    converters = compiler.get_converters(selected).values()
    return (
        all(map(is_djangos, _VALUE_ITERABLES))
        and is_djangos(QuerySet, ("count", "exists", "aggregate"))
        and all(fingerprints.is_trusted(step) for steps, _ in converters for step in steps)
    )


def known_objects(queryset: Any) -> Iterator[Model]:
    for objects in queryset._known_related_objects.values():
        yield from objects.values()


def attach_known_objects(queryset: Any, instances: Sequence[Model]) -> None:
    """Point each instance back at the object whose related manager it came from."""
    for field, objects in queryset._known_related_objects.items():
        attnames = [each.attname for each in field.local_related_fields]
        key_of, name = attrgetter(*attnames), field.cache_name
        # Assigning checks the routers and sets the key again, which is slower than the rest.
        is_plain = not router.routers and (
            type(getattr(queryset.model, field.name)) is ForwardManyToOneDescriptor
        )
        for instance in instances:
            state = instance._state
            if name in state.fields_cache or not all(map(instance.__dict__.__contains__, attnames)):
                continue
            if (related := objects.get(key_of(instance))) is None:
                continue
            if is_plain and related._state.db == state.db:
                state.fields_cache[name] = related
            else:
                setattr(instance, field.name, related)
