"""How an application reads and invalidates, on each system."""
