"""Recognises a query that has been compiled before, without compiling it again.

A *fingerprint* holds everything that Django's own compiler reads from a query. Other code can read
anything, such as the current tenant, so a fingerprint stands for the SQL only if ``trace()`` has
seen that no other code took part in compiling it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import django
from django.core.exceptions import FieldError
from django.db.models import F, Field, ForeignKey, ForeignObject, Lookup, Model, Q, Value
from django.db.models.base import ModelBase
from django.db.models.expressions import BaseExpression, Col
from django.db.models.functions.datetime import TimezoneMixin
from django.db.models.lookups import Transform, YearLookup
from django.db.models.sql import Query
from django.db.models.sql.datastructures import BaseTable, Join
from django.db.models.sql.where import NothingNode, WhereNode

#: The query's structure, and the values that it compares with.
Fingerprint = tuple[tuple[Any, ...], tuple[Any, ...]]
Parts = list[Any]

_TRUSTED_CODE = tuple(f"{Path(file).parent}{os.sep}" for file in (django.__file__, __file__))
#: Two values of one of these types are equal only if the database can't tell them apart.
_EXACT = frozenset({type(None), bool, int, str, bytes, UUID, date, timedelta})
_SPELLED: dict[type, Callable[[Any], str]] = {
    float: repr, Decimal: str, datetime: datetime.isoformat, time: time.isoformat,
}  # fmt: skip
SIMPLE = frozenset({int, str, UUID, bool})
#: Attributes that only repeat what the others say.
_DERIVED = frozenset({
    "_annotation_select_cache", "_constructor_args", "_extra_select_cache", "_lookup_joins",
    "_output_field_or_none", "_output_field_resolved_to_none", "allowed_default", "base_table",
    "conditional", "contains_aggregate", "contains_column_references", "contains_over_clause",
    "contains_subquery", "convert_value", "identity", "table_map",
})  # fmt: skip
_NEW_QUERY = len(vars(Query(None)))


class Unrecognisable(Exception):
    """The query holds something that a fingerprint can't stand for."""


def add_query(query: Any, parts: Parts, values: Parts) -> None:
    state = query.__dict__
    if type(query) is not Query:
        raise Unrecognisable
    if len(state) == _NEW_QUERY and not (
        query.alias_map or query.where.children or query.annotations or query.extra
    ):
        parts.append(query.model)  # As a manager made it.
        return
    _add_attributes(query, parts, values)


def add(node: Any, parts: Parts, values: Parts) -> None:
    """Each kind of node starts with its type and fixes its own length, so no two run together."""
    kind = type(node)
    parts.append(kind)
    (_ADDERS.get(kind) or _adder_for(kind))(node, parts, values)


def add_filters(model: type[Model], filters: dict[str, Any], parts: Parts, values: Parts) -> None:
    """The keyword arguments of a ``filter()`` that hasn't been applied yet."""
    parts.append(tuple(filters))
    for name, value in filters.items():
        if name.count("__") > 1 and _may_chain_lookups(model, name):
            raise Unrecognisable
        kind = type(value)
        if kind not in SIMPLE:
            if type(kind) is not ModelBase or not _points_to_primary_key(model, name):
                raise Unrecognisable
            parts.append(kind)
            value = value.__dict__.get(_points_to_primary_key(model, name))
            if (kind := type(value)) not in SIMPLE:
                raise Unrecognisable
        values += (kind, value)


@lru_cache(maxsize=4_096)
def _may_chain_lookups(model: type[Model], name: str) -> bool:
    """A lookup may replace the transform before it, and then ``trace()`` doesn't see that one."""
    try:
        lookups, *_ = Query(model).solve_lookup_type(name)
    except FieldError:  # It starts with an annotation.
        return True
    return len(lookups) > 1


@lru_cache(maxsize=4_096)
def _points_to_primary_key(model: type[Model], name: str) -> str | None:
    """The attribute that a filter by this foreign key takes from the instance that it is given."""
    for field in model._meta.concrete_fields:
        if field.name == name and isinstance(field, ForeignKey) and field.target_field.primary_key:
            return field.target_field.attname
    return None


def _add_attributes(node: Any, parts: Parts, values: Parts) -> None:
    for name, value in node.__dict__.items():
        if name in _DERIVED:
            continue
        kind = type(value)
        if value is None or kind is bool or kind is str:
            parts += (name, value)
        elif kind is dict and not value:
            parts += (name, ())
        else:
            parts += (name, kind)
            (_ADDERS.get(kind) or _adder_for(kind))(value, parts, values)
    parts.append(...)


