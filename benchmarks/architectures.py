"""Tiny untrained networks of many kinds: is `actual` a plain loop's on a reloaded copy, and is training unchanged?

python -m benchmarks.architectures [NAME ...]
"""

import sys
import traceback
import warnings

import lightning as L
import timm
import torch
import torchvision
import transformers
from torch.utils.data import DataLoader

from lightning_pastacc import PastAccuracyMonitor, Probe
from lightning_pastacc.experiments.cli import quiet_lightning

CLASSES = 3
PAST = 60
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
TIMM = {
    **{name: {} for name in ("resnet10t", "test_efficientnet", "test_nfnet", "test_byobnet", "test_convnext")},
    **{name: {} for name in ("mobilenetv3_small_050", "lcnet_050", "regnety_002", "ghostnet_050", "mobileone_s0")},
    **{name: {} for name in ("mobilevit_xxs", "edgenext_xx_small", "efficientvit_b0", "test_mambaout")},
    "levit_conv_128s": {"img_size": 32, "embed_dim": (16, 32, 48), "depth": (1, 1, 1), "num_heads": (1, 2, 2)},
    "tiny_vit_5m_224": {"embed_dims": [16, 32, 32, 32], "depths": [1, 1, 1, 1], "num_heads": [1, 2, 2, 2]},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "embed_dim": 12, "depths": (1, 1), "num_heads": (1, 2)},
    "vit_tiny_patch16_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT,
    "beit_base_patch16_224": VIT,
    "xcit_nano_12_p8_224": {"embed_dim": 32, "depth": 2},
}
TORCHVISION = ["resnet18", "shufflenet_v2_x0_5", "squeezenet1_1", "mobilenet_v3_small", "mnasnet0_5", "efficientnet_b0"]
TORCHVISION += ["regnet_y_400mf", "mobilenet_v2"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
DECODER = {**SMALL, "num_key_value_heads": 1, "head_dim": 8}
TRANSFORMERS = {
    **dict.fromkeys(("bert", "roberta", "electra", "albert", "deberta-v2", "modernbert", "mpnet", "gpt_neox"), SMALL),
    **dict.fromkeys(("llama", "qwen2", "mistral", "gemma2"), DECODER),
    "mixtral": {**DECODER, "num_local_experts": 2, "num_experts_per_tok": 1},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
}
NAMES = [
    *(f"timm {name}" for name in TIMM),
    *(f"torchvision {name}" for name in TORCHVISION),
    *(f"transformers {name}" for name in TRANSFORMERS),
]


class Classifier(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        library, kind = name.split()
        if library == "timm":
            self.net = timm.create_model(kind, num_classes=CLASSES, **TIMM[kind])
        elif library == "torchvision":
            self.net = torchvision.models.get_model(kind, num_classes=CLASSES)
        else:
            tokens = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
            tokens |= {"cls_token_id": 1, "sep_token_id": 2}
            config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **tokens, **TRANSFORMERS[kind])
            self.net = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, x):
        output = self.net(x)
        return getattr(output, "logits", output)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def samples(name, size, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    if name.startswith("transformers"):
        inputs = 3 + 6 * labels[:, None] + torch.randint(12, (size, 6), generator=generator)
    else:
        inputs = torch.eye(3)[labels][:, :, None, None] + torch.randn(size, 3, 32, 32, generator=generator)
    return DataLoader(list(zip(inputs, labels)), 20)


@torch.no_grad()
def reloaded_accuracy(name, model, past):
    copy = Classifier(name)
    copy.load_state_dict(model.state_dict())
    copy.eval()
    return sum((copy(x).argmax(1) == y).sum().item() for x, y in past) / PAST


def check(name, verify_every):
    """Three updates with the monitor and without. Returns the accuracies."""
    past = samples(name, PAST, 0)
    monitor = PastAccuracyMonitor(past, method=Probe(40, draws=6), verify_every=verify_every)
    watched = Classifier(name)
    plain = Classifier(name)
    accuracies = [reloaded_accuracy(name, plain, past)]
    for seed in (1, 2, 3):
        for model, callbacks in ((watched, [monitor]), (plain, [])):
            torch.manual_seed(seed)
            trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, barebones=True)
            trainer.fit(model, samples(name, 40, seed))
        torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
        accuracies.append(reloaded_accuracy(name, plain, past))
        if seed % verify_every == 0:
            exact = monitor.report.actual or monitor.report.cumulative
            truth = accuracies[-1 - verify_every], accuracies[-1]
            torch.testing.assert_close((exact.before, exact.after), truth)
    return accuracies


if __name__ == "__main__":
    quiet_lightning()
    warnings.filterwarnings("error", "PastAccuracyMonitor")
    failed = []
    for chosen in sys.argv[1:] or NAMES:
        try:
            found = [check(chosen, verify_every) for verify_every in (1, 3)]
            print(f"{chosen}: same; accuracies {[round(each, 2) for each in found[0]]}", flush=True)
        except Exception:
            failed.append(chosen)
            print(f"{chosen}: FAILED\n{traceback.format_exc(-3)}", flush=True)
    sys.exit(f"Failed: {failed}" if failed else 0)
