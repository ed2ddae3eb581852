"""What a model's managers add to a contract's query."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.db.models import Manager, Model, QuerySet
from django.utils.translation import override

from ..compat.filters import base_manager, columns_used, without_filters
from ..compat.interrupts import is_interruption

_SCOPED_MANAGERS = ("django.contrib.sites.", "django_scopes.", "django_multitenant.")
#: Trying a language loads its catalogs, and the default setting lists a hundred.
_LANGUAGES_TRIED = 3


@contextmanager
def trying_a_manager() -> Iterator[None]:
    """A manager is the application's own code, and may raise anything."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise


def filters_by_scope(manager: Manager[Any]) -> bool:
    """Whether it is one of those known to filter by the current site or tenant."""
    return any(kind.__module__.startswith(_SCOPED_MANAGERS) for kind in type(manager).__mro__)


def has_own_base_manager(model: type[Model]) -> bool:
    manager = base_manager(model)
    return type(manager) is not Manager and not filters_by_scope(manager)


def unfiltered_rows(model: type[Model]) -> QuerySet[Any]:
    """Every row, in the form that following a foreign key gives it: a subclass, or translated.

    A manager's filters are left out, since they may depend on state that the key doesn't hold.
    """
    if has_own_base_manager(model):
        with trying_a_manager():  # It may insist on such state.
            if (rows := without_filters(base_manager(model).all())) is not None:
                return rows
    return QuerySet(model)


def follows_language(build: Callable[[], QuerySet[Any]]) -> bool:
    """Whether a translation package picks the query's columns by the active language."""
    found = set()
    languages = getattr(settings, "MODELTRANSLATION_LANGUAGES", None) or dict(settings.LANGUAGES)
    with trying_a_manager():  # A query that can't be built says so when it is read.
        for language in [*languages][:_LANGUAGES_TRIED] if settings.USE_I18N else ():
            with override(language):
                found.add(columns_used(build()))
    return len(found) > 1
