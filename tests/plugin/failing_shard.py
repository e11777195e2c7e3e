"""Run by torchrun on two ranks. Memory runs out on one of them, in the middle of a sharded model's pass."""

import torch
import torch.distributed as dist

from lightning_pastacc import PastAccuracyMonitor
from tests.kit import fit, network
from tests.plugin.two_ranks import ODD, STRATEGIES, Sharded


def run_out(layer, inputs):
    if dist.get_rank() == 1 and not layer.training and torch.is_grad_enabled():
        raise torch.OutOfMemoryError("CUDA out of memory.")


model = Sharded(network())
model.net[1].register_forward_pre_hook(run_out)
dist.init_process_group("gloo")
fit(model, PastAccuracyMonitor(ODD), strategy=STRATEGIES["fsdp"](), devices=1, num_nodes=2)
