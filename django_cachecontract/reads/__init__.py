"""The read path. Each module calls only those that are listed after it.

reader          the public reads: finds the tenant and the scope's cache, and tries for a hit
lookup          a read that needs more than a hit: the switches, and each tier in turn
single_flight   who loads a missing key, and who waits
batch           each tier's part in a read: memory, Redis and the database
redis_tier      one read's fetches, leases and stores
entries         makes an entry from a raw value
scoped_cache    a scope's memo, and the rule for whether an entry may be served
bound_contract  a contract on one database: its terms, its keys' prefix, whether it can cache
source          what the path needs from the thing that it caches

The sources are ``rows`` and ``computed``, and ``observation`` finds what a computed value read.
``reloading`` and ``summary`` are the ways in for upkeep and for HTTP.
"""
