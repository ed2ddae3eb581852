"""What workers run.

A workload is a generator that takes a `Bench`. It prepares once, then yields for every round one
figure (times are in seconds), or a tuple with one for each of its lines in the catalog. It checks
the answers that it gets, off the clock.
"""
