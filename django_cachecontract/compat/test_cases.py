"""What Django keeps to itself about its tests. Only ``freshness.sandbox`` may ask."""

from __future__ import annotations

import sys
from typing import Any

from .connections import Connection


def test_case_block(connection: Connection) -> object | None:
    """The innermost ``atomic()`` that a ``TestCase`` opened, if there is one."""
    blocks: list[Any] = connection.atomic_blocks
    if not (blocks and blocks[0]._from_testcase):
        return None
    return [block for block in blocks if block._from_testcase][-1]  # type: ignore[no-any-return]


def in_own_atomic(connection: Connection) -> bool:
    """Whether the application, as opposed to a ``TestCase``, has an ``atomic()`` open."""
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks) and not blocks[-1]._from_testcase


def running_tests() -> bool:
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")
