"""Starts the servers and workers, and has the systems take turns at a workload."""

from contextlib import ExitStack, contextmanager
from statistics import median

from django.core.management.utils import get_random_secret_key

from tests.harness.released import checkout
from tests.harness.servers import PostgreSQL, Redis

from .delay import delayed
from .systems import BEFORE
from .worker import Worker


@contextmanager
def running(systems, delay=0, commit=None):
    """Yield a worker for each system, with its own seeded database and Redis, and the versions."""
    with ExitStack() as stack:
        postgres = stack.enter_context(PostgreSQL())
        admin = stack.enter_context(postgres.connect())
        workers = {}
        for system in systems:
            database = system.replace(" ", "-")
            admin.execute(f'CREATE DATABASE "{database}"')
            redis = stack.enter_context(Redis())
            package = system.endswith(BEFORE) and checkout(commit, "django_cachecontract")
            worker = Worker(
                BENCHMARK_SYSTEM=system,
                BENCHMARK_CHECKOUT=package.name if package else "",
                BENCHMARK_DATABASE_URL=stack.enter_context(
                    delayed(postgres, postgres.url(database), delay)
                ),
                BENCHMARK_REDIS_URL=stack.enter_context(delayed(redis, redis.url, delay)),
                BENCHMARK_SECRET_KEY=get_random_secret_key(),
            )
            workers[system] = stack.enter_context(worker)
        for seeding in [worker.begin("store.data.create") for worker in workers.values()]:
            seeding.result()
        with redis.client() as client:
            versions = {
                "PostgreSQL": admin.info.parameter_status("server_version").split()[0],
                "Redis": client.info("server")["redis_version"],
            }
        yield workers, versions


def measure(workload, workers, *, quick=False, profile=False):
    """Return each line's medians by system, and the profile of ours if one was asked for."""
    systems = (*workload.systems, workload.subject + BEFORE)
    rounds = {system: [] for system in systems if system in workers}
    order = list(rounds)
    for system in order:
        workers[system].call("turns.start", workload.function, quick, profile)
    for _ in range(1 if quick else workload.rounds):
        for system in order:
            try:
                rounds[system].append(workers[system].call("turns.play"))
            except Exception as error:
                error.add_note(f"While {system} ran {workload.function}.")
                raise
        order.append(order.pop(0))  # Each system gets its turn to go first.
    profiles = {system: workers[system].call("turns.finish") for system in order}
    medians = [
        {system: median(figures[line] for figures in played) for system, played in rounds.items()}
        for line in range(len(workload.lines))
    ]
    return medians, profiles[workload.subject]
