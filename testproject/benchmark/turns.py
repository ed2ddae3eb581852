"""A worker's side of a run: it starts a workload, plays a round whenever asked, and finishes."""

import gc

from django.utils.module_loading import import_string

from .workloads.bench import Bench, client

bench = rounds = None


def start(function, quick, profile):
    global bench, rounds
    bench = Bench(quick, profile)
    rounds = import_string(f"{__package__}.workloads.{function}")(bench)
    client.forget()


def play():
    client.background_work()
    gc.collect()
    figures = next(rounds)
    return figures if isinstance(figures, tuple) else (figures,)


def finish():
    rounds.close()
    return bench.clock.profile_report()
