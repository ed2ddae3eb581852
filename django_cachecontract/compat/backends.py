"""Finds out how a database backend, or a package around it, chooses the schema."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import cache

from django.db.backends.signals import connection_created

_OPENS_A_CURSOR = {"cursor", "_cursor", "create_cursor", "chunked_cursor", "_prepare_cursor"}
#: Packages whose backends are known to leave the schema alone when they open a cursor.
_HARMLESS = {"django", "django_prometheus"}


@cache
def packages_that_open_cursors(backend: type) -> frozenset[str]:
    """Packages with code that runs as a cursor opens, and so may choose a schema only then."""
    classes = [each for each in backend.__mro__ if not _OPENS_A_CURSOR.isdisjoint(vars(each))]
    return frozenset(each.__module__.partition(".")[0] for each in classes) - _HARMLESS


def is_inside_another_statement() -> bool:
    """Whether the running statement came from a wrapper around another, on its way out."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
    return names.count("_execute_with_wrappers") > 1


def receive_new_connections_first(receiver: Callable[..., None]) -> None:
    """Connect ahead of the project's own receivers, which may run SQL that we have to see."""
    known = len(connection_created.receivers)
    connection_created.connect(receiver)
    with connection_created.lock:
        if len(receivers := connection_created.receivers) > known:
            receivers.insert(0, receivers.pop())
