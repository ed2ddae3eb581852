"""Connections to Redis, the breaker that guards them, and the ledger that is kept there."""
