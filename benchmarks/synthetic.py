"""Updates whose every flip is set by hand, for the benchmarks and tests of coverage and of the gate."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Blend(nn.Module):
    """A sample holds its logits under each version of the model, and a buffer picks one. EF so tells nothing."""

    def __init__(self, version=0):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("version", torch.tensor(version))

    def forward(self, x):
        return x[:, int(self.version)] + self.bias


def past_of(labels, *versions):
    return DataLoader(TensorDataset(torch.stack(versions, 1), labels), batch_size=4096)


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def trained(labels, seed=0):
    """Logits that are right about nine times in ten."""
    classes = int(labels.max()) + 1
    return 2 * noise((len(labels), classes), seed) + 6 * nn.functional.one_hot(labels, classes)


def nudged(logits, size=0.15, seed=1):
    """An ordinary update: each class's logit moves, and each sample's."""
    return logits + size * (noise(logits.shape[1], seed) + noise(logits.shape, seed + 1000))


def with_confident_broken(logits, labels, count, among=None, seed=2):
    """`count` samples that were far on the right side become wrong."""
    top = logits.topk(2)
    confident = (top.indices[:, 0] == labels) & (top.values[:, 0] - top.values[:, 1] > 3)
    candidates = (confident if among is None else confident & among).nonzero()[:, 0]
    chosen = candidates[noise(len(candidates), seed).argsort()[:count]]
    assert len(chosen) == count
    return logits.index_put((chosen, labels[chosen]), torch.tensor(-30.0))


def hard_cases(size):
    """Name → (labels, logits before, logits after)."""
    even = torch.arange(size) % 10
    rare = torch.cat([torch.full((5,), 9), torch.arange(size - 5) % 9])
    shares = torch.logspace(0, 2, 10)
    skewed = torch.multinomial(shares, size, replacement=True, generator=torch.Generator().manual_seed(3))
    many = torch.arange(size) % 200

    def case(labels, update):
        before = trained(labels)
        return labels, before, update(before)

    return {
        "ordinary": case(even, nudged),
        "nothing changes": case(even, lambda z: z),
        "model destroyed": case(even, lambda z: noise(z.shape, 4)),
        "0.5% broken, all confident": case(even, lambda z: with_confident_broken(z, even, size // 200)),
        "the same beside an ordinary update": case(even, lambda z: with_confident_broken(nudged(z), even, size // 200)),
        "3% broken, all confident": case(even, lambda z: with_confident_broken(z, even, size * 3 // 100)),
        "a class of five": case(rare, lambda z: nudged(z) - 4 * nn.functional.one_hot(torch.tensor(9), 10)),
        "classes 100 to 1": case(skewed, nudged),
        "sorted by class": case(even.sort().values, nudged),
        "200 classes": case(many, nudged),
    }
