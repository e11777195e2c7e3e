import json
import math

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc.profiling import WeightProfiler, load_records, weight_statistics


def summary(tensor):
    values = tensor.detach().double().numpy()
    return [values.mean(), values.var(), *np.percentile(values, [0, 25, 50, 75, 100])]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_statistics_equal_numpys(inputs, outputs, dtype):
    layer = nn.Linear(inputs, outputs, dtype=dtype)
    before = layer.weight.clone()
    np.testing.assert_allclose(weight_statistics(layer), [[summary(layer.weight), summary(layer.bias)]], atol=1e-12)
    assert torch.equal(layer.weight, before)


def test_a_layer_beyond_the_limit_of_torch_quantile():
    count = 2**24 + 1
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.arange(count - 1, -1, -1).float())
    expected = [(count - 1) / 2, (count**2 - 1) / 12, *np.linspace(0, count - 1, 5)]
    np.testing.assert_allclose(weight_statistics(layer)[0, 0], expected, rtol=1e-12)


def test_what_cannot_be_measured_is_nan():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2), nn.LazyLinear(2), nn.LSTM(2, 2))
    model[1].weight.data[0, 0] = math.inf
    model[1].bias.data[:] = torch.tensor([3e38, -3e38])
    statistics = weight_statistics(model)
    assert np.isfinite(statistics).all(-1).tolist() == [[True, False], [False, True], [False, False], [True, True]]
    np.testing.assert_allclose(statistics[3, 1], summary(torch.cat([model[3].bias_ih_l0, model[3].bias_hh_l0])))


def module(namespace=pl, lr=0.1):
    class Module(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout(0.2), nn.Linear(8, 2))
            self.hparams["lr"] = lr

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

        def test_step(self, batch):
            self.log("test_acc", 0.125)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr)

    torch.manual_seed(0)
    return Module()


INPUTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()


def fit(model, callbacks, namespace=pl, ckpt_path=None, **arguments):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = namespace.Trainer(
        **{"max_epochs": 3, "accelerator": "cpu", "logger": False, **quiet, **arguments}, callbacks=callbacks
    )
    data = TensorDataset(INPUTS, LABELS)
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data, 32), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_records_a_fit_without_changing_it(tmp_path, namespace):
    alone = module(namespace)
    initial = summary(alone.net[0].weight)
    fit(alone, [], namespace)
    model, profiler = module(namespace), WeightProfiler(tmp_path)
    trainer = fit(model, [profiler], namespace)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)

    (record,) = load_records(tmp_path)
    assert (record.config, record.layers, record.epochs, record.diverged) == ({"lr": 0.1}, ["net.0", "net.2"], 3, False)
    np.testing.assert_allclose(record.statistics[[0, -1], 0, 0], [initial, summary(model.net[0].weight)])
    assert record.final_accuracy == (model.eval().net(INPUTS).argmax(1) == LABELS).float().mean()
    assert record.curve("train_loss")[-1] == trainer.callback_metrics["train_loss"]
    trainer.test(model, DataLoader(TensorDataset(INPUTS, LABELS), 32), verbose=False)
    assert (profiler.record.final_accuracy, profiler.record.final_metric) == (0.125, "test_acc")


def test_a_diverged_run_is_kept_beside_the_fit_before(tmp_path):
    profiler = WeightProfiler(tmp_path)
    for lr in (0.1, 1e30):
        fit(module(lr=lr), [profiler])
    assert {record.config["lr"]: record.diverged for record in load_records(tmp_path)} == {0.1: False, 1e30: True}


def test_a_stale_accuracy_is_not_final(tmp_path):
    profiler = WeightProfiler(tmp_path)
    with pytest.warns(UserWarning, match="no final accuracy"):
        fit(module(), [profiler], check_val_every_n_epoch=2)
    assert np.isnan(profiler.record.curve("val_accuracy")).tolist() == [True, True, False, True]
    assert profiler.record.final_accuracy is None


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_crashed_fit_keeps_its_epochs_and_resumes(tmp_path):
    class Crash(pl.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 2:
                raise RuntimeError("power cut")

    checkpoint, first, second = (
        pl.callbacks.ModelCheckpoint(tmp_path),
        WeightProfiler(tmp_path),
        WeightProfiler(tmp_path),
    )
    with pytest.raises(RuntimeError, match="power cut"):
        fit(module(), [first, checkpoint, Crash()], enable_checkpointing=True)
    later = pl.callbacks.ModelCheckpoint(tmp_path / "later")
    fit(module(), [second, later], ckpt_path=checkpoint.best_model_path, enable_checkpointing=True)
    assert (first.record.epochs, first.record.final_accuracy) == (2, None)
    assert (second.record.epochs, second.record.finished) == (3, True)
    np.testing.assert_array_equal(second.record.statistics[:3], first.record.statistics)


def test_two_ranks_write_one_record(tmp_path):
    from lightning_pastacc.profiling.training import ScoredClassifier

    model = ScoredClassifier(nn.Linear(4, 2))
    fit(model, [WeightProfiler(tmp_path)], strategy="ddp_spawn", devices=2, default_root_dir=tmp_path)
    (record,) = load_records(tmp_path)
    np.testing.assert_allclose(record.statistics[-1, 0, 0], summary(model.network.weight))


def test_sharded_weights_are_refused(tmp_path):
    trainer = pl.Trainer(strategy=pl.strategies.ModelParallelStrategy(), accelerator="cpu", logger=False)
    with pytest.raises(ValueError, match="only a shard"):
        WeightProfiler(tmp_path).setup(trainer, module(), "fit")


def test_a_damaged_or_newer_record_is_named(tmp_path):
    fit(module(), [WeightProfiler(tmp_path)], max_epochs=1)
    (file,) = tmp_path.iterdir()
    good = file.read_bytes()
    for content in (b"", good[:-5], good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"0.1}", b"0.2}")):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            load_records(tmp_path)
    save_file({"other": np.zeros(1)}, file, {"version": "2", "run": json.dumps({})})
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        load_records(tmp_path)
