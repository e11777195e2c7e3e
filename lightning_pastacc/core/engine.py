"""`PastAccuracy`: the engine, for any model outside a Trainer."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.data.past import Past, PastData
from lightning_pastacc.core.data.workers import Workers
from lightning_pastacc.core.evaluation.predict import Predict, default_predict
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.history.ledger import Ledger
from lightning_pastacc.core.methods.choices import method_of
from lightning_pastacc.core.methods.method import Method
from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.module import model_of
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.process import Process
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.session import Session

type AnyModel = Callable[..., Any] | Model


class PastAccuracy:
    """Tells what an update did to accuracy on all the past test data.

    A model is an `nn.Module` of any shape, or any callable that returns logits. Two models that are compared need
    have nothing in common.

    Args:
        past: The test data: a map-style Dataset, a DataLoader, or a mapping of names to either.
        method: "probe", "boundary" or "gradsum", or an instance such as `Probe(budget=500)`.
        predict: `predict(model, batch)`, which returns (logits, targets). The default reads `(x, y, ...)` batches,
            and dict batches with `labels` or `label`.
        gate: The limits by which an update is adopted or rejected.
        dirpath: A folder in which results, history and the adopted weights last. By default they stay in memory.
        seed: What the draws derive from. The global generators are not touched.

    Example:
        >>> import torch
        >>> x = torch.randn(5000, 3, generator=torch.Generator().manual_seed(0))
        >>> engine = PastAccuracy(torch.utils.data.TensorDataset(x, x.argmax(1)), gate=Gate(max_drop=0.01))
        >>> engine.prepare(torch.nn.Identity())  # one full pass, ahead of time
        >>> engine.estimate(lambda x: x.round()).verdict  # 2,000 forward passes, however large the past
        'reject'
        >>> engine.verify(lambda x: 2 * x).summary  # the exact result
        'actual +0.00 points, adopt'
    """

    def __init__(
        self,
        past: PastData,
        *,
        method: str | Method = "probe",
        predict: Predict | None = None,
        gate: Gate | None = None,
        dirpath: str | os.PathLike | None = None,
        seed: int = 0,
    ) -> None:
        if not (gate is None or isinstance(gate, Gate)):
            raise TypeError(f"gate must be a Gate, such as Gate(max_drop=0.01), not {gate!r}.")
        if not (isinstance(seed, int) and seed >= 0):
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        self.process = Process(method_of(method), predict or default_predict, gate, seed)
        self.past = Past({}).add(past)
        self.ledger = Ledger(dirpath)
        self.latest: Report | None = None
        self._require_past()

    @property
    def history(self) -> list[Report]:
        """One report for each update."""
        return self.ledger.current().reports

    @property
    def report(self) -> Report | None:
        """The report that was made last, by an estimate or an update."""
        return self.latest or next(reversed(self.history), None)

    @property
    def regression(self) -> Regression | None:
        """What a weights-only method has learnt from the earlier updates."""
        calibration = self.ledger.current().calibrations.get(self.process.method.name)
        return calibration.regression if calibration else None

    def add_past(self, data: PastData, name: str | None = None) -> None:
        """Add a data set. The next update, estimate or `prepare` measures it, at the cost of its own size."""
        self.past = self.past.refreshed().add(data, name)

    def remove_past(self, name: str) -> None:
        """Retire a data set, whether it was given today or is only stored. Its reports stay."""
        with self.ledger.writing(Ranks()):
            state = self.ledger.state
            names = list(dict.fromkeys([*self.past.sizes, *state.datasets]))
            if name not in names:
                raise KeyError(f"The past has no data set {name!r}. It has {names}.")
            self.ledger.commit(state.without(name), Ranks())
            self.past = self.past.without(name)

    def prepare(self, model: AnyModel, *, adopt: bool = False) -> None:
        """Evaluate a model unless its results are stored, and count the next changes from it.

        Under a gate, the first model is adopted. A later one is adopted only by a verdict, or if `adopt` is true.
        """
        with self.open(model) as session:
            session.prepare(session.snapshot(), adopt)
        self.latest = None

    def estimate(self, model: AnyModel) -> Report:
        """Estimate the change to a model. It records and adopts nothing, so it can be repeated, on any candidate."""
        clock = perf_counter()
        with self.open(model, keep_workers=True) as session:
            report = session.estimate(Candidate(session.snapshot()), clock, ready=False)
            for update in session.state.history.pending:
                if update.report.weights_after == report.weights_after:
                    report = replace(report, update=update.report.update)
        self.latest = report
        return report

    def verify(self, model: AnyModel) -> Report:
        """Measure the change exactly, and record it. Unless the gate rejects the model, changes now count from it."""
        self.latest = None
        with self.open(model) as session:
            self.latest = session.verify(Candidate(session.snapshot()))
        return self.latest

    @contextmanager
    def open(self, model: AnyModel, keep_workers: bool = False) -> Iterator[Session]:
        """Lock the folder, and work on one model. A callback holds this from the start of a fit to its end.

        Persistent workers are started anew, so that they see today's data, unless it may `keep_workers`.
        """
        live = model_of(model)
        self.past = self.past.refreshed()
        self._require_past()
        if not keep_workers:
            Workers.of(self.past).close()
        with self.ledger.writing(live.ranks):
            if omitted := [name for name in self.ledger.state.datasets if name not in self.past.sizes]:
                raise ValueError(
                    f"The stored past has the data sets {omitted}, which were not given. Pass them again, "
                    f"or retire each with remove_past({omitted[0]!r})."
                )
            with (
                live.placed(self.ledger.state.placement),
                closing(Session(self.process, self.past, self.ledger, live)) as session,
            ):
                yield session

    def _require_past(self) -> None:
        if not len(self.past):
            raise ValueError("The past is empty. Give it at least one data set of test samples.")
