"""Fixtures for pytest. It loads this before Django is set up, so the helpers are imported late."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import pytest


@pytest.fixture
def cachecontract() -> ModuleType:
    """The helpers of django_cachecontract.testing."""
    return import_module("django_cachecontract.testing")


@pytest.fixture
def cache_reads(cachecontract: ModuleType) -> Iterator[list[Any]]:
    """The cached reads that the test has made so far."""
    with cachecontract.capture_reads() as reads:
        yield reads


@pytest.fixture
def cache_outage(cachecontract: ModuleType) -> Iterator[None]:
    """The cache fails for the whole test."""
    with cachecontract.failing_cache():
        yield
