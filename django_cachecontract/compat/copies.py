"""Keeps an instance that came from the cache from writing old values back.

Such an instance is a *copy*. Before a bare ``save()``, it asks the database whether the row is
still what it was loaded from. If so, it is as good as an instance that the ORM read at that moment,
and Django's own ``save()`` runs unchanged. If not, it raises ``StaleCopy``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import wraps
from pprint import saferepr
from typing import Any, Protocol
from uuid import UUID

from cachebox import LRUCache
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field, Model, QuerySet
from django.db.models.base import ModelState

from ..exceptions import StaleCopy
from .queries import Compiled, Parameter, Sql

#: The database gives these back exactly as they were saved. It may round or reformat others.
_STORED_AS_GIVEN = (type(None), bool, int, str, UUID, date)

#: Each is asked about a copy whose row has changed, and may let it be saved all the same.
excuses: list[Callable[[Model], bool]] = []


class Origin(Protocol):
    def as_loaded(self) -> Mapping[str, Any]:
        """The copy's values, by attribute name, as they came from the cache."""


class Snapshot(dict[str, Any]):
    def as_loaded(self) -> Mapping[str, Any]:
        return self


class CopyState(ModelState):
    """The ``_state`` of a copy."""

    adding = False
    origin: Origin
    #: Columns that the instance has saved or refreshed since, each with the value that the row
    #: should have now. The tuple is empty where that isn't known, and then any value will do.
    renewed: Mapping[str, tuple[Any, ...]] = {}
    if hasattr(ModelState, "__del__"):
        # Django 6's finalizer clears the related objects, which the collector frees anyway. Putting
        # a do-nothing C function in its place saves about 5% of a warm read of 20 or 100 rows.
        __del__ = object.__init__

    def __getstate__(self) -> dict[str, Any]:
        loaded = self.origin.as_loaded()
        portable = {n: bytes(v) if type(v) is memoryview else v for n, v in loaded.items()}
        state = {**self.__dict__, "origin": Snapshot(portable)}
        state.pop("peers", None)
        return state


def mark_as_copy(instance: Model, origin: Origin) -> None:
    track_copies(type(instance))
    state: Any = instance._state
    state.__class__, state.origin = CopyState, origin


def origin_of(instance: Model) -> Origin | None:
    """Where a copy came from. None for an ordinary instance."""
    state = instance._state
    return state.origin if type(state) is CopyState else None


def make_ordinary(instance: Model) -> None:
    """Undo ``mark_as_copy``, for the instance and those joined to it."""
    if type(instance._state) is CopyState:
        _drop_guard(instance)
        for related in instance._state.fields_cache.values():
            if isinstance(related, Model):
                make_ordinary(related)


def _drop_guard(instance: Model) -> None:
    state: Any = instance._state
    if type(state) is CopyState:
        adding = state.adding
        state.__class__ = ModelState  # type: ignore[assignment]
        state.adding = adding
        del state.origin
        vars(state).pop("renewed", None)


def track_copies(model: type[Model]) -> None:
    """Guard this model's copies. Its other instances pay for one call on each save or refresh."""
    if "_guards_copies" not in vars(model):
        for name, guard in _GUARDS.items():
            _wrap(model, name, guard)
        model._guards_copies = True  # type: ignore[attr-defined]


def _wrap(model: Any, name: str, guard: Callable[..., Any]) -> None:
    """The guard goes outside the model's own method, so it sees the caller's own arguments."""
    own = vars(model).get(name)

    @wraps(getattr(model, name))
    def method(self: Model, *args: Any, **kwargs: Any) -> Any:
        # A subclass's bases may put other methods between this class and those that it has now.
        original = own.__get__(self, type(self)) if own else getattr(super(model, self), name)
        if type(self._state) is not CopyState:
            return original(*args, **kwargs)
        return guard(self, original, *args, **kwargs)

    setattr(model, name, method)


def guard_save(copy: Model, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Judges the call as it was written, before Django or a package fills in ``update_fields``."""
    if kwargs.get("update_fields") is None and len(args) < 4:  # Django 5.2 takes it fourth.
        _require_current(copy, kwargs)
    return save(*args, **kwargs)


def guard_save_base(copy: Model, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Sees what is really written, since a model's ``save()`` may add or drop ``update_fields``."""
    if (names := kwargs.get("update_fields")) is None:
        _require_current(copy, kwargs)
        return save(*args, **kwargs)
    return _renewing(copy, names, lambda: save(*args, **kwargs))


def guard_refresh(copy: Model, refresh: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("using", "fields", "from_queryset"), args, strict=False)) | kwargs
    held = [field for field in _held_fields(copy) if not field.primary_key]
    names = given.get("fields")
    if names is not None and not args[1:]:
        names = kwargs["fields"] = list(names)
    refreshed = held if names is None else _fields_named(copy, names)
    if (source := given.get("from_queryset")) is not None and names is None:
        listed, are_deferred = source.all().query.deferred_loading
        refreshed = [f for f in held if bool({f.name, f.attname} & listed) != are_deferred]
    result = _renewing(copy, [f.name for f in refreshed], lambda: refresh(*args, **kwargs))
    if {*held} <= {*refreshed}:
        _drop_guard(copy)
    return result


def guard_reduce(copy: Model, reduce: Callable[[], Any]) -> Any:
    """The process that unpickles a copy may never have made one of this model."""
    make, arguments, *rest = reduce()
    return (_unpickle_copy, (make, arguments), *rest)


def _unpickle_copy(make: Callable[..., Model], arguments: tuple[Any, ...]) -> Model:
    instance = make(*arguments)
    track_copies(type(instance))
    return instance


