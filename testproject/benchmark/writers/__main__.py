import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from tests.harness.databases import MariaDBDatabases, PostgreSQLDatabases
from tests.harness.servers import MariaDB, PostgreSQL, Redis

from . import workloads

SYNCING_MARIADB = ("--innodb-flush-log-at-trx-commit=1", "--debug-no-sync=0")
SERVERS = {
    "postgresql": (PostgreSQL, PostgreSQLDatabases, ("--fsync=on", "--full_page_writes=on")),
    "mariadb": (MariaDB, MariaDBDatabases, SYNCING_MARIADB),
}


def cpu_of(*servers):
    """Seconds that they and their finished children have used."""
    stats = [Path(f"/proc/{server.process.pid}/stat").read_text() for server in servers]
    ticks = sum(int(each) for stat in stats for each in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def compare(kind, options):
    server_class, databases_class, syncing = SERVERS[kind]
    with ExitStack() as stack:
        server = stack.enter_context(server_class(*(syncing if options.fsync else ())))
        redis, databases, systems = stack.enter_context(Redis()), databases_class(server), {}
        for name, redis_url in [("plain", None), ("ours", redis.url)]:
            with closing(server.connect()) as admin:
                admin.cursor().execute(f"CREATE DATABASE {name}")
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            systems[name] = stack.enter_context(pool)
            pool.submit(workloads.set_up, databases.settings(name), redis_url).result()
        for workload in options.only:
            rates, costs = {name: [] for name in systems}, {name: [] for name in systems}
            for _ in range(options.rounds):
                for name, pool in systems.items():
                    before = cpu_of(server, redis)
                    writes, cpu = pool.submit(workloads.play, workload, options.seconds).result()
                    rates[name].append(writes / options.seconds)
                    costs[name].append((cpu / writes, (cpu_of(server, redis) - before) / writes))
            plain, ours = map(median, rates.values())
            cpu = [[median(part) for part in zip(*cost, strict=True)] for cost in costs.values()]
            spent = [" + ".join(f"{part * 1e6:,.0f}" for part in parts) for parts in cpu]
            (in_writers, in_servers), (_, in_our_servers) = cpu
            ceiling = (in_writers + in_servers) / (in_writers + in_our_servers)
            cells = [
                f"{plain:,.0f}",
                f"{ours:,.0f}",
                f"{ours / plain:.2f}",
                *spent,
                f"{ceiling:.2f}",
            ]
            print(f"| {workloads.TITLES[workload]} | {kind} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Writes a second, with and without the package.")
    parser.add_argument("--databases", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--only", nargs="+", choices=workloads.TITLES, default=workloads.TITLES)
    parser.add_argument("--fsync", action="store_true", help="Wait for the disk at each commit.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="The length of a round.")
    options = parser.parse_args()
    print("CPU is microseconds for each write, in the writers + in the servers.")
    print("The ceiling is the ratio of CPU if this package cost the writers nothing.\n")
    print(
        "| Workload | Database | Plain ORM | Ours | Ratio | Plain ORM's CPU | Our CPU | Ceiling |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for kind in options.databases:
        compare(kind, options)


if __name__ == "__main__":
    main()
