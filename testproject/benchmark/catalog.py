"""Every workload, in the order that they run, with its lines in the table and their targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from django_cachecontract.conf import Config

from .systems import ORM_CACHES
from .targets import AtLeast, AtMost, Costs, Faster

PROCESS_CAP = Config().PROCESS_MEMORY


def duration(seconds):
    return f"{seconds * 1e6:,.1f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.0f} ms"


def size(count):
    return f"{count:,.0f} B" if abs(count) < 2**20 else f"{count / 2**20:,.1f} MiB"


rate, number, factor = "{:,.0f}/s".format, "{:,.0f}".format, "{:.2f}x".format


@dataclass(frozen=True)
class Line:
    title: str
    targets: list
    unit: Callable = duration


@dataclass(frozen=True)
class Workload:
    function: str
    lines: list[Line]
    others: tuple = ("orm", "handwritten", *ORM_CACHES)
    subject: str = "ours"
    rounds: int = 7
    needs: str | None = None  # A module that has to be installed.
    in_worker: bool = True  # If not, the work is done where the profiler can't see it.

    @property
    def systems(self):
        return (*self.others, self.subject)


def race(function, title, hand=None, best=None, **options):
    targets = [Faster("hand-written", hand), Faster("best ORM cache", best)]
    return Workload(function, [Line(title, targets)], **options)


def embedded(workload):
    lines = [
        Line(f"{line.title}, embedded", [replace(target, times=None) for target in line.targets])
        for line in workload.lines
    ]
    return replace(workload, lines=lines, subject="embedded")


MAIN = {
    "rows": race("reads.twenty_rows", "Request of 20 different warm rows", 10, 40),
    "row": race("reads.one_row", "Request of 1 warm row", 1.1, 3),
    "elsewhere": race("reads.read_elsewhere", "Row that only another process has read", 0.8, 3),
    "many": race("reads.get_many", "`get_many` of 100 random warm rows", 4, 8),
    "list": race("reads.list_of_fifty", "Warm list of 50 rows", 1.5, 4),
    "cold": race("reads.cold_miss", "Cold miss", 1.5, 2),
    "zipf": race("writes.zipf_mix", "Zipf mix: 19 reads and 1 save, drain included", 2.5, 5),
    "save": Workload(
        "writes.save", [Line("`save()`", [Costs("plain", 2), Costs("cacheops", 0.5)])]
    ),
}
BY_HAND = ("handwritten",)
CHECK_EVERY = race(
    "lone.row_with_check_every", "Request of 1 warm row with `check_every`", 8, others=BY_HAND
)
WIDE = {
    "async": Workload(
        "concurrency.async_rows",
        [
            Line("Async request of 20 rows", [Faster("hand-written"), Faster("best ORM cache")]),
            Line("Thread hops in that request", [AtMost(0)], number),
        ],
    ),
    "threads": race("concurrency.threads", "Request of 20 rows, 8 threads"),
    "columns": race("reads.wide_rows", "Request of 20 rows of 60 columns"),
    "joined": race("reads.joined_rows", "Request of 20 rows with their categories"),
    **{
        f"embedded-{name}": embedded(MAIN[name]) for name in ("rows", "row", "cold", "zipf", "save")
    },
    **{
        server: race(f"web.{server}", f"Page of 20 rows, {server}", needs=server, in_worker=False)
        for server in ("gunicorn", "uvicorn")
    },
    "idle": Workload(
        "web.idle_middleware",
        [
            Line("Middleware, nothing cached read", [AtMost(20e-6)]),
            Line("The same, async", [AtMost(20e-6)]),
            Line("Queries and Redis commands in 2,000 of those", [AtMost(0)], number),
        ],
        others=(),
    ),
    "no-contract": Workload(
        "writes.no_contract",
        [
            Line(f"`{call}` with no contract", [Costs("plain", 1.02)])
            for call in ("get()", "save()")
        ],
        others=("orm",),
        rounds=41,
    ),
    "redis-bytes": Workload(
        "scale.redis_bytes",
        [Line("Redis memory per row, tokens included", [Costs("hand-written", 1)], size)],
        others=("handwritten",),
        rounds=1,
    ),
    "transaction": Workload(
        "writes.transaction_of_saves",
        [Line("Transaction of 1,000 saves", [Costs("plain", 2)])],
        rounds=5,
    ),
    "bulk": Workload(
        "writes.bulk_writes",
        [
            Line(f"{write} 10,000 rows", [Costs("plain", 1.5)])
            for write in ("`bulk_create()` of", "`update()` of", "Cascade over")
        ],
        others=("orm", *ORM_CACHES),
        rounds=3,
    ),
    "catch-up": Workload(
        "foreign.catch_up",
        [Line("First request of 20 rows after 10,000 foreign saves", [Faster("hand-written", 1)])],
        others=("handwritten",),
        rounds=3,
    ),
    "drain": Workload(
        "backlog.drain",
        [
            Line("Drain of 10,000 changes", [AtLeast(20_000)], rate),
            Line("Drain of 1,000,000 changes", [AtLeast(20_000)], rate),
            Line("Cost of a change in the second, to the first", [AtMost(1.5)], factor),
        ],
        others=(),
        rounds=1,
    ),
    "start-up": Workload(
        "scale.start_up",
        [Line("Start-up with 200 contracts: checks and a read", [Costs("plain")])],
        others=("orm",),
        rounds=5,
        in_worker=False,
    ),
    "function": race("lone.function", "Request of 1 cached function", 1.1, others=BY_HAND),
    "fragment": race("lone.fragment", "Request of 1 cached fragment", 1.1, others=BY_HAND),
    "check-every": CHECK_EVERY,
    "embedded-check-every": replace(
        CHECK_EVERY,
        lines=[replace(line, title=f"{line.title}, embedded") for line in CHECK_EVERY.lines],
        subject="embedded",
    ),
    "million": Workload(
        "scale.million_rows",
        [
            Line("Million rows, 10,000 tenants: cold `get_many` of 100", [Faster("hand-written")]),
            Line("Then a request of 20 random rows", [Faster("hand-written", 0.9)]),
            Line("Redis memory per row", [Costs("hand-written", 1)], size),
            Line("Growth of process memory", [AtMost(PROCESS_CAP)], size),
        ],
        others=("handwritten",),
        rounds=1,
        in_worker=False,
    ),
}


def unchanged(function, *lines, others=("orm", *ORM_CACHES), **options):
    """A workload of plain ORM code, which we cache by settings alone."""
    return Workload(f"queries.{function}", list(lines), others, "queries", **options)


def ahead(title, times):
    return Line(title, [Faster("best ORM cache", times)])


QUERIES = {
    "gets": unchanged("gets", ahead("20 `get()` calls", 8)),
    "foreign-keys": unchanged("foreign_keys", ahead("20 foreign-key attributes", 8)),
    "lists": unchanged("lists", ahead("5 filtered, ordered lists of 20 rows", 2)),
    "counts": unchanged("counts", ahead("5 filtered counts", 2)),
    "forum": unchanged("forum_pages", ahead("Forum page", 2.5)),
    "forum-writes": unchanged(
        "forum_with_writes",
        ahead("Forum pages of 20 tenants, Zipf, 1 request in 20 writing", 2.5),
        Line("SELECTs in 100 of those requests", [Costs("cachalot", 0.2)], number),
    ),
    "uncacheable": unchanged(
        "uncacheable",
        Line("Query that reads the clock", [Costs("plain", 1.05)]),
        Line("Query whose parameter never repeats", [Costs("plain", 1.05)]),
        Line("Query of a model that `QUERIES` leaves out", [Costs("plain", 1.05)]),
        others=("orm",),
        rounds=21,
    ),
    "matched-writes": unchanged(
        "matched_writes",
        *(
            Line(f"`{call}` of a model in `QUERIES`", [Costs("plain")])
            for call in ("save()", "save(update_fields)", "create()")
        ),
    ),
}
WORKLOADS = MAIN | WIDE | QUERIES
GROUPS = {"main": list(MAIN), "wide": list(WIDE), "queries": list(QUERIES), "all": list(WORKLOADS)}
