"""The `pastacc` command."""

import logging
import warnings
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig

from lightning_pastacc.experiments.runner import run
from lightning_pastacc.reporting.figures import save_figures
from lightning_pastacc.reporting.runs import Run

METRICS = ("rmse", "r2", "coverage", "width", "seconds", "accuracy")


def quiet_lightning() -> None:
    """A run makes a hundred Trainers, each of which would give the same notes on tensors held in memory."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for note in ("does not have many workers", "is smaller than the logging interval", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{note}")


def job(cfg: DictConfig) -> float:
    quiet_lightning()
    context = HydraConfig.get()
    if cfg.metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, not {cfg.metric!r}.")
    relaunches = context.runtime.choices["strategy"] in ("ddp", "fsdp", "fsdp2")
    if context.mode == RunMode.MULTIRUN and relaunches and "slurm" not in context.runtime.choices["hydra/launcher"]:
        raise ValueError("With this strategy each rank would rerun the whole sweep. Use strategy=ddp_spawn, or SLURM.")
    if context.mode == RunMode.MULTIRUN and cfg.verify_every != 1 and cfg.metric not in ("seconds", "accuracy"):
        raise ValueError(f"metric={cfg.metric} needs every update verified. Use verify_every=1, or metric=accuracy.")
    folder, choices = Path(context.runtime.output_dir), context.runtime.choices
    title = " ".join(choices[group] for group in ("data", "model", "drift") if choices[group] != "none")
    result = run(cfg, folder, title)
    _publish(result, folder, [logger.name for logger in cfg.logger.values()])
    return result.metric(cfg.metric)


@rank_zero_only
def _publish(result: Run, folder: Path, logs: list[str]) -> None:
    result.save(folder)
    figures = save_figures(result, folder)
    print(f"\n{result}\n")
    print("Logs:   ", ", ".join(str(folder / name) for name in logs) or "none")
    print("Figure: ", figures[0])
    print(f"Page:    pastacc-report {folder}")


@hydra.main("pkg://lightning_pastacc.conf", "config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    return job(cfg)


if __name__ == "__main__":
    main()
