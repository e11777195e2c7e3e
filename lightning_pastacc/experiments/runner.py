"""The incremental experiment: train on Dataset 0, then update again and again while the past grows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from omegaconf import DictConfig
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_pastacc import Change, PastAccuracyMonitor, Probe, Report
from lightning_pastacc.core.methods.choices import method_of
from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.experiments.data import as_data
from lightning_pastacc.experiments.episodes import episodes
from lightning_pastacc.experiments.models import build_network
from lightning_pastacc.experiments.scores import WARM_UP, in_sample, no_change, score
from lightning_pastacc.experiments.subsample import subsample
from lightning_pastacc.experiments.training import NewData, Training
from lightning_pastacc.reporting.runs import Run

SUBSAMPLE_DRAWS = 20


class Redraws(Callback):
    """Asks a probe for further estimates of each update, before its full pass, so that coverage can be judged."""

    def __init__(self, extra: int) -> None:
        self.extra = extra
        self.monitor: PastAccuracyMonitor | None = None
        self.estimates: dict[int, list[Any]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.module = pl_module

    def __call__(self, report: Report) -> None:
        assert self.monitor is not None
        self.estimates[report.update] = [self.monitor.estimate(self.module).estimated for _ in range(self.extra)]


def run(cfg: DictConfig, folder: Path, title: str) -> Run:
    seed_everything(cfg.seed, verbose=False)
    data = as_data(instantiate(cfg.data, _convert_="all"))
    first, *later = episodes(data, cfg.updates, cfg.past, cfg.drift and instantiate(cfg.drift))
    training = Training(cfg, build_network(instantiate(cfg.model, _partial_=True, _convert_="all"), data), folder)
    redraws = Redraws(cfg.draws - 1)
    monitors = _monitors(cfg, {"dataset 0": DataLoader(first.test, cfg.test_batch_size)}, redraws)
    main = next(iter(monitors.values()))
    training.fit(first.train, **cfg.initial)

    new_data, test_seconds, paper = {}, {}, dict[str, Any](r2_by_update={})
    for number, episode in enumerate(tqdm(later, title, unit="update", leave=False, disable=None), 1):
        for settings in (cfg.fine_tune, *cfg.retry):
            update = len(main.history) + 1
            callbacks = [NewData(episode.test, update, cfg.test_batch_size), redraws, *monitors.values()]
            trainer = training.fit(
                episode.train, **{**cfg.fine_tune, **settings}, callbacks=callbacks, name=f"update_{update}"
            )
            new_data[update] = [
                float(trainer.callback_metrics[f"new_data/accuracy_{when}"]) for when in ("before", "after")
            ]
            if not main.history[-1].rolled_back:
                break
        if "gradsum" in monitors and (regression := monitors["gradsum"].regression):
            paper |= _as_the_paper_scores(regression, monitors["gradsum"].history[-1], paper["r2_by_update"])
        if number == len(later) or (cfg.time_test_every and number % cfg.time_test_every == 0):
            test_seconds[update] = training.time_test([part.test for part in (first, *later[: number - 1])])
        for monitor in monitors.values():
            monitor.add_past(DataLoader(episode.test, cfg.test_batch_size), f"dataset {number}")

    histories = {name: monitor.history for name, monitor in monitors.items()}
    scores = _scores(histories, redraws.estimates, cfg.budget, cfg.seed)
    return Run(title, histories, data.class_names, new_data, test_seconds, scores, paper if "r2" in paper else {})


def _monitors(cfg: DictConfig, past: dict[str, Any], redraws: Redraws) -> dict[str, PastAccuracyMonitor]:
    """By method, the chosen one first."""
    chosen, gate = instantiate(cfg.method), cfg.gate and instantiate(cfg.gate)
    rivals = [Probe(cfg.budget) if name == "probe" else method_of(name) for name in cfg.rivals if name != chosen.name]
    if gate and rivals:
        raise ValueError("A gate always probes, so rivals cannot be scored beside it. Use rivals=[] or gate=none.")
    if cfg.draws > 1 and "spawn" in str(cfg.strategy.strategy):
        raise ValueError("Further draws would stay in the spawned workers. Use draws=1, or another strategy.")
    if cfg.retry and not (gate and gate.rollback):
        raise ValueError("A retry starts from the rolled-back weights. Add gate=rollback.")
    own = {name: cfg[name] for name in ("verify_every", "every_n_train_steps", "dirpath")} | {"gate": gate}
    monitors = {chosen.name: PastAccuracyMonitor(past, method=chosen, seed=cfg.seed, **own)}
    monitors |= {m.name: PastAccuracyMonitor(past, method=m, seed=cfg.seed, name=m.name) for m in rivals}
    if monitors[chosen.name].history:
        raise ValueError(f"{cfg.dirpath} holds the updates of another run. Give each run a dirpath of its own.")
    if "probe" in monitors and redraws.extra:
        redraws.monitor, monitors["probe"].on_estimate = monitors["probe"], redraws
    return monitors


def _as_the_paper_scores(regression: Regression, latest: Report, r2_by_update: dict[int, float]) -> dict[str, Any]:
    """The regression that forecast the latest update, so without that update's own point."""
    x, y = regression.x, regression.y
    if len(x) < 3 or latest.actual is None:
        return {}
    by_class = in_sample(Regression.trimmed(x[:-1], y[:-1]))
    share = np.zeros((x.shape[1], 1))
    for label, part in latest.actual.per_class.items():
        share[label] = part.size / latest.actual.size
    pooled = in_sample(Regression.trimmed(x[:-1] @ share, y[:-1] @ share))
    mean = {latest.update: float(np.mean(list(by_class.values())))} if by_class else {}
    return {
        "r2": by_class,
        "pooled_r2": pooled.get(0),
        "r2_by_update": r2_by_update | mean,
        "x": x.tolist(),
        "y": y.tolist(),
    }


def _scores(
    histories: dict[str, list[Report]], redrawn: dict[int, list[Change]], budget: int, seed: int
) -> dict[str, dict[str, float]]:
    reports = next(iter(histories.values()))
    start = WARM_UP if len(reports) >= WARM_UP + 10 else 0
    actuals = [report.actual for report in reports[start:] if report.actual]
    rng = np.random.default_rng(seed)

    def pairs(name: str) -> Iterator[tuple[Change, Change]]:
        for report in histories[name][start:]:
            if report.estimated and report.actual:
                more = redrawn.get(report.update, []) if name == "probe" else []
                yield from ((estimated, report.actual) for estimated in (report.estimated, *more))

    scores = {name: score(list(pairs(name))) for name in histories}
    scores["subsample"] = score([(subsample(a, budget, rng), a) for a in actuals for _ in range(SUBSAMPLE_DRAWS)])
    unchanged = score([(no_change(actual), actual) for actual in actuals])
    scores["no change"] = {name: unchanged[name] for name in ("r2", "rmse") if name in unchanged}
    for name, history in histories.items():
        scores[name]["seconds"] = float(np.median([report.timings["estimate"] for report in history[start:]]))
    return scores
