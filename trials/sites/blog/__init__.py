"""A small, ordinary Wagtail app. Wagtail ships no page types of its own."""
