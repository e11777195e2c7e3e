"""The time to the answer and all an update's work on one GPU, beside `trainer.test` and a random subsample.

DATA_ROOT=data python -m benchmarks.cuda

The ResNets are trained here from scratch, so nothing is downloaded but MNIST and Fashion-MNIST.
"""

import argparse
import json
import sys
import tempfile
from statistics import median

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision.models import get_model

from benchmarks import shifted
from benchmarks.pretrained import ByTile, Tiles, Tuned, fit
from benchmarks.timing import Stopwatch, full_test, timed
from lightning_pastacc import Gate, PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.experiments import models
from lightning_pastacc.experiments.cli import quiet_lightning

GPU = {"accelerator": "cuda", "devices": 1}
BATCH = 256
UPDATES = 3


def cnn():
    """(the deployed model, its past by size, an update's data by seed)."""
    model = fit(Tuned(models.cnn((1, 28, 28), 10), 1e-3), DataLoader(shifted.new_data(20_000, 0), 50), **GPU)
    model.lr = 1e-4
    return model, shifted.Shifted, lambda seed: DataLoader(shifted.new_data(200, seed), 50)


def resnet(depth, classes):
    """The same, for pictures that the model enlarges to 224 × 224."""
    net = get_model(f"resnet{depth}", num_classes=classes, zero_init_residual=True)
    net.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    head = net.fc
    net.fc = by_tile = ByTile(head)
    by_tile.mix = by_tile.mix.to("cuda")
    model = Tuned(nn.Sequential(nn.Upsample(224), net), 1e-3)
    fit(model, DataLoader(Tiles(25_600, classes, 1), 64), **GPU)
    head.load_state_dict({name: by_tile.mix.cpu() @ value for name, value in by_tile.tiles.state_dict().items()})
    net.fc = head
    model.lr = 1e-5
    return model, lambda size: Tiles(size, classes, 0), lambda seed: DataLoader(Tiles(256, classes, seed), 64)


CASES = {  # name: (what to build, the pasts' sizes)
    "CNN, 10 classes": (cnn, [10_000, 1_000_000]),
    "ResNet-18, 100 classes": (lambda: resnet(18, 100), [10_000, 100_000]),
    "ResNet-50, 1,000 classes": (lambda: resnet(50, 1000), [10_000, 100_000]),
}


@torch.no_grad()
def bare_subsample(model, past):
    rows = np.sort(np.random.default_rng(0).choice(len(past), Probe.budget, replace=False)).tolist()
    right = [model(x.to("cuda")).argmax(1) == y.to("cuda") for x, y in DataLoader(Subset(past, rows), BATCH)]
    return torch.cat(right).cpu()


class Synchronised(Stopwatch):
    """Counts from when the GPU has finished training."""

    def on_train_end(self, *_):
        torch.cuda.synchronize()
        super().on_train_end()


def measure(model, past, new_data):
    """Each update has a monitor of its own, as in a nightly job."""
    loader = DataLoader(past, BATCH)
    watches = [Synchronised() for _ in range(UPDATES)]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as logs:
        settings = {"dirpath": folder, "gate": Gate(max_drop=0.1)}
        for seed, watch in enumerate(watches, 2):
            monitor = PastAccuracyMonitor(loader, on_estimate=watch, **settings)
            fit(model, new_data(seed), watch, monitor, logger=TensorBoardLogger(logs), **GPU)
        test = full_test(model, loader, 3 if len(past) < 50_000 else 1, **GPU)
        fit(model, new_data(UPDATES + 2), **GPU).to("cuda").eval()
        engine = PastAccuracy(loader, dirpath=folder)
        row = {
            "test, s": test,
            "subsample, s": timed(lambda: bare_subsample(model, past), 3),
            "answer, s": median(watch.wait for watch in watches),
            "engine, s": timed(lambda: engine.estimate(model), 3),
            "first update": watches[0].work / test,
            "later updates": median(watch.work for watch in watches[1:]) / test,
            "accuracy": monitor.report.actual.after,
            "flipped, %": 100 * (monitor.report.actual.broken + monitor.report.actual.fixed),
            "intervals held": sum(report.estimated.covers(report.actual.delta) for report in monitor.history),
        }
    model.train()
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the models' names")
    args = parser.parse_args()
    quiet_lightning()
    rows = []
    for name, (build, sizes) in CASES.items():
        if args.only in name:
            torch.manual_seed(0)
            model, past, new_data = build()
            for size in sizes:
                rows.append({"model": name, "samples": size, **measure(model, past(size), new_data)})
                print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    print(torch.cuda.get_device_name())
    print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g"))
