"""Numbers as people read them. A number that isn't known is a dash."""

from collections.abc import Iterator, Sequence

import msgspec

UNKNOWN = "\N{EN DASH}"
_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if not seconds:
        return "0 s"
    size, unit = next(
        (pair for pair in _UNITS if seconds >= pair[0] * (2 if pair[0] > 1 else 1)), _UNITS[-1]
    )
    return f"{_short(seconds / size)} {unit}"


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for size, suffix in ((1e9, "G"), (1e6, "M")):
        if value >= size:
            return _short(value / size) + suffix
    return _short(value)


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{min(share, 0.999):.1%}".replace(".0%", "%") if share < 1 else f"{share:.0%}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Lines with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"
