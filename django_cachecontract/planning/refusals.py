"""Why a query's result may depend on more than its SQL, its parameters and its tables."""

from __future__ import annotations

import re
from enum import StrEnum
from typing import Any

from django.db.models import Aggregate, Func, Transform, Value
from django.db.models.functions import Cast

from ..compat.select_trace import Part


class Refusal(StrEnum):
    CLOCK = "reads the database's clock"
    RANDOM = "is random"
    UNKNOWN_FUNCTION = "calls a function that isn't known to be pure"
    RAW_SQL = "has raw SQL"
    CUSTOM_SQL = "has a custom lookup, expression or compiler"
    SESSION_SETTING = "depends on a setting of the database session"
    LOCK = "locks rows"
    EXPLAIN = "asks for the query plan"

    @property
    def hides_reads(self) -> bool:
        """Whether such SQL may read columns and tables that Django knows nothing of."""
        return self in (Refusal.UNKNOWN_FUNCTION, Refusal.RAW_SQL, Refusal.CUSTOM_SQL)


_DJANGOS_OWN = {
    "Now": Refusal.CLOCK,
    "TransactionNow": Refusal.CLOCK,
    "Random": Refusal.RANDOM,
    "RandomUUID": Refusal.RANDOM,
    "UUID4": Refusal.RANDOM,
    "UUID7": Refusal.RANDOM,
    "SearchLookup": Refusal.SESSION_SETTING,
    "TrigramSimilar": Refusal.SESSION_SETTING,
    "TrigramWordSimilar": Refusal.SESSION_SETTING,
    "TrigramStrictWordSimilar": Refusal.SESSION_SETTING,
}
#: Without a ``config``, these use the session's default language.
_TEXT_SEARCH = {"SearchVector", "SearchQuery", "SearchHeadline"}
_PURE_FUNCTION = re.compile(
    "ABS|AVG|CEIL|CEILING|CHAR_LENGTH|COALESCE|CONCAT|COUNT|FLOOR|GREATEST|IFNULL|LEAST|LENGTH|"
    "LOWER|LTRIM|MAX|MIN|MOD|NULLIF|POWER|REPLACE|ROUND|RTRIM|SIGN|SQRT|SUBSTR|SUBSTRING|SUM|TRIM|"
    "UPPER",
    re.IGNORECASE,
)
_SQL_TEXT = {"function", "template", "arg_joiner"}
#: What a subclass of ``Func`` may set and still be a plain call of its function.
_DECLARATIVE = {"function", "arity", "name", "lookup_name", "output_field", "bilateral"}
_TEMPORAL = {"DateField", "DateTimeField", "TimeField"}


def refusal_of(part: Part, vendor: str) -> Refusal | None:
    node, kind = part.node, type(part.node)
    if part.is_raw:
        return Refusal.RAW_SQL
    for base in filter(_is_djangos, kind.__mro__):
        if base.__name__ in _DJANGOS_OWN:
            return _DJANGOS_OWN[base.__name__]
        if base.__name__ in _TEXT_SEARCH and not getattr(node, "config", None):
            return Refusal.SESSION_SETTING
    # Packages also add methods to Django's own classes, and fields may wrap their columns.
    hooks = [getattr(node, name, None) for name in ("as_sql", f"as_{vendor}")]
    field = vars(node).get("target") or vars(node).get("output_field")
    hooks.append(getattr(field, "select_format", None))
    if isinstance(node, Value):
        hooks += [getattr(field, name, None) for name in ("get_placeholder", "get_placeholder_sql")]
    if not all(_is_djangos(hook) for hook in hooks if hook):
        return Refusal.CUSTOM_SQL
    if isinstance(node, Func):
        return _refusal_of_function(node)
    return None if _is_djangos(kind) and not _overridden(node) else Refusal.CUSTOM_SQL


def _refusal_of_function(node: Func) -> Refusal | None:
    kind, overridden = type(node), _overridden(node)
    added = {name for base in kind.__mro__[:-1] if not _is_djangos(base) for name in vars(base)}
    if overridden - {"function"} or {n for n in added if not n.startswith("__")} - _DECLARATIVE:
        return Refusal.CUSTOM_SQL
    if kind.__name__ in _TEXT_SEARCH and _is_djangos(kind):
        return None  # It has a config, and chose its own function.
    if overridden or "function" in added or kind in (Func, Aggregate, Transform):
        name = str(node.extra.get("function", node.function))
        return None if _PURE_FUNCTION.fullmatch(name) else Refusal.UNKNOWN_FUNCTION
    if isinstance(node, Cast) and node.output_field.get_internal_type() in _TEMPORAL:
        source = node.get_source_expressions()[0]
        if isinstance(source, Value) and isinstance(source.value, str):
            return Refusal.CLOCK  # The text may be "now" or "today".
    return None


def _overridden(node: Any) -> set[str]:
    """The pieces of SQL that were given to this one expression."""
    given = {**vars(node), **getattr(node, "extra", {})} if hasattr(node, "template") else {}
    return {name for name in _SQL_TEXT & set(given) if given[name] != getattr(type(node), name, "")}


def _is_djangos(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("django.db.", "django.contrib."))
