"""`manage.py benchmark`: this package against the plain ORM and other caches, in one run.

`catalog` says what is measured and `systems` on what. `runner` starts a `worker` process for each
system and has them take turns. A worker runs one of the `workloads` on the `store` app, through
its system's entry in `clients`. `report` makes the table.
"""
