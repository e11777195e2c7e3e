"""`pastacc-profile`: train a grid, score forecasts on it, and rank new candidates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from omegaconf import DictConfig, OmegaConf

from lightning_pastacc.profiling.features import last_accuracy, varying_settings
from lightning_pastacc.profiling.forecasts import forecast
from lightning_pastacc.profiling.records import Record
from lightning_pastacc.profiling.scoring import cross_forecasts, score
from lightning_pastacc.profiling.selection import Round, cost, plan, play, replay
from lightning_pastacc.profiling.sweep import expand, plain, sweep
from lightning_pastacc.reporting.profiles import forecasts_figure, save_table, show


def run(cfg: DictConfig, folder: Path) -> None:
    configs = expand(cfg, cfg.grid)
    candidates = expand(cfg, OmegaConf.merge(plain(cfg.grid), plain(cfg.candidates))) if cfg.candidates else []
    if {config["training"]["epochs"] for config in configs + candidates} != {cfg.training.epochs}:
        raise ValueError("Every run must have the same training.epochs. Remove it from grid and candidates.")
    rounds = plan(len(candidates) or len(configs), cfg.training.epochs, cfg.budget)
    records = sweep(configs, Path(cfg.records))
    finals = varying_settings(records).assign(final_accuracy=[record.final_accuracy for record in records])
    save_table(finals.rename_axis("run"), folder / "sweep.csv")
    title = f"The sweep: {len(records)} runs, {sum(record.epochs for record in records)} epochs. Its best"
    show(title, finals.nlargest(3, "final_accuracy").rename_axis("run"))
    if candidates:
        _rank_candidates(cfg, records, candidates, rounds, folder)
    else:
        _score_forecasts(cfg, records, folder)


def _score_forecasts(cfg: DictConfig, records: Sequence[Record], folder: Path) -> None:
    forecasts = cross_forecasts(records, plain(cfg.percents), cfg.folds, cfg.confidence)
    scores, picks = score(forecasts), replay(records, cfg.budget)
    save_table(scores, folder / "scores.csv")
    save_table(picks, folder / "picks.csv")
    forecasts_figure(forecasts, scores).savefig(folder / "forecasts.png", dpi=110)
    for column, title in (("relative_rmse", "Relative RMSE"), ("kendall_tau", "Kendall's tau")):
        table = scores[column].droplevel("epoch").unstack(sort=False)
        show(f"{title} on unseen configurations, by percent of training", table)
    show(f"The forecast's {cfg.confidence:.0%} intervals", scores.loc["forecast", ["coverage", "width"]])
    show("Picks among unseen quarters of the sweep; regret in points", picks)


def _rank_candidates(
    cfg: DictConfig, records: Sequence[Record], configs: list[dict[str, Any]], rounds: list[Round], folder: Path
) -> None:
    seen: dict[int, Record] = {}
    rows: dict[int, dict[str, float]] = {}

    def judge(chosen: np.ndarray, epochs: int) -> np.ndarray:
        brief = [{**configs[i], "training": {**configs[i]["training"], "epochs": epochs}} for i in chosen]
        trained = sweep(brief, Path(cfg.records) / "brief")
        runs = [replace(run, config=configs[i], max_epochs=cfg.training.epochs) for i, run in zip(chosen, trained)]
        result = forecast(records, runs, epochs, cfg.confidence)
        columns = {"epochs": epochs, "validation": last_accuracy(runs, epochs), "forecast": result.accuracy}
        rows.update(pd.DataFrame({**columns, "low": result.low, "high": result.high}, chosen).to_dict("index"))
        seen.update(zip(chosen, runs))
        return result.accuracy

    order = play(rounds, judge)
    table = varying_settings([seen[i] for i in order]).join(pd.DataFrame([rows[i] for i in order]))
    table.index = pd.RangeIndex(1, len(table) + 1, name="rank")
    if cfg.check:
        table["final"] = [run.final_accuracy for run in sweep([configs[i] for i in order], Path(cfg.records))]
    save_table(table, folder / "candidates.csv")
    show(f"Candidates, for {cost(rounds)} of their {len(configs) * cfg.training.epochs} epochs", table)
    by_validation = table["validation"].iloc[: rounds[-1][0]].idxmax()
    print(f"\nThe pick is rank 1. In the last round, the best validation accuracy is that of rank {by_validation}.")
