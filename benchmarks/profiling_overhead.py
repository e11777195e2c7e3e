"""What WeightProfiler adds to an epoch of the CNN, and its cost on a layer of 100 million weights.

python benchmarks/profiling_overhead.py [DATA_ROOT]

Both times come from one fit, so other load on the machine hardly moves their ratio.
"""

import sys
from tempfile import TemporaryDirectory
from time import perf_counter

from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from lightning_pastacc.experiments.cli import quiet_lightning
from lightning_pastacc.experiments.data import take, torchvision_images
from lightning_pastacc.experiments.models import build_network, cnn
from lightning_pastacc.profiling import WeightProfiler, weight_statistics
from lightning_pastacc.profiling.training import ScoredClassifier

EPOCHS = 3


class TimedProfiler(WeightProfiler):
    seconds = 0.0

    def _timed(self, hook, *arguments):
        start = perf_counter()
        hook(*arguments)
        self.seconds += perf_counter() - start

    def on_train_start(self, *arguments):
        self._timed(super().on_train_start, *arguments)

    def on_train_epoch_end(self, *arguments):
        self._timed(super().on_train_epoch_end, *arguments)

    def on_train_end(self, *arguments):
        self._timed(super().on_train_end, *arguments)


def main(root="data"):
    quiet_lightning()
    seed_everything(0)
    data = torchvision_images("FashionMNIST", root, 28)
    for samples in (60_000, 3_000):
        with TemporaryDirectory() as folder:
            profiler = TimedProfiler(folder)
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            trainer = Trainer(max_epochs=EPOCHS, callbacks=[profiler], enable_model_summary=False, **quiet)
            parts = take(data.train, slice(samples)), take(data.test, slice(samples // 6))
            start = perf_counter()
            trainer.fit(ScoredClassifier(build_network(cnn, data)), *(DataLoader(part, 128) for part in parts))
            epoch, added = (perf_counter() - start - profiler.seconds) / EPOCHS, profiler.seconds / EPOCHS
        print(f"{samples} samples: {1000 * added:.1f} ms on an epoch of {epoch:.2f} s, or {added / epoch:.2%}")

    layer, start = nn.Linear(10_000, 10_000), perf_counter()
    weight_statistics(layer)
    print(f"100 million weights: {perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
