"""Runs the soak. It is a process of its own, because it needs settings of its own."""

import json
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest import skip
from tqdm import tqdm

from tests.harness.servers import PostgreSQL, Redis

from . import records
from .site import setup

READERS, WRITERS, ADDERS, KEEPERS = 3, 2, 2, 2
SETTLING = 0.3


class Crew:
    """The worker processes."""

    def __init__(self, workers, queues, directory, chance):
        self.workers, self.queues, self.directory, self.chance = workers, queues, directory, chance
        self.readers, self.writers, self.adders, self.keepers = [], [], [], []

    @property
    def everyone(self):
        return self.readers + self.writers + self.adders + self.keepers

    def replace_the_dead(self):
        """Returns whether there were any."""
        context, started = multiprocessing.get_context("fork"), False
        for team, size, role in (
            (self.readers, READERS, self.workers.reader),
            (self.writers, WRITERS, self.workers.writer),
            (self.adders, ADDERS, self.queues.adder),
            (self.keepers, KEEPERS, self.queues.keeper),
        ):
            for process in team:
                if process.exitcode not in (None, -signal.SIGKILL):
                    raise RuntimeError(f"A worker exited with {process.exitcode}.")
            team[:] = [process for process in team if process.exitcode is None]
            while len(team) < size:
                arguments = (role, self.directory, self.chance.getrandbits(48))
                team.append(context.Process(target=self.workers.work, args=arguments))
                team[-1].start()
                started = True
        return started

    def dismiss(self):
        for process in self.everyone:
            process.kill()
            process.join()


def soak(reads, adds, seed, embedded, without_watermark):
    """Print the report, and return whether every promise held."""
    with ExitStack() as stack:
        postgres = stack.enter_context(PostgreSQL(*setup.COMMIT_TIMES))
        redis = None if embedded else stack.enter_context(Redis())
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="cachecontract-soak-")))
        setup.set_up(postgres, redis)
        if without_watermark:
            from django_cachecontract.backends.redis.ledger import LedgerReport

            LedgerReport.watermark_age = 0
        began = time.monotonic()
        injected = _run(redis, directory, reads, adds, seed)
        seconds = time.monotonic() - began
        commits = setup.commit_times(postgres)
        verdict = records.judge(records.all_reads(directory), commits)
        lines = _judge_queues(directory, commits, verdict)
        failures = [path.read_text() for path in directory.glob("*.failure")]

    verdict.broken["failed reads or writes"] = len(failures)
    print(f"{verdict.reads:,} reads and {len(commits):,} writes in {seconds:.0f} s, seed {seed}")
    print(
        f"{injected.total()} faults:", *(f"{n} {name}" for name, n in injected.items()), sep="\n  "
    )
    print(*lines, sep="\n")
    print(f"served from cache: {verdict.hits / max(verdict.reads, 1):.1%}")
    print(f"replaced values served: {verdict.replaced:,}")
    print(f"worst staleness: {verdict.worst_staleness:.3f} s (max_stale {records.MAX_STALE:g} s)")
    for name, count in verdict.broken.items():
        print(f"{name}: {count:,}")
    if failures:
        print(failures[0], file=sys.stderr)
    return not verdict.broken.total()


def _judge_queues(directory, commits, verdict):
    from . import queues
    from .site.models import Counter

    time.sleep(1.1)  # Until a killed publisher's lease has run out.
    queues.catch_up(directory)
    pks = {(row.tenant_id, row.number): row.pk for row in Counter.objects.all()}
    judged = [queues.judge_counters(directory), queues.judge_events(directory, commits, pks)]
    for _, broken in judged:
        verdict.broken.update(broken)
    return [line for line, _ in judged]


def _run(redis, directory, reads, adds, seed):
    from . import faults, queues, workers  # They import the models.

    if adds:
        queues.rest = 0

    chance, injected = random.Random(seed), Counter()
    crew = Crew(workers, queues, directory, random.Random(seed))
    schedule = faults.schedule(random.Random(seed), with_redis=bool(redis))
    signal.signal(workers.CRASH, workers.crash_at_next_delivery)  # Workers inherit this.
    tqdm.monitor_interval = 0  # No thread, since this process forks.
    done, added, next_fault = 0, 0, time.monotonic() + 1.5
    try:
        crew.replace_the_dead()
        with tqdm(total=reads, unit=" reads", disable=None, leave=False) as progress:
            while done < reads or added < adds or injected.total() <= len(faults.OPENING_CALMS):
                # A new process drains as it starts, so none starts until the calm is over.
                if time.monotonic() > next_fault and crew.replace_the_dead():
                    next_fault = time.monotonic() + SETTLING
                if time.monotonic() > next_fault:
                    fault, calm = next(schedule)
                    fault(crew, redis, chance)
                    injected[fault.__name__.replace("_", " ").replace("redis", "Redis")] += 1
                    next_fault = time.monotonic() + calm
                    added = adds and queues.count_adds()
                time.sleep(0.05)
                done = records.count_reads(directory)
                progress.update(done - progress.n)
                if any(directory.glob("*.failure")):
                    break
    finally:
        crew.dismiss()
    return injected


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers on the way out.
    try:
        sys.exit(0 if soak(**json.loads(sys.argv[1])) else 1)
    except skip.Exception as error:  # How the tests' servers say that a program is missing.
        sys.exit(f"The soak can't run: {error}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
