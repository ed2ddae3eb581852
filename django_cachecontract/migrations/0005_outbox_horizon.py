"""On PostgreSQL, adds what ``outbox/log.py`` calls the horizon.

The models leave these columns out: no other database has them, and only the database fills them.
"""

from typing import Any

from django.db import migrations

OUTBOX, LOG = "cachecontract_outbox", "cachecontract_log"


def add(apps: Any, editor: Any) -> None:
    if _applies(editor):
        # In two steps, so that the table isn't rewritten.
        editor.execute(f"ALTER TABLE {OUTBOX} ADD IF NOT EXISTS writer bigint NOT NULL DEFAULT 0")
        current = "pg_current_xact_id()::text::bigint"
        editor.execute(f"ALTER TABLE {OUTBOX} ALTER writer SET DEFAULT {current}")
        _replace_index(editor, "batch, writer")
        editor.execute(
            f"ALTER TABLE {LOG} ADD IF NOT EXISTS horizon bigint, "
            "ADD IF NOT EXISTS horizon_server timestamptz"
        )


def remove(apps: Any, editor: Any) -> None:
    if _applies(editor):
        editor.execute(f"ALTER TABLE {LOG} DROP IF EXISTS horizon, DROP IF EXISTS horizon_server")
        _replace_index(editor, "batch")
        editor.execute(f"ALTER TABLE {OUTBOX} DROP IF EXISTS writer")


def _applies(editor: Any) -> bool:
    return bool(editor.connection.vendor == "postgresql")


def _replace_index(editor: Any, columns: str) -> None:
    with editor.connection.cursor() as cursor:
        known = editor.connection.introspection.get_constraints(cursor, OUTBOX)
    for name, details in known.items():
        if details["index"] and details["columns"][:1] == ["batch"]:
            index = editor.quote_name(name)
            editor.execute(f"DROP INDEX {index}; CREATE INDEX {index} ON {OUTBOX} ({columns})")


class Migration(migrations.Migration):
    # Holding one table's lock while waiting for the other's could deadlock with a writer.
    atomic = False
    dependencies = [("cachecontract", "0004_counters_and_events")]
    operations = [migrations.RunPython(add, remove, hints={"model_name": "outbox"})]
