"""Stacked bar charts as SVG paths. Colours come from classes, so they need no script or style."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from math import floor, log10

from django.utils import timezone
from django.utils.html import format_html_join
from django.utils.safestring import SafeString

from ..monitoring import wording
from ..monitoring.figures import Figures, combined
from ..monitoring.periods import WEEK, Period

HEIGHT, STEP, BAR = 100, 10, 8
#: Anything above zero stays visible.
_THINNEST = 1.0

Measure = Callable[[Figures], float]


@dataclass(frozen=True)
class Layer:
    name: str
    colour: str
    path: str
    overall: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    layers: list[Layer]
    width: int
    #: Labels for the top, middle and bottom, and for the left, middle and right.
    levels: list[str]
    times: list[str]
    #: For each bucket, a shape that shows its values under the pointer.
    tips: SafeString
    #: The height and label of a dashed line.
    limit: tuple[str, str] | None
    #: Stands in the plot when there are no bars.
    empty: str


class Plotter:
    def __init__(self, buckets: Mapping[int, Figures], period: Period, now: float) -> None:
        starts = period.starts(now)
        self._buckets = [buckets.get(start) for start in starts]
        #: The whole period.
        self.whole = combined(buckets.values())
        pattern = "%a %H:%M" if period is WEEK else "%H:%M:%S" if period.span < 60 else "%H:%M"
        zone = timezone.get_current_timezone()
        self._times = [
            datetime.fromtimestamp(s, UTC).astimezone(zone).strftime(pattern) for s in starts
        ]

    def chart(
        self,
        title: str,
        measures: Mapping[tuple[str, str], Measure],
        show: Callable[[float], str],
        *,
        empty: str,
        top: float | None = None,
        limit: tuple[float, str] | None = None,
    ) -> Chart:
        """``measures`` gives each layer's value for a bucket, by the layer's name and colour."""
        columns = {
            index * STEP: [measure(bucket) for measure in measures.values()]
            for index, bucket in enumerate(self._buckets)
            if bucket
        }
        highest = max(map(sum, columns.values()), default=0)
        least = 2 if show is wording.number else 0  # Half of a count must be a whole number.
        top = top or _round_up(max(highest, least, limit[0] * 1.05 if limit else 0))
        paths = [""] * len(measures)
        for x, values in columns.items():
            base = float(HEIGHT)
            for layer, value in enumerate(values):
                if value:
                    height = value / top * HEIGHT
                    drawn = max(height, _THINNEST)
                    paths[layer] += f"M{x + 1} {base:.1f}v-{drawn:.1f}h{BAR}v{drawn:.1f}z"
                    base -= height
        layers = [
            Layer(name, colour, path, show(measure(self.whole)))
            for ((name, colour), measure), path in zip(measures.items(), paths, strict=True)
        ]

        def tip(x: int, values: list[float]) -> str:
            parts = (f"{each.name} {show(v)}" for each, v in zip(layers, values, strict=True))
            return f"{self._times[x // STEP]}: {', '.join(parts)}"

        return Chart(
            title=title,
            layers=layers,
            width=len(self._buckets) * STEP,
            levels=[show(top), show(top / 2), "0"],
            times=[self._times[0], self._times[len(self._times) // 2], "now"],
            tips=format_html_join(
                "",
                f'<rect x="{{}}" width="{STEP}" height="{HEIGHT}"><title>{{}}</title></rect>',
                ((x, tip(x, values)) for x, values in columns.items() if any(values)),
            ),
            limit=(f"{HEIGHT * (1 - limit[0] / top):.1f}", limit[1]) if limit else None,
            empty="" if highest else empty,
        )


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    if value <= 0:
        return 2
    unit: float = 10 ** floor(log10(value))
    return next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= value)


def _share(*names: str) -> Measure:
    return lambda bucket: sum(bucket[name] for name in names) / (bucket.totals().attempts or 1)


def _count(name: str) -> Measure:
    return lambda bucket: bucket[name]


def _writes(precision: str) -> Measure:
    """Leaves out what names no table, such as a switch or a request to audit."""
    return lambda bucket: sum(
        count
        for name, count in bucket.under("write:").items()
        if name.endswith(precision) and not name.startswith(":")
    )


def of_traffic(
    plotter: Plotter, target: float | None = None, *, counts_all_writes: bool = True
) -> list[Chart]:
    return [
        plotter.chart(
            "Hit rate by tier",
            {
                ("Process", "blue"): _share("process"),
                ("Memo", "teal"): _share("memo"),
                ("Redis", "violet"): _share("redis"),
            },
            wording.percent,
            top=1,
            limit=(target, f"Target {wording.percent(target)}") if target else None,
            empty="No hits in this period.",
        ),
        plotter.chart(
            "Loads",
            {("Queries", "blue"): _count("loads"), ("Failed", "red"): _count("load_errors")},
            wording.number,
            empty="No loads in this period.",
        ),
        plotter.chart(
            "Load time",
            {("Mean", "teal"): lambda bucket: bucket["load_micros"] / 1e6 / (bucket["loads"] or 1)},
            wording.duration,
            empty="No loads in this period.",
        ),
        plotter.chart(
            "Invalidations",
            {("By row", "violet"): _writes(":rows"), ("Table-wide", "amber"): _writes(":table")},
            wording.number,
            empty="No writes in this period."
            if counts_all_writes
            else "Only writes to the models in its depends are counted.",
        ),
        plotter.chart(
            "Stale serves",
            {
                ("While revalidating", "amber"): lambda b: max(0, b["stale"] - b["stale:error"]),
                ("On error", "red"): _count("stale:error"),
            },
            wording.number,
            empty="No stale value was served.",
        ),
    ]


def of_watermark(plotter: Plotter, bound: float | None, name: str, *, embedded: bool) -> Chart:
    line = f"{name} {wording.duration(bound)}: past it, readers drain first"
    return plotter.chart(
        "Watermark age",
        {("Worst", "blue"): lambda bucket: bucket.peaks.get("watermark", 0)},
        wording.duration,
        limit=(bound, line) if bound and not embedded else None,
        empty="Embedded mode needs none: each request checks the outbox itself."
        if embedded
        else "Not measured in this period.",
    )