def _add_lookup(lookup: Any, parts: Parts, values: Parts) -> None:
    for name, value in lookup.__dict__.items():
        if name == "rhs":
            _add_value(value, parts, values)
        elif name not in _DERIVED:
            parts.append(name)
            add(value, parts, values)
    parts.append(...)


def _add_value(value: Any, parts: Parts, values: Parts) -> None:
    kind = type(value)
    if kind in _EXACT:
        values += (kind, value)
    elif kind in _SPELLED:
        values += (kind, _SPELLED[kind](value))
    elif kind is list or kind is tuple:
        values += (kind, len(value))
        if len(kinds := set(map(type, value))) == 1 and kinds <= _EXACT:
            values += (None, *kinds, *value)
        else:
            for item in value:
                _add_value(item, parts, values)
    elif isinstance(value, Enum) and isinstance(value, int | str):
        values += (kind, value)
    elif kind in (dict, set, frozenset):
        raise Unrecognisable  # To these, 1 and True are one key.
    else:
        values.append(...)
        add(value, parts, values)


def _add_literal(literal: Any, parts: Parts, values: Parts) -> None:
    # Its type decides how the selected value is converted.
    parts += (type(literal.value), literal.for_save)
    _add_value(literal.value, parts, values)
    add(literal.__dict__.get("output_field"), parts, values)


def _add_tree(tree: Any, parts: Parts, values: Parts) -> None:
    parts += (tree.connector, tree.negated, len(tree.children))
    for child in tree.children:
        add(child, parts, values)


def _add_column(column: Any, parts: Parts, values: Parts) -> None:
    parts += (column.alias, id(column.target))
    _add_field(column.output_field, parts, values)


def _add_field(field: Any, parts: Parts, values: Parts) -> None:
    # Whoever keeps a fingerprint keeps its query too, so these ids aren't used again.
    if "model" in field.__dict__:
        parts.append(id(field))
    elif type(field).__module__ == Field.__module__:
        options = ("max_length", "max_digits", "decimal_places", "db_collation")
        parts.append((type(field), *map(field.__dict__.get, options)))
    else:
        raise Unrecognisable


def _add_join(join: Any, parts: Parts, values: Parts) -> None:
    if join.filtered_relation is not None:
        raise Unrecognisable
    parts += (join.table_alias, join.parent_alias, join.join_type, join.nullable)
    parts += (join.table_name, id(join.join_field))


def _add_table(table: Any, parts: Parts, values: Parts) -> None:
    parts += (table.table_name, table.table_alias)


def _add_sequence(items: Any, parts: Parts, values: Parts) -> None:
    parts.append(len(items))
    for item in items:
        if type(item) is str:
            parts.append(item)
        else:
            add(item, parts, values)


def _add_mapping(mapping: Any, parts: Parts, values: Parts) -> None:
    parts.append(tuple(mapping))
    for item in mapping.values():
        if type(item) is int:
            parts.append(item)
        else:
            add(item, parts, values)


def _add_names(names: Any, parts: Parts, values: Parts) -> None:
    parts.append(frozenset(names))


def _add_itself(value: Any, parts: Parts, values: Parts) -> None:
    parts.append(value)


def _add_spelling(value: Any, parts: Parts, values: Parts) -> None:
    parts.append(_SPELLED[type(value)](value))


def _add_nothing(value: Any, parts: Parts, values: Parts) -> None:
    pass


def _refuse(value: Any, parts: Parts, values: Parts) -> None:
    raise Unrecognisable


Adder = Callable[[Any, Parts, Parts], None]
_ADDERS: dict[type, Adder] = {
    **dict.fromkeys((*_EXACT, ZoneInfo), _add_itself),
    **dict.fromkeys(_SPELLED, _add_spelling),
    **dict.fromkeys((list, tuple), _add_sequence),
    **dict.fromkeys((set, frozenset), _add_names),
    **dict.fromkeys((WhereNode, Q), _add_tree),
    dict: _add_mapping,
    BaseTable: _add_table,
    Col: _add_column,
    Join: _add_join,
    NothingNode: _add_nothing,
    Value: _add_literal,
}


