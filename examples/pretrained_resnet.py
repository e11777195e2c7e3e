"""A pretrained ResNet-18, fine-tuned as the camera turns, with a gate. Needs timm, and downloads weights and data.

python examples/pretrained_resnet.py [DATA_ROOT]
"""

import sys

import lightning as L
import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import FashionMNIST
from torchvision.transforms import v2

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe


class Garments(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1), 1e-3

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def images(rows, degrees=0, train=True):
    turn = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomRotation((degrees, degrees))]
    return Subset(FashionMNIST(sys.argv[1] if sys.argv[1:] else "data", train, v2.Compose(turn), download=True), rows)


def fit(data, *callbacks):
    trainer = L.Trainer(max_epochs=1, devices=1, callbacks=list(callbacks), enable_checkpointing=False)
    trainer.fit(model, DataLoader(data, 64, shuffle=True))


L.seed_everything(0)
model = Garments()
fit(images(range(12_800)))

model.lr = 1e-4
gate = Gate(max_drop=0.03, rollback=True)
monitor = PastAccuracyMonitor({"upright": images(range(6000), train=False)}, method=Probe(1000), gate=gate)
for week, degrees in enumerate((3, 6, 60), 1):
    fit(images(range(20_000 + 640 * week, 20_640 + 640 * week), degrees), monitor)
    print(f"\nTurned by {degrees} degrees\n{monitor.report}\n")
    if monitor.report.verdict == "adopt":
        monitor.add_past(images(range(6000 + 200 * week, 6200 + 200 * week), degrees, train=False), f"week {week}")
