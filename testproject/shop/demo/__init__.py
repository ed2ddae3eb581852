"""What `manage.py demo` does: seed the shops, play traffic, and report on it."""
