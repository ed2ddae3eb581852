"""Django's own ORM tests, with every model cached. Run `python -m tests.django_suite --help`."""
