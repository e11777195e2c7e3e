"""One day of an operator's loop; each call is a new process. Runs offline.

python examples/nightly_update.py state
python examples/nightly_update.py state --bad-labels
pastacc-report state
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from quickstart import QUIET, DigitRows, Digits, deployed_model
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe, load_adopted

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dirpath", type=Path)
parser.add_argument("--bad-labels", action="store_true", help="today's labels are off by one")
args = parser.parse_args()

monitor = PastAccuracyMonitor(
    {"launch": DigitRows(1100, 1797)},
    method=Probe(budget=300),
    gate=Gate(max_drop=0.03, rollback=True),
    dirpath=args.dirpath,
    on_estimate=lambda report: print("Tentatively:", report.summary),
)
day = len(monitor.history)
if day == 10:
    parser.exit(1, "The digits last for ten days. Start again with a new folder.\n")
for earlier in range(day):  # the folder holds results, not data: each day names the whole past
    monitor.add_past(DigitRows(540 + 60 * earlier, 560 + 60 * earlier), f"day {earlier + 1}")

if day:
    model = load_adopted(Digits(), args.dirpath)
else:
    model = deployed_model()
    monitor.prepare(model)  # in idle time, so that the first update waits for no full pass

x, y = DigitRows(500 + 60 * day, 540 + 60 * day).tensors
today = TensorDataset(x, (y + 1) % 10 if args.bad_labels else y)
model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.02)
L.Trainer(max_epochs=10, devices=1, callbacks=[monitor], logger=False, **QUIET).fit(model, DataLoader(today, 40))
print(monitor.report)
