"""A few seconds of `manage.py soak`, which must pass, and must be able to fail."""

import os
import re
import subprocess
import sys

from tests.harness import ROOT, find_program


def soak(*arguments):
    find_program("postgres"), find_program("redis-server")
    done = subprocess.run(
        [sys.executable, "manage.py", "soak", *arguments],
        cwd=ROOT,
        env=os.environ | {"DJANGO_SETTINGS_MODULE": "testproject.settings"},
        capture_output=True,
        text=True,
    )
    counts = dict(re.findall(r"^([a-z ]+): ([\d,]+)$", done.stdout, re.MULTILINE))
    assert counts, done.stderr
    return done.returncode, {name for name, count in counts.items() if count != "0"}


def test_a_short_soak_finds_no_broken_promise():
    status, found = soak("--reads", "30000", "--seed", "1")

    assert found <= {"replaced values served"}
    assert status == 0


def test_the_soak_catches_a_build_without_the_watermark_check():
    # On a busy machine a timeout can make a reader drain, which hides the fault for that run.
    runs = (soak("--reads", "1", "--seed", str(seed), "--without-watermark") for seed in range(10))

    assert (1, {"replaced values served", "past the bound"}) in runs
