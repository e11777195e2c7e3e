"""The `pastacc-profile` command."""

from pathlib import Path

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_pastacc.experiments.cli import quiet_lightning
from lightning_pastacc.profiling import forecast_task, rank_task

TASKS = {"forecast": forecast_task.run, "rank": rank_task.run}


@hydra.main("pkg://lightning_pastacc.conf", "profile", version_base="1.3")
def main(cfg: DictConfig) -> None:
    quiet_lightning()
    torch.set_flush_denormal(True)  # saturated and dead units fill a sweep with denormals, which are slow on a CPU
    folder = Path(HydraConfig.get().runtime.output_dir)
    TASKS[cfg.task](cfg, folder)
    print(f"\nTables and figures: {folder}")


if __name__ == "__main__":
    main()
