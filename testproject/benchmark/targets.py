"""What our figure should be, next to another system's or to a limit."""

from dataclasses import dataclass

from .systems import ORM_CACHES

RIVALS = {
    "plain": ("orm",),
    "hand-written": ("handwritten",),
    "cacheops": ("cacheops",),
    "cachalot": ("cachalot",),
    "best ORM cache": ORM_CACHES,
}


def verdict(met):
    return "met" if met else "**missed**"


def best(rival, medians):
    return min((medians[system] for system in RIVALS[rival] if system in medians), default=None)


@dataclass(frozen=True)
class Faster:
    rival: str
    times: float | None = None

    def judge(self, ours, medians, unit):
        if (theirs := best(self.rival, medians)) is None:
            return f"{self.rival} left out"
        ratio = theirs / ours
        target = f" (target {self.times}x: {verdict(ratio >= self.times)})" if self.times else ""
        return f"{ratio:.2f}x as fast as {self.rival}{target}"


@dataclass(frozen=True)
class Costs:
    rival: str
    times: float | None = None

    def judge(self, ours, medians, unit):
        if (theirs := best(self.rival, medians)) is None:
            return f"{self.rival} left out"
        ratio = ours / theirs
        target = f" (limit {self.times}x: {verdict(ratio <= self.times)})" if self.times else ""
        return f"costs {ratio:.2f}x {self.rival}{target}"


@dataclass(frozen=True)
class AtMost:
    limit: float

    def judge(self, ours, medians, unit):
        return f"at most {unit(self.limit)}: {verdict(ours <= self.limit)}"


@dataclass(frozen=True)
class AtLeast:
    limit: float

    def judge(self, ours, medians, unit):
        return f"at least {unit(self.limit)}: {verdict(ours >= self.limit)}"
