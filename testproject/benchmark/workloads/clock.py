import cProfile
import io
import pstats
from time import perf_counter


class Clock:
    """Adds up the time spent in its `with` blocks, and can profile them."""

    def __init__(self, profile):
        self.profiler = cProfile.Profile() if profile else None
        self.elapsed = 0.0
        self.blocks = 0

    def __enter__(self):
        if self.profiler:
            self.profiler.enable()
        self.started = perf_counter()

    def __exit__(self, *exception):
        self.elapsed += perf_counter() - self.started
        self.blocks += 1
        if self.profiler:
            self.profiler.disable()

    def lap(self, operations=None):
        """Return the mean time of an operation (by default a block), and start again."""
        mean = self.elapsed / (operations or self.blocks)
        self.elapsed, self.blocks = 0.0, 0
        return mean

    def profile_report(self):
        if self.profiler is None:
            return None
        report = io.StringIO()
        stats = pstats.Stats(self.profiler, stream=report).strip_dirs()
        for order in pstats.SortKey.TIME, pstats.SortKey.CUMULATIVE:
            stats.sort_stats(order).print_stats(30)
        return report.getvalue()
