"""``manage.py soak``: real readers and writers under random faults, with every read judged."""
