"""Fetches the installed Django's source distribution, and runs its ORM tests beside this app."""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

import django

from tests.harness import ROOT, MariaDB, PostgreSQL
from tests.harness.databases import MariaDBDatabases, PostgreSQLDatabases

WRITES = """
    basic bulk_create composite_pk custom_pk delete delete_regress field_defaults
    force_insert_update generic_relations get_or_create m2m_through many_to_many many_to_one
    model_inheritance one_to_one proxy_models queries.test_bulk_update save_delete_hooks
    select_for_update signals transaction_hooks transactions update update_only_fields
"""
READS = """
    aggregation aggregation_regress annotations custom_lookups custom_managers dates datetimes
    db_functions defer defer_regress expressions expressions_case expressions_window extra_regress
    filtered_relation foreign_object generic_relations_regress known_related_objects lookup
    model_fields model_inheritance_regress multiple_database null_queries or_lookups ordering
    prefetch_related queries raw_query select_related select_related_onetoone select_related_regress
"""


def django_tests(directory):
    name = f"[Dd]jango-{django.__version__}"
    if not any(directory.glob(f"{name}/tests")):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", directory]
        subprocess.run([*pip, "--no-binary=django", f"django=={django.__version__}"], check=True)
        with tarfile.open(next(directory.glob(f"{name}.tar.gz"))) as archive:
            archive.extractall(directory, filter="data")
    return next(directory.glob(f"{name}/tests"))


def database_settings(name, stack):
    if name == "sqlite":
        return {alias: {"ENGINE": "django.db.backends.sqlite3"} for alias in ("default", "other")}
    kind, databases = {
        "postgres": (PostgreSQL, PostgreSQLDatabases),
        "mariadb": (MariaDB, MariaDBDatabases),
    }[name]
    server = databases(stack.enter_context(kind()))
    return {alias: server.settings(f"django_{alias}") for alias in ("default", "other")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgres", "mariadb"])
    parser.add_argument("labels", nargs="*", help="Django's test labels, in place of the usual")
    parser.add_argument("--queries", action="store_true", help="cache every ORM query too")
    parser.add_argument("--source", type=Path, help="a directory to keep Django's source in")
    options = parser.parse_intermixed_args()
    with ExitStack() as stack:
        source = options.source or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tests = django_tests(source.resolve())
        given = {
            "databases": database_settings(options.database, stack),
            "queries": options.queries,
        }
        labels = options.labels or (WRITES + READS * options.queries).split()
        environment = os.environ | {
            "CACHECONTRACT_SUITE": json.dumps(given),
            "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, ROOT])),
        }
        command = [sys.executable, "runtests.py", "--settings=suite_settings", "--parallel=1"]
        failed = False
        # A few apps at a time: each TransactionTestCase empties every installed model's table.
        for start in range(0, len(labels), 7):
            arguments = [*command, "--noinput", *labels[start : start + 7]]
            failed |= bool(subprocess.run(arguments, cwd=tests, env=environment).returncode)
        return failed


sys.exit(main())
