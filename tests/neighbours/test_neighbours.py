"""The stories are in project/zoo/stories.py. Packages for schemas have projects of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT
from tests.harness.databases import PostgreSQLDatabases


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_each_package_does_its_job_as_with_the_plain_orm(request, vendor):
    database = {"ENGINE": "django.db.backends.sqlite3"}
    if vendor == "postgres":
        database = PostgreSQLDatabases(request.getfixturevalue("postgres")).settings("neighbours")
    done = subprocess.run(
        [sys.executable, "-m", "django", "test", "zoo.stories", "--settings=neighbour_settings"],
        cwd=Path(__file__).parent / "project",
        env=os.environ | {"NEIGHBOURS_DATABASE": json.dumps(database), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Ran 8 tests" in done.stderr
