"""`PastAccuracy`: the engine for a plain `nn.Module`."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from time import perf_counter

from torch import nn

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.ledger import Ledger
from lightning_pastacc.core.methods import Method, method_of
from lightning_pastacc.core.outputs import Predict, default_predict
from lightning_pastacc.core.past import Past, PastData
from lightning_pastacc.core.ranks import Ranks
from lightning_pastacc.core.regression import Regression
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.session import Memo, Session, Settings


class PastAccuracy:
    """Tells what an update did to accuracy on all the past test data. docs/api.md describes the arguments.

    >>> engine = PastAccuracy(past_test_set)
    >>> engine.prepare(model)  # one full pass, ahead of time
    >>> fine_tune(model)
    >>> engine.estimate(model)  # a few thousand forward passes, however large the past
    >>> engine.verify(model)  # the exact result, and the next baseline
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
        self.settings = Settings(method_of(method), predict or default_predict, gate, seed)
        self.past = Past({}).add(past)
        self.ledger, self.memo = Ledger(dirpath), Memo()
        self.latest: Report | None = None
        self._require_past()

    @property
    def history(self) -> list[Report]:
        return list(self.ledger.current().history)

    @property
    def report(self) -> Report | None:
        """The report that was made last, by an estimate or an update."""
        return self.latest or next(reversed(self.history), None)

    @property
    def regression(self) -> Regression | None:
        """What a weights-only method has learnt from the earlier updates."""
        trail = self.ledger.current().trails.get(self.settings.method.name)
        return trail.regression if trail else None

    def add_past(self, data: PastData, name: str | None = None) -> None:
        """The next update, estimate or `prepare` measures it, at the cost of its own size."""
        self.past = self.past.add(data, name)

    def remove_past(self, name: str) -> None:
        """Retire a data set, whether it was given today or is only stored. Its reports stay."""
        with self.ledger.writing(Ranks()):
            state = self.ledger.state
            if name not in self.past.sizes and name not in state.joined:
                raise KeyError(f"The past has no data set {name!r}. It has {list(self.past.sizes | state.joined)}.")
            joined = {key: accuracy for key, accuracy in state.joined.items() if key != name}
            self.ledger.stage(baseline=state.baseline and state.baseline.without(name), joined=joined)
            self.ledger.commit(Ranks())
            self.past, self.memo = self.past.without(name), Memo()

    def prepare(self, model: nn.Module | Backend) -> None:
        """Make the model the baseline. With a gate it counts as adopted too, unless the gate has rejected it."""
        with self.open(model) as session:
            session.begin(session.snapshot(), adopt=True)

    def estimate(self, model: nn.Module | Backend) -> Report:
        """Estimate the change from the baseline. It records nothing, so it can be repeated, on any candidate."""
        clock = perf_counter()
        with self.open(model) as session:
            weights = session.snapshot()
            session.check_shapes(weights)
            if not session.upkeep.current:
                session.catch_up()
            report, made_by = session.estimate(weights, clock), session.state.unverified(weights)
            self.latest = replace(report, update=made_by.update) if made_by else report
            return self.latest

    def verify(self, model: nn.Module | Backend) -> Report:
        """Measure the change exactly, record it, and make the model the next baseline unless the gate rejects it."""
        with self.open(model) as session:
            weights = session.snapshot()
            session.check_shapes(weights)
            session.catch_up()
            self.latest = session.verify(weights)
            return self.latest

    @contextmanager
    def open(self, model: nn.Module | Backend) -> Iterator[Session]:
        """The callback's way in: it holds one session from the start of a fit to its end."""
        backend = model if isinstance(model, Backend) else Backend(model)
        self._require_past()
        with self.ledger.writing(backend.ranks):
            if omitted := [name for name in self.ledger.state.joined if name not in self.past.sizes]:
                raise ValueError(
                    f"The stored past has the data sets {omitted}, which were not given. Pass them again, "
                    f"or retire each with remove_past({omitted[0]!r})."
                )
            session = Session(self.settings, self.past, self.ledger, self.memo, backend)
            with closing(session.measurer.reader.loader):
                yield session

    def _require_past(self) -> None:
        if not len(self.past):
            raise ValueError("The past is empty. Give it at least one data set of test samples.")
