"""The manual's annotations, under both checkers."""

import subprocess
import sys

import pytest

from tests.adoption.examples import files_in
from tests.harness import ROOT

USES = """
from typing import Any, assert_type
from django_cachecontract import cached
from django_cachecontract.shortcuts import aget_or_404, get_or_404

@cached(owner="tests")
def double(number: int) -> int:
    return 2 * number

async def use() -> None:
    assert_type(Product.cached.by_id.get(1), Product)
    assert_type(await Product.cached.by_id.aget(1), Product)
    assert_type(Product.cached.by_id.get_many([1]), dict[Any, Product])
    assert_type(get_or_404(Product.cached.by_id, 1), Product)
    assert_type(await aget_or_404(Product.cached.by_id, 1), Product)
    assert_type(Review.cached.newest.get(1), list[Review])
    assert_type(Review.cached.by_id.get(1), Review)
    assert_type(double(1), int)
    assert_type(Product.cached.by_id.get(1), Review)
"""


@pytest.mark.parametrize(
    "command",
    [
        ["mypy", "--strict", "--follow-imports=silent", "--cache-dir=/dev/null"],
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=["mypy", "pyright"],
)
def test_only_the_deliberate_mistake_is_reported(tmp_path, monkeypatch, command):
    code = files_in("tools.md")["shop/models.py"] + USES
    (tmp_path / "models.py").write_text(code)
    (tmp_path / "django_cachecontract").symlink_to(ROOT / "django_cachecontract")
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks for a newer version.
    arguments = [sys.executable, "-m", *command, "models.py"]
    output = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if " error: " in line]
    assert len(errors) == 1, output
    assert f"models.py:{len(code.splitlines())}:" in errors[0]
