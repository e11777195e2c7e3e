"""`prepare`, and then a fit in forked processes, on a machine that has an accelerator."""

from torch import nn

import tests.devices.simdevice  # noqa: F401
from lightning_pastacc import PastAccuracyMonitor
from tests.kit import Model, accuracy, blobs, fit

past = blobs(500)
model = Model(nn.Linear(8, 4))  # not the kit's network, whose making takes a backward pass
monitor = PastAccuracyMonitor(past)
for _ in range(2):
    monitor.prepare(model)
    before = accuracy(model, past)
    fit(model, monitor, strategy="ddp_fork", devices=2)
    assert abs(monitor.report.actual.delta - accuracy(model, past) + before) < 1e-6
    assert all(monitor.report.ef.values())
print("same")
