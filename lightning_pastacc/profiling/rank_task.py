"""`pastacc-profile -cn profile_rank`: rank models on each data set, or the candidates of a CSV, and compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from hydra import compose
from omegaconf import DictConfig, OmegaConf

from lightning_pastacc.profiling import rankings
from lightning_pastacc.profiling.sweep import configuration, plain, sweep
from lightning_pastacc.reporting.profiles import rankings_figure, save_table, show


def run(cfg: DictConfig, folder: Path) -> None:
    if cfg.scores.path is None:
        base, groups = _comparisons(cfg, plain(cfg.datasets))
        scores = _train(cfg)
        higher_is_better = {name: name not in rankings.LOWER_IS_BETTER for name in scores}
    else:
        table, higher = rankings.read_scores(**plain(cfg.scores))
        base, groups = _comparisons(cfg, list(table.index))
        scores, higher_is_better = {"score": table}, {"score": higher}

    ranks = {name: rankings.rank(table, higher_is_better[name]) for name, table in scores.items()}
    between = {(name, metric): rankings.distances(ranks[name], metric) for name in ranks for metric in rankings.METRICS}
    tables = {
        "scores": ("Scores", pd.concat(scores, names=["criterion"])),
        "ranks": ("Ranks, with 1 for the best", pd.concat(ranks, names=["criterion"])),
        "base": (f"Distances from {base}", _by_criterion({key: table[base] for key, table in between.items()})),
    }
    if groups:
        means = {key: rankings.group_distances(table, groups) for key, table in between.items()}
        tables["groups"] = ("Mean distances", _by_criterion(means))
    for name, (title, table) in tables.items():
        save_table(table, folder / f"{name}.csv")
        show(title, table)
    rankings_figure(ranks, between).savefig(folder / "rankings.png", dpi=110)


def _comparisons(cfg: DictConfig, datasets: Sequence[str]) -> tuple[str, dict[str, list[str]]]:
    """The base data set and the groups, checked before anything trains."""
    base = datasets[0] if cfg.base is None else str(cfg.base)
    groups = {str(name): [str(member) for member in members] for name, members in plain(cfg.groups).items()}
    for name in (base, *(member for members in groups.values() for member in members)):
        if name not in datasets:
            raise ValueError(f"base or groups names {name!r}, which is not ranked. Choose among {datasets}.")
    return base, groups


def _train(cfg: DictConfig) -> dict[str, pd.DataFrame]:
    """Criterion → data sets × models."""
    pairs = pd.MultiIndex.from_product([plain(cfg.datasets), plain(cfg.models)], names=rankings.COLUMNS[:2])
    if pairs.has_duplicates:
        raise ValueError(f"{pairs[pairs.duplicated()][0]} comes twice. Name each data set and each model once.")
    configs = [
        configuration(cfg, {"data": _option(cfg, "data", dataset), "model": _option(cfg, "model", model)})
        for dataset, model in pairs
    ]
    records = sweep(configs, Path(cfg.records))
    if capped := [pair for pair, record in zip(pairs, records) if record.epochs == record.max_epochs]:
        print(f"These reached training.epochs, and might have stopped later: {capped}")
    table = pd.DataFrame([rankings.criteria(record) for record in records], pairs, dtype=float)
    return {name: column.unstack(sort=False) for name, column in table.items()}


def _option(cfg: DictConfig, group: str, name: str) -> Any:
    """The entry of `cfg.named`, or else the config group's option of that name."""
    return OmegaConf.to_container(cfg.named[name] if name in cfg.named else compose(f"{group}/{name}")[group])


def _by_criterion(rows: dict[tuple[str, str], Any]) -> pd.DataFrame:
    return pd.DataFrame(rows).T.rename_axis(["criterion", "distance"])
