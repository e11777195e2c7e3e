"""The clocks that the benchmarks share."""

from statistics import median
from time import perf_counter

from lightning.pytorch import Callback, Trainer

from benchmarks.shifted import QUIET


def timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        clock = perf_counter()
        work()
        times.append(perf_counter() - clock)
    return median(times)


def full_test(model, loader, repeats=1, **settings):
    return timed(lambda: Trainer(logger=False, **QUIET | settings).test(model, loader, verbose=False), repeats)


class Stopwatch(Callback):
    """`wait` is from the end of training to `on_estimate`, and `work` the whole of the monitor's two hooks."""

    def on_train_start(self, *_):
        self.started = perf_counter()

    def on_train_epoch_start(self, *_):
        self.work = perf_counter() - self.started

    def on_train_end(self, *_):
        self.ended = perf_counter()

    def __call__(self, report):
        self.wait = perf_counter() - self.ended

    def on_fit_end(self, *_):
        self.work += perf_counter() - self.ended
