import re
from contextlib import contextmanager
from unittest import mock

from django.apps import apps
from django.db.backends.utils import CursorWrapper

from django_cachecontract.backends.connection_state import ConnectionState


@contextmanager
def loads():
    """Collect the SELECTs on application tables, from every thread and alias of this process."""
    tables = "|".join(
        re.escape(model._meta.db_table)
        for model in apps.get_models(include_auto_created=True)
        if model._meta.app_label != "cachecontract"
    )
    is_load = re.compile(rf"[\s(]*(SELECT|WITH)\b.*\b({tables})\b", re.IGNORECASE | re.DOTALL).match
    seen = []
    execute = CursorWrapper._execute

    def record(cursor, sql, *args):
        if not ConnectionState.of(cursor.db).is_untracked() and is_load(str(sql)):
            seen.append(sql)
        return execute(cursor, sql, *args)

    # An execute_wrapper() would see one thread only, and async reads load in another.
    with mock.patch.object(CursorWrapper, "_execute", record):
        yield seen
