"""An ordinary Lightning script, with the callback added. Runs offline: python examples/quickstart.py"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import PastAccuracyMonitor, Probe


class Digits(L.LightningModule):
    def __init__(self, lr: float = 3e-3):
        super().__init__()
        self.net, self.lr = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class DigitRows(TensorDataset):
    """Rows `start` to `stop` of scikit-learn's 1,797 digits, in a fixed shuffled order."""

    def __init__(self, start: int, stop: int):
        x, y = load_digits(return_X_y=True)
        rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[start:stop]
        super().__init__(torch.tensor(x / 16).float()[rows], torch.tensor(y)[rows])


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def deployed_model():
    L.seed_everything(0)
    model = Digits()
    L.Trainer(max_epochs=20, devices=1, logger=False, **QUIET).fit(
        model, DataLoader(DigitRows(0, 500), 32, shuffle=True)
    )
    return model


if __name__ == "__main__":
    model, new_data, past_test_set = deployed_model(), DigitRows(500, 600), DigitRows(900, 1797)

    monitor = PastAccuracyMonitor(past_test_set, method=Probe(budget=300))  # the default would read all 897
    L.Trainer(max_epochs=3, devices=1, callbacks=[monitor], **QUIET).fit(model, DataLoader(new_data, 32))
    print(monitor.report)
