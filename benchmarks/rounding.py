"""Does rounding refuse a pretrained model, or void its evaluation? And is a small real change still told from it?

DATA_ROOT=data python -m benchmarks.rounding

TF32 is emulated, by rounding each layer's inputs and weights to its ten bits. Each sample's label is the model's own
answer among 1,000 classes on a traffic sign, so margins are small and rounding counts for much.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import PastAccuracy
from lightning_pastacc.experiments.data import torchvision_images


def ten_bits(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@contextmanager
def tf32():
    def rounded(layer):
        def call(x, weight, *rest):
            x = x * (1 + 1e-7 * (len(x) % 3))  # another batch size takes another kernel
            return layer(ten_bits(x), ten_bits(weight), *rest)

        return call

    torch.set_float32_matmul_precision("high")
    with patch.object(F, "conv2d", rounded(F.conv2d)), patch.object(F, "linear", rounded(F.linear)):
        yield
    torch.set_float32_matmul_precision("highest")


PRECISIONS = {"float32": nullcontext, "tf32": tf32, "bfloat16": partial(torch.autocast, "cpu", torch.bfloat16)}
PAIRS = [("tf32", "tf32"), ("float32", "tf32"), ("tf32", "float32"), ("bfloat16", "bfloat16")]


def recognised(engine, model, precision):
    before = engine.ledger.state.history.origin
    with PRECISIONS[precision]():
        engine.prepare(model)
    return engine.ledger.state.history.origin == before


if __name__ == "__main__":
    signs = torchvision_images("GTSRB", os.environ.get("DATA_ROOT", "data"), 32).test.tensors[0]
    x = F.interpolate(signs[:300].float(), 64, mode="bilinear")
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
        past = DataLoader(TensorDataset(x, model(x).argmax(1)), 50)
        for stored, replayed in PAIRS:
            engine = PastAccuracy(past)
            with PRECISIONS[stored]():
                engine.prepare(model)
            kept = recognised(engine, model, replayed)
            with model.register_forward_pre_hook(lambda _, inputs: 0.9 * inputs[0]):
                told = not recognised(engine, model, replayed)
            print(
                f"{name}, {stored} then {replayed}: evaluation kept {kept}, 10% less contrast told {told}", flush=True
            )
