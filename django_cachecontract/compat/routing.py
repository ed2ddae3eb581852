"""Shows which database the routers chose for a read, which a compiled query no longer says."""

from collections.abc import Callable
from functools import cache
from typing import Any

from django.db import router
from django.db.models import Model


def may_be_replicated(model: type[Model], primary: str) -> bool:
    """If the primary hasn't got the model's table, the database that is read is no copy of it."""
    return model._meta.managed and router.allow_migrate_model(primary, model)


@cache
def report_read_routing(listener: Callable[[type[Model], dict[str, Any], str], None]) -> None:
    """Patches ``router.db_for_read()`` to tell the listener its arguments and its answer."""
    choose = router.db_for_read

    def db_for_read(model: type[Model], **hints: Any) -> str:
        alias = choose(model, **hints)
        listener(model, hints, alias)
        return alias

    router.db_for_read = db_for_read  # type: ignore[method-assign]
