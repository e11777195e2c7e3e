"""No Trainer: judge several candidates against one model. Runs offline: python examples/choose_checkpoint.py"""

from copy import deepcopy

import torch
from quickstart import DigitRows
from torch import nn

from lightning_pastacc import Gate, PastAccuracy, Probe


def train(model, x, y, steps, lr):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def shifted(data):
    """The new scanner sits one pixel to the side."""
    return data.tensors[0].view(-1, 8, 8).roll(1, 2).flatten(1), data.tensors[1]


torch.manual_seed(0)
model = train(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), *DigitRows(0, 500).tensors, 100, 1e-2)
engine = PastAccuracy(DigitRows(900, 1797), method=Probe(budget=300), gate=Gate(max_drop=0.05))
engine.prepare(model)

best, (new_x, new_y) = model, shifted(DigitRows(700, 900))
candidate = deepcopy(model)
for checkpoint in range(1, 7):
    train(candidate, *shifted(DigitRows(500, 700)), steps=4, lr=1e-3)
    report = engine.estimate(candidate)
    on_new = (candidate(new_x).argmax(1) == new_y).float().mean()
    print(f"checkpoint {checkpoint}: {on_new:.1%} on the new data; on the past, {report.summary}")
    if report.verdict == "adopt":
        best = deepcopy(candidate)  # the longest trained that the past can bear

print(engine.verify(best))
