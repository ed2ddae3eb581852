"""Eight processes write at once, with this package and without it.

python -m testproject.benchmark.writers [--databases postgresql] [--fsync] [--only hot_pk]
"""
