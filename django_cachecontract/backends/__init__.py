"""Where bytes live: process memory, Redis, and each supported database."""
