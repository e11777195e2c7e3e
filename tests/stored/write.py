"""Write one sample of everything that a release stores: python -m tests.stored.write tests/stored/format_N

Each folder also gets `reports.json`, its history as that release read it, and `model.safetensors`, the last weights.
"""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from tests.kit import Model, blobs, fit, mislabelled, network

PAST = {"a": blobs(700), "b": blobs(300, 7)}
GOOD = blobs(200, 1)
BAD = mislabelled(blobs(100))
PROBE = Probe(300, draws=50)
GATE = Gate(0.1, max_total_drop=0.2)

# By name: the monitor's settings, and the data of each fit.
FOLDERS = {
    "probe": ({"method": PROBE, "gate": GATE}, [GOOD, GOOD]),
    "boundary": ({"method": "boundary"}, [GOOD, GOOD, GOOD]),
    "gradsum": ({"method": "gradsum"}, [GOOD, GOOD, GOOD]),
    "unverified": ({"method": PROBE, "gate": GATE, "verify_every": 0}, [GOOD]),
    "every_third": ({"method": PROBE, "gate": GATE, "verify_every": 3}, [GOOD, GOOD]),
    "never_adopted": ({"method": PROBE, "gate": GATE}, [GOOD, BAD, BAD]),
}
TOLERANCE = {"method": Probe(300, tolerance=0.002), "verify_every": 0}  # from format 2 on


def with_frozen_body():
    model = Model(network())
    model.net[0].requires_grad_(False)
    return model


class Interrupt(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            raise InterruptedError


def write(root):
    for name, (settings, nights) in FOLDERS.items():
        model = Model(network(norm=True))
        monitor = PastAccuracyMonitor(PAST, dirpath=root / name, **settings)
        for data in nights:
            fit(model, monitor, data=data)
        (root / name / "reports.json").write_text(json.dumps([report.to_dict() for report in monitor.history]))
        save_file(model.state_dict(), root / name / "model.safetensors")

    model = with_frozen_body()
    for _ in range(2):
        fit(model, PastAccuracyMonitor(PAST, dirpath=root / "tolerance", **TOLERANCE), data=GOOD)
    save_file(model.state_dict(), root / "tolerance/model.safetensors")

    monitor = PastAccuracyMonitor(PAST, dirpath=root / "interrupted", gate=GATE)
    saver = ModelCheckpoint(root / "interrupted", "epoch")
    with suppress(InterruptedError):
        fit(Model(network(norm=True)), monitor, saver, Interrupt(), data=BAD, max_epochs=2, enable_checkpointing=True)
    torch.save(torch.load(saver.best_model_path) | {"callbacks": {}}, saver.best_model_path)  # without its own path

    with TemporaryDirectory() as run:
        command = "from lightning_pastacc.experiments.cli import main; main()"
        subprocess.run([sys.executable, "-c", command, "updates=1", f"hydra.run.dir={run}"], check=True)
        (root / "run").mkdir()
        shutil.copy(Path(run) / "run.json", root / "run")
    for lock in root.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
