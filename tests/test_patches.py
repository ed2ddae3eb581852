"""Start here after upgrading Django: these tests name the patch or private name that it changed."""

import ast
import inspect
import json
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from tests.harness import ROOT

DESCRIPTORS = "django.db.models.fields.related_descriptors"
#: Each method that we replace, and the parameters that our replacement relies on. With ``None``,
#: it passes on whatever it is given.
PATCHED = {
    "django.core.handlers.base:BaseHandler.get_response": "request",
    "django.core.handlers.base:BaseHandler.get_response_async": "request",
    "django.core.handlers.base:BaseHandler.make_view_atomic": "view",
    "django.middleware.cache:UpdateCacheMiddleware._should_update_cache": "request response",
    "django.db.backends.utils:CursorWrapper._execute_with_wrappers": "sql params many executor",
    "django.db.models.sql.compiler:SQLCompiler.execute_sql": "result_type chunked_fetch chunk_size",
    "django.db.models.query:QuerySet._fetch_all": "",
    "django.db.models.query:QuerySet.count": "",
    "django.db.models.query:QuerySet.exists": "",
    "django.db.models.query:QuerySet.aggregate": "args kwargs",
    "django.db.models.query:QuerySet.get": "args kwargs",
    "django.db.models.query:QuerySet.get_or_create": None,
    "django.db.models.query:QuerySet.bulk_create": None,
    f"{DESCRIPTORS}:ForwardManyToOneDescriptor.get_object": "instance",
    "django.db.transaction:Atomic.__enter__": "",
    "django.db.transaction:Atomic.__exit__": "exc_type exc_value traceback",
    "django.db.models.base:Model.save_base": None,
    "django.db.models.base:Model.refresh_from_db": "using fields from_queryset",
    "django.db.models.base:Model.clean_fields": None,
    "django.db.models.base:Model.validate_unique": None,
    "django.db.models.base:Model.validate_constraints": None,
    "django.db.models.deletion:Collector.collect": None,
    "django.db.models.constraints:UniqueConstraint.validate": None,
}
#: The same, for what is replaced on one object and not on its class.
CONNECTION = "django.db.backends.base.base:BaseDatabaseWrapper"
PATCHED_ON_INSTANCES = {
    f"{CONNECTION}.commit": "",
    f"{CONNECTION}.rollback": "",
    f"{CONNECTION}.close": "",
    f"{CONNECTION}.create_cursor": "name",
    f"{CONNECTION}.set_autocommit": "autocommit force_begin_transaction_with_broken_autocommit",
    "django.db.backends.base.operations:BaseDatabaseOperations.last_executed_query": (
        "cursor sql params"
    ),
    "django.db.utils:ConnectionRouter.db_for_read": "model hints",
}

LIST_PATCHES = """
import inspect, json, sys
import django
from django.conf import settings

settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes", "django_cachecontract"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHECONTRACT={"QUERIES": {"*": {"owner": "web", "max_stale": 5}}},
    SECRET_KEY="test",
)
django.setup()

from django_cachecontract import cached_queries
from django_cachecontract.compat.statements import time_statements

time_statements()
with cached_queries():
    pass
print(json.dumps([
    f"{name}:{owner.__name__}.{attribute}"
    for name, module in list(sys.modules.items()) if name.startswith("django.")
    for owner in vars(module).values()
    if isinstance(owner, type) and owner.__module__ == name and not name.endswith("types.models")
    for attribute, value in vars(owner).items()
    if inspect.isfunction(value) and "django_cachecontract" in value.__code__.co_filename
]))
"""


@pytest.mark.parametrize(("name", "expected"), (PATCHED | PATCHED_ON_INSTANCES).items())
def test_django_still_has_what_we_patch(name, expected):
    parameters = list(inspect.signature(resolve_name(name)).parameters)[1:]
    assert expected is None or parameters == expected.split(), f"See compat/ for {name}."


def test_nothing_else_is_patched():
    done = subprocess.run(
        [sys.executable, "-c", LIST_PATCHES], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)) == set(PATCHED)


def test_the_manual_lists_every_patch():
    manual = (ROOT / "docs/contributing.md").read_text()
    methods = {name.rpartition(".")[2] for name in PATCHED | PATCHED_ON_INSTANCES}
    assert [method for method in methods if f"{method}`" not in manual] == []


#: Django documents the first three. The rest are NamedTuple's, and redis-py's socket.
MAY_BE_USED = {"_meta", "_default_manager", "_state", "_replace", "_asdict", "_fields", "_make"}
MAY_BE_USED |= {"_sock"}
UNDOCUMENTED = {"in_atomic_block", "needs_rollback", "closed_in_transaction", "atomic_blocks"}
UNDOCUMENTED |= {"run_on_commit", "commit_on_exit", "fields_cache", "alias_map"}


def foreign_private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {each.attr for each in attributes if ast.unparse(each.value) in ("self", "cls")}
    for each in attributes:
        is_private = each.attr[0] == "_" and each.attr[-1] != "_" and each.attr not in own
        if ast.unparse(each.value).endswith("._state"):
            is_private = each.attr not in ("db", "adding")
        if each.attr in UNDOCUMENTED or (is_private and each.attr not in MAY_BE_USED):
            yield ast.unparse(each)


def test_private_names_are_used_in_compat_alone():
    package = ROOT / "django_cachecontract"
    found = {path: list(foreign_private_names(path.read_text())) for path in package.rglob("*.py")}
    assert found[package / "compat/connections.py"]
    assert {p: names for p, names in found.items() if names and p.parent.name != "compat"} == {}
