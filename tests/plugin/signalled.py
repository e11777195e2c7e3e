"""Kills fits with real signals, in forked processes, and checks what a new monitor then finds."""

import os
import signal

import lightning.pytorch as pl

from lightning_pastacc import PastAccuracyMonitor
from tests.kit import Model, accuracy, blobs, fit

PAST = blobs(3000)


class Kill(pl.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_end(self, *_):
        os.kill(os.getpid(), self.number)


def killed_in_the_full_pass(module, batch):
    if module.trainer.global_step and PastAccuracyMonitor(PAST, dirpath="state").history[-1].actual is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return module(batch[0]), batch[1]


signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
model = Model()
fit(model, PastAccuracyMonitor(PAST, dirpath="state"))
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None):
    earlier = PastAccuracyMonitor(PAST, dirpath="state").history
    if not (child := os.fork()):
        monitor = PastAccuracyMonitor(PAST, dirpath="state", predict=None if number else killed_in_the_full_pass)
        try:
            fit(model, monitor, *([Kill(number)] if number else []), max_epochs=2)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    monitor, before = PastAccuracyMonitor(PAST, dirpath="state"), accuracy(model, PAST)
    assert monitor.history[: len(earlier)] == earlier
    assert [report.actual for report in monitor.history[len(earlier) :]] == ([] if number else [None])
    fit(model, monitor)
    assert abs(monitor.report.actual.before - before) < 1e-6
    print("whole", flush=True)
