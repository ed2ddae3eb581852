"""The stretches of time that statistics are kept for."""

import time
from dataclasses import dataclass


def now() -> float:
    """Wall time, since processes and restarts share it. No promise rests on this clock."""
    return time.time()


@dataclass(frozen=True)
class Period:
    name: str
    title: str
    #: Seconds in a bucket, and buckets in the period.
    span: int
    length: int

    def bucket_of(self, moment: float) -> int:
        return int(moment // self.span * self.span)

    def starts(self, moment: float) -> range:
        """The period's buckets, ending with the unfinished one."""
        last = self.bucket_of(moment)
        return range(last - self.span * self.length, last + 1, self.span)


QUARTER = Period("15min", "15 minutes", 15, 60)
HOUR = Period("hour", "hour", 60, 60)
DAY = Period("day", "day", 30 * 60, 48)
WEEK = Period("week", "week", 4 * 3600, 42)
PERIODS = {period.name: period for period in (QUARTER, HOUR, DAY, WEEK)}
#: What alerts look at: the end of the hour.
RECENT = Period("recent", "5 minutes", HOUR.span, 5)
#: The span of the one bucket per contract that only ever grows, as Prometheus counters must.
ALL_TIME = 0
