"""all-MiniLM-L6-v2 learns Banking77 (Casanueva et al., CC BY 4.0), eleven new intents in each call, under a gate.

The first call deploys a model. Each later one grows the adopted model's head, and is one update. Needs transformers.

python examples/growing_head.py FOLDER state    # FOLDER holds the data set's train.csv and test.csv: text, category
python examples/growing_head.py FOLDER state --rehearse 0    # forgets the old intents, and is rejected
"""

import argparse
from pathlib import Path

import lightning as L
import pandas as pd
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe, load_adopted

NAME = "sentence-transformers/all-MiniLM-L6-v2"
NEW = 11


class Intents(L.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=classes)
        for lower in (self.net.bert.embeddings, self.net.bert.encoder.layer[:4]):
            lower.requires_grad_(False)

    def grow(self):
        old = self.net.classifier
        head = torch.nn.Linear(old.in_features, old.out_features + NEW)
        head.weight.data[: old.out_features] = old.weight.data
        head.bias.data[: old.out_features] = old.bias.data
        self.net.classifier = head

    def forward(self, labels=None, **inputs):
        return self.net(**inputs)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(**batch).logits, batch["labels"])

    def configure_optimizers(self):
        head = {"params": self.net.classifier.parameters(), "lr": 3e-3}
        return torch.optim.AdamW([head, {"params": self.net.bert.parameters()}], lr=1e-4)


def loader(table, shuffle=False):
    items = [{**tokenizer(row.text, truncation=True), "labels": row.label} for row in table.itertuples()]
    return DataLoader(items, 32, shuffle=shuffle, collate_fn=DataCollatorWithPadding(tokenizer))


@torch.no_grad()
def accuracy(model, table):
    """A plain loop, to check the monitor by."""
    model.eval()
    right = sum((model(**batch).logits.argmax(1) == batch["labels"]).sum().item() for batch in loader(table))
    model.train()
    return right / len(table)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("dirpath", type=Path)
parser.add_argument("--rehearse", type=int, default=40, help="training questions of each old intent to mix in")
args = parser.parse_args()

L.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
train, test = (pd.read_csv(args.folder / f"{part}.csv").sample(frac=1) for part in ("train", "test"))
labels = {intent: label for label, intent in enumerate(train.category.unique())}
train["label"] = train.category.map(labels)
test["label"] = test.category.map(labels)

adopted = args.dirpath / "adopted.safetensors"
known = len(load_file(adopted)["net.classifier.bias"]) if adopted.exists() else 0
if known == len(labels):
    parser.exit(1, "The model knows every intent. Start again with a new folder.\n")
starts = range(0, known + NEW, NEW)
past = {f"intents {k} to {k + NEW - 1}": loader(test[test.label.between(k, k + NEW - 1)]) for k in starts}
monitor = PastAccuracyMonitor(past, method=Probe(budget=400), gate=Gate(max_drop=0.1), dirpath=args.dirpath)

rehearsed = train[train.label < known].groupby("label").head(args.rehearse)
new = train[train.label.between(known, known + NEW - 1)].groupby("label").head(40)
today = loader(pd.concat([rehearsed, new]), shuffle=True)
settings = {"max_epochs": 2, "devices": 1, "enable_checkpointing": False, "logger": False}

if known:
    model = load_adopted(Intents(known), args.dirpath)
    old = test[test.label < known]
    before = accuracy(model, old)
    model.grow()
    L.Trainer(**settings, callbacks=[monitor]).fit(model, today)
    print(monitor.report)
    print(f"A plain loop gives {100 * (accuracy(model, old) - before):+.2f} points.")
else:
    model = Intents(NEW).train()
    L.Trainer(**settings).fit(model, today)
    monitor.prepare(model)
    print(f"Deployed, with an accuracy of {accuracy(model, test[test.label < NEW]):.2%} on the first {NEW} intents.")
