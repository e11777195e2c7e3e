"""Memory, disk, the sketch's error, two ranks and import time. Needs timm for ResNet-50's pretrained weights.

DATA_ROOT=data python -m benchmarks.resources
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tracemalloc
from copy import deepcopy
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.shifted import deployed, new_data, past, update
from lightning_pastacc import Boundary, GradSum, PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.experiments.cli import quiet_lightning
from lightning_pastacc.experiments.models import Classifier


def memory(size=10_000_000):
    """All that grows with the past is NumPy arrays, which tracemalloc sees."""
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 10), torch.randn(size, 4)
    data = DataLoader(TensorDataset(x, model(x + torch.randn_like(x) / 4).argmax(1)), 4096)
    with tempfile.TemporaryDirectory() as folder:
        tracemalloc.start()
        engine = PastAccuracy(data, dirpath=folder)
        engine.prepare(model)
        model.bias.data[0] += 0.1
        engine.estimate(model)
        engine.verify(model)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        disk = sum(file.stat().st_size for file in Path(folder).rglob("*.*"))
    print(
        f"bytes a sample at {size:,}: {held / size:.1f} held, {peak / size:.1f} at the peak, {disk / size:.1f} on disk"
    )


def sketch():
    """Dense fits for 10 classes. The sketch gets the width that 1,000 classes get from the default cap."""
    torch.manual_seed(0)

    def resnet(classes):
        return timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=classes, in_chans=1)

    old = update(Classifier(resnet(10)), 0, size=5000)
    old.make_optimizer = lambda parameters: torch.optim.Adam(parameters, 1e-4)
    news, data = [update(deepcopy(old), seed) for seed in (1, 2, 3)], past(1000)
    for method in (Boundary, GradSum):
        efs = []
        for cap in (2**31, Probe.max_bytes // 100):
            engine = PastAccuracy(data, method=method(max_bytes=cap))
            engine.prepare(old)
            efs.append(np.array([list(engine.estimate(new).ef.values()) for new in news]))
        errors = np.linalg.norm(efs[1] - efs[0], axis=1) / np.linalg.norm(efs[0], axis=1)
        print(f"{method.name}: the sketched EFs of three updates are off by {errors.round(3)}, by norm", flush=True)
    engine = PastAccuracy(TensorDataset(new_data(1000, 0).tensors[0], torch.arange(1000)), method=Probe(draws=20))
    engine.prepare(resnet(1000))
    (prepared,) = engine.ledger.state.versions.values()
    gradients = prepared.gradients
    stored = gradients.rows.nbytes + sum(scale.nbytes for scale in gradients.sketch.scales.values())
    print(f"GradSum for 1,000 classes, with the sketch's scales: {stored / 2**30:.3f} GiB")


def ranks(size=200_000):
    os.environ["OMP_NUM_THREADS"], seconds = "1", []
    for devices in (1, 2):
        monitor = PastAccuracyMonitor(past(size))
        update(deployed("cnn"), 1, monitor, strategy="ddp_spawn", devices=devices)
        seconds.append(monitor.report.timings["verify"])
    print(f"full pass of {size:,}: {seconds[0]:.2f} s on one rank, {seconds[1]:.2f} s on two")


def importing():
    code = "import lightning, time; t = time.time(); from lightning_pastacc import *; print(time.time() - t)"
    seconds = median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"import, after Lightning: {seconds:.3f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (importing, memory, sketch, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    quiet_lightning()
    for chosen in parser.parse_args().only:
        parts[chosen]()
