"""This release, on what the last one stored and beside it."""

import pytest


def package_has(module):
    from importlib.util import find_spec

    return find_spec(f"django_cachecontract.{module}") is not None


@pytest.mark.stacks("sqlite-embedded")
def test_the_released_process_runs_the_release(stack):
    assert package_has("compat")
    assert not stack.released_process().call(package_has, "compat")
