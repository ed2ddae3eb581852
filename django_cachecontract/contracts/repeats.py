"""Tells a declaration that was run twice from two declarations with one name."""

from dataclasses import fields
from functools import partial
from typing import Any

from django.db.models import Expression, Q

from ..compat.filters import outline_of_subquery
from .declarations import Declaration


def is_repeat(old: Any, new: Any) -> bool:
    same_name = getattr(old, "name", None) == getattr(new, "name", None)
    return same_name and _comparable(old) == _comparable(new)


def _comparable(value: Any) -> object:
    """Equal for what the same code gives each time, which lambdas and subqueries are not."""
    if isinstance(value, Declaration):
        return type(value), [_comparable(getattr(value, term.name)) for term in fields(value)]
    if isinstance(value, partial):
        return _comparable([value.func, *value.args, *value.keywords.items()])
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, Q):
        return value.connector, value.negated, _comparable(value.children)
    if outline := outline_of_subquery(value):
        return outline
    if isinstance(value, Expression):
        parts = value.get_source_expressions()
        if any(map(outline_of_subquery, value.flatten())):
            return type(value), _comparable(parts)
    return getattr(value, "__code__", value)
