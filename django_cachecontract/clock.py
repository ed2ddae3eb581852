"""The only clock that ages are measured on. Call it as ``clock.now()``, so tests can move it."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
sleep: Callable[[float], None] = time.sleep

NEVER = float("-inf")
