import time

# Far more than anything needs: it ends a hung test, and is no claim about speed.
PATIENCE = 60


def wait_until(condition, what="the condition", *, timeout=PATIENCE, interval=0.01):
    """Poll `condition` and return its first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}.")
        time.sleep(interval)
    return result
