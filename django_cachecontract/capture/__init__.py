"""The write path: every statement is seen, recorded in the outbox, and delivered after commit."""
