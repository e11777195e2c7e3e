"""The callback from a YAML file. Runs offline: python examples/lightning_cli.py fit -c examples/lightning_cli.yaml"""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from quickstart import DigitRows, Digits
from torch.utils.data import DataLoader

from lightning_pastacc import PastAccuracyMonitor


class NewData(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(DigitRows(0, 600), 32, shuffle=True)


if __name__ == "__main__":
    callbacks = LightningCLI(Digits, NewData).trainer.callbacks
    print(next(callback.report for callback in callbacks if isinstance(callback, PastAccuracyMonitor)))
