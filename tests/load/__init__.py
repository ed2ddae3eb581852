"""Nothing breaks but many read at once, and the database must be spared."""
