"""Pages in plain ORM code, which QUERIES caches, and an index that a subscriber keeps current."""
