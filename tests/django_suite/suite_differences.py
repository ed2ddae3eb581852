"""Django's tests that are left out, each with the reason."""

DIFFERENCES = {"always": {}, "queries": {}}
