"""The faults. Each is over when its function returns."""

import os
import signal
import time

from .workers import CRASH

OPENING_CALMS = (2.0, 2.0)


def kill_a_reader(crew, redis, chance):
    chance.choice(crew.readers).kill()


def kill_a_writer(crew, redis, chance):
    chance.choice(crew.writers).kill()


def kill_an_adder(crew, redis, chance):
    chance.choice(crew.adders).kill()


def kill_a_folder_and_publisher(crew, redis, chance):
    chance.choice(crew.keepers).kill()


def kill_a_writer_after_its_commit(crew, redis, chance):
    os.kill(chance.choice(crew.writers).pid, CRASH)


def pause_a_process(crew, redis, chance):
    process = chance.choice(crew.everyone)
    os.kill(process.pid, signal.SIGSTOP)
    time.sleep(chance.uniform(0, 1.5))
    os.kill(process.pid, signal.SIGCONT)


def hang_redis(crew, redis, chance):
    redis.pause()
    time.sleep(chance.uniform(0, 1.5))
    redis.resume()


def kill_redis(crew, redis, chance):
    """It comes back with its data, having missed some writes."""
    redis.save()
    redis.kill()
    time.sleep(chance.uniform(0, 1.5))
    redis.start()


def restore_redis(crew, redis, chance):
    redis.save()
    time.sleep(chance.uniform(0, 1.5))
    redis.restart("snapshot")


def flush_redis(crew, redis, chance):
    redis.flush()


def evict_keys(crew, redis, chance):
    with redis.client() as client:
        if keys := [key for key in client.keys() if chance.random() < 0.3]:  # noqa: SIM118
            client.delete(*keys)


def schedule(chance, with_redis):
    """Each fault, and the calm after it. Most faults make somebody drain the outbox, so only a calm
    that is longer than the bound puts the watermark to the test. The opening makes sure of two.
    """
    for calm in OPENING_CALMS:
        yield kill_a_writer_after_its_commit, calm
    faults = [kill_a_reader, kill_a_writer, pause_a_process, *[kill_a_writer_after_its_commit] * 4]
    faults += [kill_an_adder, kill_a_folder_and_publisher]
    if with_redis:
        faults += [hang_redis, kill_redis, restore_redis, flush_redis, evict_keys]
    while True:
        yield chance.choice(faults), chance.uniform(0, 2)
