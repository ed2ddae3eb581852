"""The results, in Markdown."""

import os
import platform
from importlib.metadata import version

from .systems import BEFORE, SYSTEMS

DISTRIBUTIONS = {name: f"django-{name}" for name in ("cacheops", "cachalot", "cachex")}


def conditions(systems, servers, delay):
    packages = ["Django", "django-redis", *filter(None, map(DISTRIBUTIONS.get, systems))]
    versions = {"Python": platform.python_version(), **{p: version(p) for p in packages}, **servers}
    listed = ", ".join(f"{name} {number}" for name, number in versions.items())
    machine = f"{os.cpu_count()} {platform.machine()} cores"
    where = f"{delay:g} ms away" if delay else "on loopback"
    return f"{listed}. Servers {where}, fsync off, {machine}. Medians of interleaved rounds."


def row(*cells):
    return f"| {' | '.join(cells)} |"


def header(others):
    yield row("Workload", *(SYSTEMS[system].title for system in others), "Ours", "Result")
    yield row("---", *["--:"] * (len(others) + 1), "---")


def rows(workload, medians_by_line, others):
    for line, medians in zip(workload.lines, medians_by_line, strict=True):
        ours = medians[workload.subject]
        results = [target.judge(ours, medians, line.unit) for target in line.targets]
        if before := medians.get(workload.subject + BEFORE):
            results.append(f"{ours / before:.2f}x the other commit's {line.unit(before)}")
        yield row(
            line.title,
            *(line.unit(medians[system]) if system in medians else "" for system in others),
            line.unit(ours),
            "; ".join(results),
        )
