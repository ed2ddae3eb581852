"""The systems that are compared, and the settings that each one needs."""

from dataclasses import dataclass, field
from importlib.util import find_spec

TTL = 300  # Ours by default, so everyone's.


@dataclass(frozen=True)
class System:
    title: str
    client: str = "orm.Orm"
    app: str | None = None
    cache: dict = field(default_factory=lambda: {"BACKEND": "django_redis.cache.RedisCache"})
    caches_rows: bool = True

    @property
    def installed(self):
        return self.app is None or find_spec(self.app.partition(".")[0]) is not None


CACHEX = {"BACKEND": "django_cachex.cache.RedisCache"}
SYSTEMS = {
    "orm": System("Plain ORM", caches_rows=False),
    "handwritten": System("Hand-written", "handwritten.HandWritten"),
    "cacheops": System("cacheops", "cacheops.Cacheops", "cacheops"),
    "cachalot": System("cachalot", app="cachalot"),
    "cachex": System("cachex", app="django_cachex.orm", cache=CACHEX),
    # Opt-in copies in process memory: the nearest thing that a peer has to our process tier.
    "cachex-tracking": System(
        "cachex, tracking", app="django_cachex.orm", cache=CACHEX | {"OPTIONS": {"tracking": True}}
    ),
    "ours": System("Ours", "contracts.Contracts", "django_cachecontract"),
    "queries": System("Ours, settings only", "queries.Queries", "django_cachecontract"),
    "embedded": System(
        "Ours, embedded",
        "contracts.Contracts",
        "django_cachecontract",
        cache={"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
    ),
}
#: After the name of one of our systems, it means the same with the package from another commit.
BEFORE = " before"
ORM_CACHES = ("cacheops", "cachalot", "cachex", "cachex-tracking")
