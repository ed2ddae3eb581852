"""The ``Meta`` option, and what it takes to build an instance without ``__init__``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import django.db.migrations.state  # noqa: F401  (see allow_meta_option)
from django.db import models
from django.db.models import Model, options
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.query_utils import DeferredAttribute
from django.utils.inspect import func_accepts_kwargs, func_supports_parameter


def allow_meta_option(name: str) -> None:
    # Migrations took their copy of the names on import, above, so the option stays out of them.
    if name not in options.DEFAULT_NAMES:
        options.DEFAULT_NAMES = (*options.DEFAULT_NAMES, name)


def builds_plainly(model: type[Model]) -> bool:
    """Whether filling ``__dict__`` gives what ``from_db()`` would, signals aside."""
    bases = [base for base in model.__mro__ if base not in (Model, object)]
    overridden = {name for base in bases for name in vars(base)}
    if overridden & {"__new__", "__init__", "from_db", "__setattr__"}:
        return False
    plain = (DeferredAttribute, ForeignKeyDeferredAttribute)
    return all(type(getattr(model, f.attname)) in plain for f in model._meta.concrete_fields)


def from_db_of(model: type[Model]) -> Callable[..., Model]:
    """The model's ``from_db()``, with the default fetch mode that Django 6.1 would give it."""
    from_db: Callable[..., Model] = model.from_db
    mode = getattr(models, "FETCH_ONE", None)
    if mode and (func_supports_parameter(from_db, "fetch_mode") or func_accepts_kwargs(from_db)):
        return partial(from_db, fetch_mode=mode)
    return from_db
