"""Where state lives (process memory, Redis, the outbox), and how each learns of changes."""
