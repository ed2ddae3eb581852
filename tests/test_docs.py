"""The manual's examples run in a new project, as a reader would type them."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

from django_cachecontract import CachedList, CachedRow, CachedValue
from django_cachecontract.conf import Config
from tests.harness import ROOT

RUN_SESSION = """
import doctest, sys
flags = doctest.ELLIPSIS
sys.exit(doctest.testfile("session.txt", module_relative=False, optionflags=flags).failed)
"""


@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["docs/tutorial.md", "docs/contracts.md"],
        ["docs/tutorial.md", "docs/recipes.md"],
    ],
)
def test_examples(tmp_path, pages):
    run = start_project(tmp_path, pages)
    text = "".join((ROOT / page).read_text() for page in pages)
    sessions = re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)
    assert sessions
    (tmp_path / "session.txt").write_text("\n".join(sessions))
    run("manage.py", "shell", "--no-imports", "-c", RUN_SESSION)


def test_getting_started(tmp_path):
    run = start_project(tmp_path, ["docs/getting-started.md"])
    text = (ROOT / "docs/getting-started.md").read_text().replace("--seconds 300", "--seconds 1")
    lines = re.findall(r"```sh\npython (.*)\n```", text)
    said = [run(*shlex.split(line)) for line in lines]
    assert [line.split()[2] for line in lines] == [
        "suggest",
        "shadow",
        "status",
        "enable",
        "disable",
    ]
    assert re.search(r"contenttypes.ContentType.queries +web +shadow", said[2])
    assert "every contract is on" in said[3]


def start_project(tmp_path, pages):
    environment = {name: value for name, value in os.environ.items() if "DJANGO" not in name}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "shop")
    (tmp_path / "shop/apps.py").write_text("")
    text = "".join((ROOT / page).read_text() for page in pages)
    files = re.findall(r"```python\n# (\S+\.py)\n(.*?)```", text, re.DOTALL)
    assert len(files) == text.count("```python")
    for name, source in [*files, ("mysite/settings.py", ADD_THE_APP)]:
        with (tmp_path / name).open("a") as file:
            file.write(source)
    run("manage.py", "makemigrations", "shop")
    run("manage.py", "migrate")
    return run


ADD_THE_APP = 'INSTALLED_APPS += [] if "shop" in INSTALLED_APPS else ["shop"]\n'


@pytest.mark.parametrize(
    ("page", "classes"),
    [("settings.md", [Config]), ("contracts.md", [CachedRow, CachedList, CachedValue])],
)
def test_the_reference_has_a_row_for_every_option(page, classes):
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert {field.name for each in classes for field in fields(each)} <= set(rows)
