"""The real MLflow and offline W&B, and loggers that fail."""

from pathlib import Path

import pandas as pd
import pytest
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from lightning_pastacc import Gate, PastAccuracyMonitor
from tests.kit import Model, blobs, fit, mislabelled

PAST = blobs(500)


class Logging(Model):
    def training_step(self, batch):
        self.log("loss", loss := super().training_step(batch))
        return loss


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mlflows_file_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monitor = PastAccuracyMonitor(PAST, every_n_train_steps=2)
    for _ in range(2):
        logger = MLFlowLogger(save_dir="mlruns", tracking_uri=None)
        fit(Model(), monitor, logger=logger)
        logged = logger.experiment.get_run(logger.run_id).data.metrics
        actual = monitor.report.actual
        assert logged["pastacc/actual_delta"] == actual.delta
        assert logged["pastacc/actual_delta_by_class/class_2"] == actual.per_class[2].delta
        (details,) = Path("mlruns").glob(f"*/{logger.run_id}/pastacc_details.csv")
        assert set(pd.read_csv(details)["update"]) == {monitor.report.update}
    assert len(logger.experiment.search_runs([logger.experiment_id])) == 2


def test_offline_wandb(monkeypatch):
    for name, value in {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monitor = PastAccuracyMonitor(PAST, every_n_train_steps=2)
    for _ in range(2):
        logger = WandbLogger(save_dir=".", offline=True)
        run = logger.experiment
        rows = []
        monkeypatch.setattr(run, "log", lambda row, rows=rows, log=run.log: rows.append(row) or log(row))
        try:
            fit(Logging(), monitor, logger=logger, log_every_n_steps=1)
            assert run.summary["pastacc/actual_delta"] == monitor.report.actual.delta
        finally:
            run.finish()
        table = pd.DataFrame(rows)
        assert list(table["trainer/global_step"].dropna()) == [0, 1, 2, 3]
        assert set(table["pastacc/update"].dropna()) == {monitor.report.update}
        assert list(table["pastacc/live_step"].dropna() - 4 * (monitor.report.update - 1)) == [2, 4]
    wandb.teardown()
    assert [set(pd.read_csv(file)["update"]) for file in Path().rglob("pastacc_details.csv")] in (
        [{1}, {2}],
        [{2}, {1}],
    )


@pytest.mark.parametrize("failing", ["log_metrics", "log_dir"])
def test_one_loggers_failure_affects_nothing_else(failing):
    class Broken(CSVLogger):
        armed = False

        def __getattribute__(self, name):
            if name == failing and Broken.armed:
                raise ConnectionError("the server is down")
            return super().__getattribute__(name)

        def finalize(self, status):
            pass

    def arm(_):
        Broken.armed = True

    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.01), on_estimate=arm)
    loggers = [Broken("broken"), CSVLogger("sound", "", "")]
    with pytest.warns(UserWarning) as caught:
        fit(Model(), monitor, ModelCheckpoint("c"), data=mislabelled(PAST), logger=loggers, enable_checkpointing=True)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Broken failed with ConnectionError" in messages
    assert "Update 1 was rejected" in messages
    assert pd.read_csv("sound/metrics.csv")["pastacc/verdict"].min() == -1
    assert Path("sound/pastacc_details.csv").exists()
