"""all-MiniLM-L6-v2, updated on Banking77 (Casanueva et al., CC BY 4.0), with padded dict batches. Needs transformers.

python examples/text_encoder.py FOLDER    # holds the data set's train.csv and test.csv: text, category
"""

import sys
from pathlib import Path

import lightning as L
import pandas as pd
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_pastacc import PastAccuracyMonitor, Probe

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Intents(L.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net, self.lr = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=classes).train(), 3e-4

    def forward(self, **inputs):
        return self.net(**inputs)

    def training_step(self, batch):
        return self(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def loader(table, shuffle=False):
    items = [
        {**tokenizer(row.text, truncation=True), "labels": intents.index(row.category)} for row in table.itertuples()
    ]
    return DataLoader(items, 32, shuffle=shuffle, collate_fn=DataCollatorWithPadding(tokenizer))


L.seed_everything(0)
train, test = (pd.read_csv(Path(sys.argv[1]) / f"{part}.csv").sample(frac=1) for part in ("train", "test"))
intents, tokenizer = sorted(set(train.category)), AutoTokenizer.from_pretrained(NAME)
model, settings = Intents(len(intents)), {"max_epochs": 1, "devices": 1, "enable_checkpointing": False}
L.Trainer(**settings).fit(model, loader(train[:9000], shuffle=True))

model.lr = 5e-5
monitor = PastAccuracyMonitor(loader(test), method=Probe(budget=800))
L.Trainer(**settings, callbacks=[monitor]).fit(model, loader(train[9000:], shuffle=True))
print(monitor.report)
