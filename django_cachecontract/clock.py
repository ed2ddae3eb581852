"""The only clock that ages are measured on. Call it as ``clock.now()``, so tests can move it."""

import time
from collections.abc import Callable
from functools import partial

# Wrapped, or freezegun would replace it, and the clock would stop and then run back.
now: Callable[[], float] = partial(time.monotonic)
sleep: Callable[[float], None] = time.sleep

NEVER = float("-inf")
