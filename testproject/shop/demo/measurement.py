"""Plays the same pages with the cache and under bypass(), in turns, with writes in between."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from django.db import connection
from tqdm import tqdm

from django_cachecontract import bypass, tallies
from testproject.shop.demo.traffic import Traffic

PAGES_PER_WRITE = 25


@dataclass
class Tally:
    actions: int = 0
    seconds: float = 0
    shop_queries: int = 0
    views_counted: int = 0
    bookkeeping_queries: int = 0
    reads: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def measure(self, actions: int) -> Iterator[None]:
        before = Counter(tallies.totals())
        with connection.execute_wrapper(self._count_query):
            start = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - start
        self.reads += tallies.totals() - before
        self.actions += actions

    def _count_query(self, execute, sql, *args):
        if sql.startswith("INSERT INTO cachecontract_counterstep"):
            self.views_counted += 1  # Without the counter, each would be an UPDATE.
        elif "shop_" in sql:
            self.shop_queries += 1
        else:
            self.bookkeeping_queries += 1
        return execute(sql, *args)


@dataclass
class Measurement:
    cached: Tally = field(default_factory=Tally)
    bypassed: Tally = field(default_factory=Tally)
    writes: Tally = field(default_factory=Tally)

    def play(self, traffic: Traffic, pages: int) -> None:
        # Compile the templates first, or the side that goes first would pay for it.
        with bypass():
            for url in traffic.choose_pages(PAGES_PER_WRITE):
                traffic.view(url)
        with tqdm(total=pages, desc="Playing traffic", unit=" pages", mininterval=0.5) as progress:
            while left := pages - self.cached.actions:
                urls = traffic.choose_pages(min(left, PAGES_PER_WRITE))
                with self.cached.measure(len(urls)):
                    for url in urls:
                        traffic.view(url)
                with self.bypassed.measure(len(urls)), bypass():
                    for url in urls:
                        traffic.view(url)
                with self.writes.measure(1):
                    traffic.write()
                progress.update(len(urls))

    def report(self) -> str:
        cached, bypassed, writes = self.cached, self.bypassed, self.writes
        reads = cached.reads
        hits = reads["memo"] + reads["process"] + reads["redis"]
        total = hits + reads["miss"] + reads["stale"] + reads["bypass"]
        uncached = bypassed.shop_queries
        # Upkeep that happened to fall in a replay is still the cache's cost.
        bookkeeping = cached.bookkeeping_queries + bypassed.bookkeeping_queries
        saved = uncached - cached.shop_queries - bookkeeping
        return "\n".join(
            [
                f"Played {cached.actions:,} page views and {writes.actions:,} writes, "
                "and the same page views under bypass().",
                "",
                f"Hit rate       {hits / total:.1%} of {total:,} reads",
                f"               memo {reads['memo']:,}, process {reads['process']:,}, "
                f"Redis {reads['redis']:,}, missed {reads['miss']:,}, stale {reads['stale']:,}, "
                f"bypassed {reads['bypass']:,}",
                f"Queries saved  {saved:,} of {uncached:,} ({saved / uncached:.1%})",
                f"               the pages still ran {cached.shop_queries:,} loads "
                f"and {bookkeeping:,} bookkeeping queries",
                f"               each side also counted {cached.views_counted:,} product views, "
                "with an INSERT each",
                f"               the writes ran {writes.shop_queries:,} queries on shop tables "
                f"and {writes.bookkeeping_queries:,} others",
                f"Speed-up       {bypassed.seconds / cached.seconds:.2f}x for whole pages, "
                "from a cold start, with fragments rendered or reused",
                f"               {cached.seconds / cached.actions * 1000:.2f} ms a page, "
                f"against {bypassed.seconds / bypassed.actions * 1000:.2f} ms",
                "               `manage.py benchmark` times the reads alone",
            ]
        )
