"""Which tenants a switch with a percentage applies to."""

import zlib


def is_in_share(label: str, who: object, percent: int) -> bool:
    """The same in every process, and raising the percentage only adds tenants."""
    return zlib.crc32(f"{label}:{who}".encode()) % 100 < percent
