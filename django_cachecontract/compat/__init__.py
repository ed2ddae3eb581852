"""Every patch of Django and every use of its private API. Check here first on an upgrade."""
