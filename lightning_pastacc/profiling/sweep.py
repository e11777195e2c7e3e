"""Expand a grid into configurations, and train those that have no record yet."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from lightning_pastacc.profiling.records import Record, load_records
from lightning_pastacc.profiling.training import data_checksum, train

RUN_KEYS = ("data", "model", "optimizer", "training", "trainer", "seed")


def plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def configuration(cfg: DictConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """All that defines one run: `cfg`, with the values at some dotted keys replaced."""
    run = cfg.copy()
    for key, value in changes.items():
        if key.split(".")[0] not in RUN_KEYS:
            raise ValueError(f"A sweep cannot vary {key!r}. Choose settings under {', '.join(RUN_KEYS)}.")
        OmegaConf.update(run, key, value, merge=False, force_add=True)
    config = {key: plain(run[key]) if OmegaConf.is_config(run[key]) else run[key] for key in RUN_KEYS}
    return {**config, "data_checksum": data_checksum(config["data"])}


def expand(cfg: DictConfig, grid: Any) -> list[dict[str, Any]]:
    """One configuration for each combination of the lists in `grid`, which has the shape of `cfg`."""
    axes = {key: values if isinstance(values, list) else [values] for key, values in _flat(plain(grid)).items()}
    configs = (configuration(cfg, dict(zip(axes, values))) for values in itertools.product(*axes.values()))
    return list({_key(config): config for config in configs}.values())


def sweep(configs: Sequence[dict[str, Any]], folder: Path) -> list[Record]:
    """A record for each configuration. Those already in `folder` are read, so a broken sweep carries on."""
    done = {_key(record.config): record for record in load_records(folder) if record.final_metric == "test_acc"}
    for config in tqdm([config for config in configs if _key(config) not in done], unit="run", disable=None):
        done[_key(config)] = train(config, folder)
    return [done[_key(config)] for config in configs]


def _flat(nested: dict[str, Any]) -> dict[str, Any]:
    return next(iter(pd.json_normalize(nested).to_dict("records")), {})


def _key(config: dict[str, Any]) -> str:
    return json.dumps(config, sort_keys=True)