def _adder_for(kind: type) -> Adder:
    adder: Adder = _refuse
    if issubclass(kind, ModelBase):
        adder = _add_itself
    elif issubclass(kind, Field):
        adder = _add_field
    elif issubclass(kind, BaseExpression | F) and is_djangos(kind):
        adder = _add_lookup if issubclass(kind, Lookup) else _add_attributes
    if len(_ADDERS) < 2_000:  # Some programs make classes as they go.
        _ADDERS[kind] = adder
    return adder


def is_trusted(attribute: Any) -> bool:
    for wrapped in ("__func__", "fget", "real_func", "func"):
        attribute = getattr(attribute, wrapped, None) or attribute
    code = getattr(attribute, "__code__", None)
    if code and not code.co_filename.startswith(_TRUSTED_CODE):
        return False
    # One of our patches may lie over somebody else's.
    return not hasattr(attribute, "__wrapped__") or is_trusted(attribute.__wrapped__)


def is_djangos(kind: type, methods: Iterable[str] | None = None) -> bool:
    """Whether nobody has overridden or patched these methods: by default, all but constructors."""
    if methods is not None:
        return all(is_trusted(getattr(kind, name, None)) for name in methods)
    return all(
        is_trusted(attribute)
        for base in kind.__mro__
        if base.__module__ not in ("builtins", "typing")
        for name, attribute in vars(base).items()
        if name != "__init__"
    )


class Trace(NamedTuple):
    sql: str
    params: Any
    #: Whether only Django's own code took part.
    is_djangos: bool
    uses_time_zone: bool


def trace(compiler: Any) -> Trace:
    """Compile the compiler's query again, and look at each thing that goes into its SQL."""
    operations = compiler.connection.ops
    find_class, nodes = operations.compiler, []
    kinds: set[type] = set()

    def traced_class(name: str) -> Callable[..., Any]:
        def make(*args: Any) -> Any:
            made = find_class(name)(*args)
            compile_node = made.compile
            kinds.update((type(made), type(made.query)))

            def compile_traced(node: Any) -> Any:
                nodes.append(node)
                return compile_node(node)

            made.compile = compile_traced
            return made

        return make

    operations.compiler = traced_class  # Subqueries make compilers of their own.
    try:
        again = compiler.query.clone().get_compiler(compiler.using, None, compiler.elide_empty)
        sql, params = again.as_sql()
    finally:
        del operations.compiler
    kinds.update(map(type, nodes))
    read = {node.target.model for node in nodes if isinstance(node, Col)} | {compiler.query.model}
    return Trace(
        sql,
        params,
        all(map(_is_plain_part, kinds))
        and all(map(_has_plain_fields, nodes))
        and all(map(_resolves_names_plainly, filter(None, read))),
        # A year is compared by its bounds in the current time zone, without being extracted.
        any(issubclass(kind, TimezoneMixin | YearLookup) for kind in kinds),
    )


def _is_plain_part(kind: type) -> bool:
    """A lookup that was asked for by name is constructed after the fingerprint is taken."""
    is_named = issubclass(kind, Lookup | Transform)
    return is_djangos(kind) and (not is_named or _constructs_plainly(kind))


def _constructs_plainly(kind: type) -> bool:
    return all(is_djangos(base, ["__init__"]) for base in kind.__mro__)


def _resolves_names_plainly(model: type[Model]) -> bool:
    """A field may turn a name into whichever of Django's own columns or lookups it likes."""
    methods = ("get_col", "get_lookup", "get_transform")
    return all(is_djangos(type(field), methods) for field in model._meta.get_fields())


def _has_plain_fields(node: Any) -> bool:
    if isinstance(node, Join):
        field: Any = getattr(node.join_field, "field", node.join_field)
        restriction = type(field).get_extra_restriction
        return restriction is ForeignObject.get_extra_restriction and is_trusted(restriction)
    if isinstance(node, Col):
        return is_djangos(type(node.target), ["select_format"])
    holder: Any = node.lhs if isinstance(node, Lookup) else node
    if not isinstance(node, Lookup | Value):
        return True
    field = getattr(holder, "_output_field_or_none", None)
    methods = ("get_prep_value", "get_db_prep_value", "get_placeholder", "get_placeholder_sql")
    while field is not None and is_djangos(type(field), (*methods, "to_python")):
        if isinstance(field, ForeignKey):
            field = field.target_field
        else:
            field = getattr(field, "base_field", None) or getattr(field, "output_field", None)
    return field is None