_GUARDS: dict[str, Callable[..., Any]] = {
    "save": guard_save,
    "save_base": guard_save_base,
    "refresh_from_db": guard_refresh,
    "__reduce__": guard_reduce,
}


def _fields_named(copy: Model, names: Iterable[str]) -> list[Field[Any, Any]]:
    names = set(names)
    return [field for field in copy._meta.concrete_fields if {field.name, field.attname} & names]


def _held_fields(copy: Model) -> list[Field[Any, Any]]:
    """Those that a bare save would write, and whose values came from the cache or the row."""
    state: Any = copy._state
    known = {*state.origin.as_loaded(), *state.renewed} & vars(copy).keys()
    return [f for f in copy._meta.concrete_fields if f.attname in known and not f.generated]


def _renewing(copy: Model, names: Iterable[str], action: Callable[[], Any]) -> Any:
    """Run an action after which the row and the instance agree on these columns."""
    state: Any = copy._state
    fields, before = _fields_named(copy, names), state.renewed
    # Receivers may save again while it runs, and by then these columns have changed.
    state.renewed = {**before, **{field.attname: () for field in fields}}
    try:
        result = action()
    except BaseException:
        state.renewed = before
        raise
    if type(state) is CopyState:
        known = {}
        for field in fields:
            value = vars(copy).get(field.attname, NotImplemented)
            if type(value) in _STORED_AS_GIVEN and _is_clean(field, value):
                # The earlier values stay acceptable, since a rollback may bring one back.
                known[field.attname] = (*before.get(field.attname, ())[-9:], value)
        state.renewed = {**state.renewed, **known}
    return result


def _is_clean(field: Field[Any, Any], value: Any) -> bool:
    is_built_in = type(field).__module__.startswith("django.db.models.")
    return is_built_in and type(field.to_python(value)) is type(value)


def _require_current(copy: Model, options: Mapping[str, Any]) -> None:
    """Raise unless the copy may be saved whole. After that, it is an ordinary instance."""
    state: Any = copy._state
    loaded = state.origin.as_loaded()
    is_same_row = all(
        field.attname not in loaded
        or str(getattr(copy, field.attname)) == str(loaded[field.attname])
        for field in copy._meta.pk_fields
    )
    if is_same_row and copy.pk is not None and not options.get("force_insert"):
        problem = _what_changed(copy, loaded, options.get("using"))
        if problem and not any(excuse(copy) for excuse in excuses):
            raise StaleCopy(
                f"This {copy._meta.label} came from the cache, and its row {problem}. Nothing was "
                "saved. Save only what you changed, with save(update_fields=[...]), or read the "
                "row again, with refresh_from_db(), and repeat the change."
            )
    _drop_guard(copy)


def _what_changed(copy: Model, loaded: Mapping[str, Any], using: str | None) -> str | None:
    renewed = copy._state.renewed  # type: ignore[attr-defined]
    fields = [f for f in _held_fields(copy) if renewed.get(f.attname) != ()]
    home = router.db_for_write(type(copy), instance=copy)
    row = _read_row(copy, fields, using or home)
    if row is None and using not in (None, home, copy._state.db):
        row = _read_row(copy, fields, home)  # It is being copied to a database that lacks it.
    if row is None:
        return "has been deleted since"
    changed = []
    for field, now in zip(fields, row, strict=False):
        expected = [*renewed.get(field.attname, ())]
        expected += [loaded[field.attname]] if field.attname in loaded else []
        if not any(_same(field, value, now) for value in expected):
            changed.append(field.name)
    return f"has changed since, in {', '.join(changed)}" if changed else None


def _read_row(copy: Model, fields: list[Field[Any, Any]], alias: str) -> list[Any] | None:
    connection = connections[alias]
    sql, converters = _row_query(type(copy), fields, connection)
    key = [f.get_db_prep_value(getattr(copy, f.attname), connection) for f in copy._meta.pk_fields]
    with connection.cursor() as cursor:
        cursor.execute(sql.text, sql.bind(key))
        row = cursor.fetchone()
    return row and [converters[i](v) if i in converters else v for i, v in enumerate(row)]


def _row_query(
    model: type[Model], fields: list[Field[Any, Any]], connection: BaseDatabaseWrapper
) -> tuple[Sql, dict[int, Callable[[Any], Any]]]:
    """Compiled once for each connection, since compiling costs more than the query does."""
    if (known := vars(connection).get("cachecontract_row_queries")) is None:
        known = vars(connection)["cachecontract_row_queries"] = LRUCache(500)
    attnames = tuple(field.attname for field in fields)
    if (found := known.get((model, attnames))) is None:
        key = {f.attname: Parameter(i, f) for i, f in enumerate(model._meta.pk_fields)}
        # No manager, which could hide the row.
        rows: QuerySet[Any] = QuerySet(model).filter(**key).order_by().values_list(*attnames)
        compiled = Compiled(rows, connection)
        found = known[model, attnames] = (compiled.sql, compiled.converters())
    return found


def _same(field: Field[Any, Any], one: Any, other: Any) -> bool:
    # psycopg 2 gives a view of characters, which isn't equal to the same bytes.
    one, other = (bytes(v) if type(v) is memoryview else v for v in (one, other))
    if isinstance(one, dict | list) and isinstance(other, dict | list):
        if one == other:
            return saferepr(one) == saferepr(other) or type(one) is not type(other)  # True isn't 1.
    # NaN isn't equal to itself, and comparing NumPy arrays gives an array.
    elif (one == other) is True or ((one != one) is True and (other != other) is True):
        return True
    # A custom field's values may have no equality, or a descriptor may have wrapped them.
    try:
        one, other = field.get_prep_value(one), field.get_prep_value(other)
    except (TypeError, ValueError):
        return False
    return (one == other) is True or saferepr(one) == saferepr(other)
