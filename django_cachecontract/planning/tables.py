"""What the models say about each table, and which tables a piece of SQL mentions."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from uuid import UUID

from django.apps import apps
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from ..contracts.keys import AnyField, stored_as
from .dependency_keys import canonical
from .lexer import paths, tokens_of

_ONE_SPELLING = {"BooleanField", "DateField", "IntegerField", "UUIDField"}
_TEXT = {"CharField", "TextField", "SlugField"}
#: How Django sends these to a database that has no type for them.
_AS_TEXT = {"DateField": re.compile(r"\d{4}-\d\d-\d\d"), "UUIDField": re.compile("[0-9a-f]{32}")}
_DJANGOS_ALIAS = re.compile(r"[a-z]{1,2}\d+")


def table_name(db_table: str) -> str:
    """A table's name without its schema, quotes or case. Merging two tables is safe."""
    return db_table.rpartition(".")[2].strip('"`[] ').lower()


def column_name(column: AnyField) -> str:
    return str(column.column).lower()


def unique_keys(model: type[models.Model]) -> list[tuple[AnyField, ...]]:
    """The sets of columns in the model's own table that no two rows share."""
    meta = model._meta
    local: dict[str, AnyField] = {}
    for column in meta.local_concrete_fields:
        local[column.name] = local[column.attname] = column
    together = [*meta.unique_together, *(each.fields for each in meta.total_unique_constraints)]
    return [
        tuple(meta.pk_fields),
        *((f,) for f in meta.local_concrete_fields if f.unique and not f.primary_key),
        *(tuple(local[name] for name in names) for names in together if set(names) <= set(local)),
    ]


def generic_id_fields(model: type[models.Model]) -> list[AnyField]:
    """The columns that hold the object ids of the model's generic foreign keys."""
    names = {getattr(each, "fk_field", None) for each in model._meta.private_fields}
    return [column for column in model._meta.local_concrete_fields if column.name in names]


@dataclass
class Table:
    name: str
    primary_key: tuple[str, ...]
    generated: frozenset[str]
    #: Unmanaged models may stand for views, or for tables whose "primary key" repeats.
    managed: bool
    model: type[models.Model]
    #: Tables with a foreign key to this one, and those that the database itself cascades to.
    referrers: set[str] = field(default_factory=set)
    cascades: set[str] = field(default_factory=set)


def tables() -> dict[str, Table]:
    return _tables(len(apps.get_models(include_auto_created=True)))


@lru_cache(maxsize=1)
def _tables(model_count: int) -> dict[str, Table]:
    every = [m._meta for m in apps.get_models(include_auto_created=True) if not m._meta.proxy]
    found: dict[str, Table] = {}
    for meta in every:
        name = table_name(meta.db_table)
        primary_key = tuple(str(f.column).lower() for f in meta.pk_fields)
        generated = frozenset(str(f.column).lower() for f in meta.concrete_fields if f.generated)
        managed = meta.managed and name not in found
        found[name] = Table(name, primary_key, generated, managed, meta.model)
    for meta in every:
        for key in meta.local_fields:
            if isinstance(key, models.ForeignKey) and not isinstance(key.related_model, str):
                target = found.get(table_name(key.related_model._meta.db_table))
                if target:
                    target.referrers.add(table_name(meta.db_table))
                    if hasattr(key.remote_field.on_delete, "on_delete_sql"):
                        target.cascades.add(table_name(meta.db_table))
    return found


def tables_read(sql: str, vendor: str = "postgresql") -> Counter[str]:
    """How many times a query may read from each model's table."""
    known = tables()
    tokens = tokens_of(sql, vendor)
    if sql.strip() and not tokens:
        return Counter(known.keys())  # A quote never ends, so there is no telling.
    found: Counter[str] = Counter()
    for before, (*qualifiers, name) in paths(tokens):
        # A name after AS is an alias, and one after a table or Django's alias for it is a column.
        is_column = any(q in known or _DJANGOS_ALIAS.fullmatch(q) for q in qualifiers[-1:])
        if name in known and (before in ("FROM", "JOIN") or not (before == "AS" or is_column)):
            found[name] += 1
    return found


def has_plain_lookup(column: AnyField) -> bool:
    """Whether filtering by a value is SQL's ``=``, so that ``IN`` finds the same rows."""
    exact = stored_as(column).get_lookup("exact")
    return bool(
        exact and exact.__module__.startswith("django.db.") and exact.lookup_name == "exact"
    )


def kind_of(column: AnyField) -> str:
    """Columns of one kind spell equal values alike."""
    kind = stored_as(column).get_internal_type()
    if kind.endswith(("IntegerField", "AutoField")):
        return "IntegerField"
    return "TextField" if kind in _TEXT else kind


def is_spelled_as(kind: str, value: object) -> bool:
    """Whether a parameter is spelled as such a column spells the value that it equals."""
    if value is None:
        return True
    if kind == "IntegerField":
        return isinstance(value, int) and canonical(value) == str(int(value))
    if kind == "BooleanField":
        return type(value) is bool
    if isinstance(value, str):
        is_plain = canonical(value) == str.__str__(value)
        pattern = _AS_TEXT.get(kind)
        return is_plain and (kind == "TextField" or bool(pattern and pattern.fullmatch(value)))
    return (kind, type(value)) in {("DateField", date), ("UUIDField", UUID)}


def has_one_spelling(column: AnyField, connection: BaseDatabaseWrapper) -> bool:
    """Whether the database finds two values equal only if ``canonical()`` spells them alike."""
    target = stored_as(column)
    if not (has_plain_lookup(column) and type(target).db_type.__module__.startswith("django.db.")):
        return False
    kind = kind_of(target)
    if kind == "TextField":
        # MySQL's collations ignore case, accents and trailing spaces.
        return connection.vendor != "mysql" and not getattr(target, "db_collation", None)
    return kind in _ONE_SPELLING
