"""Pretrained models, fine-tuned as classifiers with many classes, and their data.

Each is trained once and kept in DATA_ROOT/deployed. It needs Fashion-MNIST, MNIST and GTSRB in DATA_ROOT, and
Banking77's train.csv and test.csv in DATA_ROOT/banking77.
"""

from functools import cache, partial
from itertools import product

import pandas as pd
import timm
import torch
from lightning.pytorch import LightningModule, Trainer
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset
from transformers import (
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
)

from benchmarks.shifted import QUIET, ROOT
from lightning_pastacc.experiments.data import torchvision_images

BATCH = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Tuned(LightningModule):
    """Takes (image, label) batches, or dicts with `labels`."""

    def __init__(self, net, lr):
        super().__init__()
        self.net = net
        self.lr = lr

    def forward(self, *images, **tokens):
        output = self.net(*images, **tokens)
        return getattr(output, "logits", output)

    def logits_and_labels(self, batch):
        if isinstance(batch, list):
            return self(batch[0]), batch[1]
        return self(**{key: value for key, value in batch.items() if key != "labels"}), batch["labels"]

    def training_step(self, batch):
        return F.cross_entropy(*self.logits_and_labels(batch))

    def test_step(self, batch):
        logits, labels = self.logits_and_labels(batch)
        self.log("accuracy", (logits.argmax(1) == labels).float().mean(), batch_size=len(labels))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)


def fit(model, loader, *callbacks, **settings):
    Trainer(**{"max_epochs": 1, "logger": False, **QUIET, **settings}, callbacks=list(callbacks)).fit(model, loader)
    return model


def kept(name, model, train):
    """The model with what `train` makes of it, from an earlier run if there was one."""
    file = ROOT / "deployed" / f"{name}.safetensors"
    if not file.exists():
        train()
        file.parent.mkdir(exist_ok=True)
        frozen = {key for key, p in model.named_parameters() if not p.requires_grad}
        save_file({key: t.contiguous() for key, t in model.state_dict().items() if key not in frozen}, file)
    model.load_state_dict(load_file(file), strict=False)
    return model


def fit_head(model, head, loader, inputs_of=lambda inputs, batch: inputs):
    """Set the last layer by logistic regression on what it takes in."""
    inputs = []
    features = []
    labels = []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for batch in loader:
            labels.append(model.eval().logits_and_labels(batch)[1])
            features.append(inputs_of(inputs.pop(), batch))
        features = torch.cat(features)
        scale = features.std()
        line = LogisticRegression(C=0.1, fit_intercept=False, max_iter=300).fit(features / scale, torch.cat(labels))
        head.weight.zero_()[line.classes_] = torch.from_numpy(line.coef_).float() / scale


# Images


@cache
def images(name, side=28):
    return torchvision_images(name, str(ROOT), side)


class Tiles(Dataset):
    """A garment and one or two digits in a 64 × 64 picture. Together they name one of 100 or 1,000 classes."""

    def __init__(self, size, classes, seed):
        parts = [images(name) for name in ("FashionMNIST", "MNIST", "MNIST")[: len(str(classes)) - 1]]
        self.parts = [(part.train if seed else part.test).tensors for part in parts]
        self.rows = torch.randint(10_000, (size, len(parts)), generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        picture = torch.zeros(1, 64, 64)
        label = 0
        for (x, y), row, (top, left) in zip(self.parts, self.rows[index], product((2, 34), repeat=2)):
            picture[:, top : top + 28, left : left + 28] = x[row]
            label = 10 * label + int(y[row])
        return picture, label


def tiles(classes, size, seed):
    """Seed 0 gives the past, from the test images."""
    return DataLoader(Tiles(size, classes, seed), BATCH)


class ByTile(nn.Module):
    """A head whose logit for a class is the sum of those for its tiles. It learns far sooner than a plain one."""

    def __init__(self, head):
        super().__init__()
        places = len(str(head.out_features)) - 1
        self.tiles = nn.Linear(head.in_features, 10 * places)
        self.mix = F.one_hot(torch.tensor(list(product(range(10), repeat=places)))).flatten(1).float()

    def forward(self, features):
        return self.tiles(features) @ self.mix.T


def resnet(depth, classes):
    net = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True, num_classes=classes, in_chans=1)

    def train():
        head = net.fc
        net.fc = by_tile = ByTile(head)
        fit(Tuned(net, 1e-3), tiles(classes, 6400, seed=1))
        head.load_state_dict({name: by_tile.mix @ value for name, value in by_tile.tiles.state_dict().items()})
        net.fc = head

    return Tuned(kept(f"resnet{depth}_{classes}", net, train), 3e-5)


def frozen_resnet():
    model = resnet(50, 100)
    model.net.requires_grad_(False).eval().fc.requires_grad_(True)
    model.lr = 3e-4
    return model


def signs(size, seed):
    data = images("GTSRB", 32)
    part = data.train if seed else data.test
    rows = torch.randperm(len(part), generator=torch.Generator().manual_seed(seed))[:size].tolist()

    def collate(items):
        x, y = zip(*items)
        return [F.interpolate(torch.stack(x), 56, mode="bilinear"), torch.stack(y)]

    return DataLoader(Subset(part, rows), BATCH, collate_fn=collate)


def dino():
    net = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=43)
    model = Tuned(net, 1e-6)
    return kept("dino", model, lambda: fit_head(model, net.classifier, signs(4000, seed=1))).train()


# Text


@cache
def tokenised(name):
    """(the tokenizer, 4,000 questions for the past, the other 9,083)."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    test, train = (pd.read_csv(ROOT / "banking77" / f"{part}.csv") for part in ("test", "train"))
    table = pd.concat([test, train.sample(frac=1, random_state=0)])
    labels = table.category.factorize(sort=True)[0]
    rows = [{**tokenizer(text, truncation=True, max_length=24), "labels": y} for text, y in zip(table.text, labels)]
    return tokenizer, rows[:4000], rows[4000:]


def questions(name, size, seed):
    tokenizer, past, rest = tokenised(name)
    order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))
    rows = [rest[i] for i in order] if seed else past + rest
    return DataLoader(rows[:size], BATCH, collate_fn=DataCollatorWithPadding(tokenizer))


def minilm():
    net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=77).train()
    return Tuned(kept("minilm", net, lambda: fit(Tuned(net, 3e-4), questions(MINILM, 9000, seed=1))), 3e-5)


def lora():
    pad = tokenised(SMOLLM)[0].pad_token_id
    settings = {"num_labels": 77, "pad_token_id": pad, "dtype": torch.float32, "use_cache": False}
    base = AutoModelForSequenceClassification.from_pretrained(SMOLLM, **settings)
    model = Tuned(get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8)), 1e-4)

    def last_token(inputs, batch):
        return inputs[torch.arange(len(inputs)), batch["attention_mask"].sum(1) - 1]

    head = base.score.modules_to_save["default"]
    return kept("lora", model, lambda: fit_head(model, head, questions(SMOLLM, 1600, seed=1), last_token)).train()


# By name: (the deployed model, (size, seed) -> a loader). No setting was chosen on the last.
MODELS = {
    **{
        f"ResNet-{depth}, {classes:,} classes": (partial(resnet, depth, classes), partial(tiles, classes))
        for depth, classes in product((18, 50), (100, 1000))
    },
    "Frozen ResNet-50, 100 classes": (frozen_resnet, partial(tiles, 100)),
    "MiniLM, 77 classes": (minilm, partial(questions, MINILM)),
    "LoRA on SmolLM2-135M, 77 classes": (lora, partial(questions, SMOLLM)),
    "DINOv2, 43 classes": (dino, signs),
}
