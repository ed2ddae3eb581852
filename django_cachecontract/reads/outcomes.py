"""How a read of one key ended, and why. The values are what the statistics store."""

from enum import StrEnum


class Outcome(StrEnum):
    """Every key that is read ends in exactly one of these."""

    MEMO = "memo"
    PROCESS = "process"
    REDIS = "redis"
    MISS = "miss"
    BYPASS = "bypass"
    STALE = "stale"


IN_MEMORY = frozenset({Outcome.MEMO, Outcome.PROCESS})


class Reason(StrEnum):
    """Why a key wasn't a plain hit."""

    # A miss.
    COLD = "cold"
    EXPIRED = "expired"
    INVALIDATED = "invalidated"
    EVICTED = "evicted"
    REFRESHED_EARLY = "refreshed early"
    TOO_LARGE = "too large"

    # A stale value.
    REVALIDATING = "revalidating"
    BUSY = "busy"
    ERROR = "error"

    # A bypass that somebody asked for.
    BYPASSED = "bypassed"
    DISABLED = "disabled"
    CANARY = "canary"
    SHADOW = "shadow"

    # A bypass because the contract can't be cached on this database.
    NO_OUTBOX = "no outbox"
    UNKNOWN_SCHEMA = "unknown schema"
    ROW_SECURITY = "row security"
    VIEW = "view"
    COLLATION = "collation"
    NOT_LISTED_YET = "not listed yet"

    # A bypass because of the moment or the transaction.
    UNPROVEN = "unproven"
    OWN_WRITE = "own write"
    OLD_SNAPSHOT = "old snapshot"

    # A bypass because of what a loader or a function read, or was given.
    STALE = "stale"
    OTHER_DATABASE = "other database"
    LOOSER_BOUND = "looser bound"
    UNWATCHED_TABLE = "unwatched table"
    WIDER_AUDIENCE = "wider audience"
    SENSITIVE = "sensitive"
    UNKEYABLE = "unkeyable argument"

    # A bypass because of the query.
    UNCACHEABLE_QUERY = "uncacheable query"
    NEVER_REPEATS = "never repeats"
    WRITTEN_BY_VIEW = "written by view"
    WRITTEN_BY_TRIGGERS = "written by triggers"
