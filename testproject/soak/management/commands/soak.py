import json
import os
import secrets
import sys
from importlib.util import find_spec

from django.conf import settings
from django.core.management import BaseCommand, CommandError


class Command(BaseCommand):
    help = (
        "Run readers and writers on servers of their own, kill them and Redis at random, and judge "
        "every read. Exits with 1 if a promise was broken."
    )
    requires_system_checks = []

    def add_arguments(self, parser):
        parser.add_argument(
            "--reads",
            type=int,
            default=1_000_000,
            help="At least this many, a million by default.",
        )
        parser.add_argument(
            "--adds", type=int, default=0, help="Add to counters flat out, until this many."
        )
        parser.add_argument("--seed", type=int, help="Repeat an earlier run's sequence of faults.")
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument("--embedded", action="store_true", help="Run without Redis.")
        mode.add_argument(
            "--without-watermark",
            action="store_true",
            help="Remove the watermark check from the soak's processes, to see that it notices.",
        )

    def handle(self, *, reads, adds, seed, embedded, without_watermark, **options):
        if reads < 1:
            raise CommandError("--reads must be at least 1.")
        if not find_spec("pytest"):
            raise CommandError('The soak uses the tests\' servers. Run: pip install -e ".[test]"')
        given = {
            "reads": reads,
            "adds": adds,
            "seed": secrets.randbits(16) if seed is None else seed,
            "embedded": embedded,
            "without_watermark": without_watermark,
        }
        os.chdir(settings.BASE_DIR)
        module = "testproject.soak.supervisor"
        os.execv(sys.executable, [sys.executable, "-m", module, json.dumps(given)])
