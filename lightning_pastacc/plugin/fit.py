"""One `Trainer.fit` as one update."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any
from uuid import uuid4

from lightning_pastacc.core.results import Report
from lightning_pastacc.core.session import Session
from lightning_pastacc.core.weights import Weights
from lightning_pastacc.plugin.logs import Logs

FORMAT = 1  # of what we add to checkpoints
MAX_FITS = 1000  # how many fits are remembered as ended or not


@contextmanager
def contained(what: str) -> Iterator[list[str]]:
    """Once training has begun, no trouble of ours may end the run. The list gets the message, if there is one."""
    trouble: list[str] = []
    try:
        yield trouble
    except Exception as error:
        trouble.append(f"{what} failed with {type(error).__name__}: {error}")
        warnings.warn(f"PastAccuracyMonitor: {trouble[0]} The trained weights are intact.", stacklevel=3)


class Fit:
    def __init__(
        self, session: Session, trainer: Any, logs: Logs, verify_every: int, saved: dict[str, Any] | None
    ) -> None:
        """`saved` is what `checkpoint` put in the checkpoint that this fit starts from."""
        self.session, self.trainer, self.logs, self.verify_every = session, trainer, logs, verify_every
        clock, state, start = perf_counter(), session.state, session.snapshot()
        self.token = session.backend.ranks.broadcast(uuid4().hex)
        self.step_offset, self.looked_at = state.steps - trainer.global_step, trainer.global_step
        if saved:
            if saved["format"] > FORMAT:
                raise ValueError("This checkpoint is from a newer release of lightning_pastacc. Upgrade it.")
            ended = state.fits.get(saved["token"], saved["ended"])
            self.step_offset = max(self.step_offset, saved["step_offset"])
            joined = {name: at for name, at in saved["joined"].items() if name in session.past.sizes}
            session.ledger.stage(updates=max(state.updates, saved["updates"] + ended), joined=state.joined or joined)
            if not ended:
                start, self.token = Weights(start.tensors | saved["start"]), saved["token"]
        session.check_shapes(start)
        self._mark(ended=False)
        session.begin(start, keep_older=verify_every != 1 and session.method.budget is not None)
        self.prepare_seconds = perf_counter() - clock

    def _mark(self, ended: bool) -> None:
        recent = list(self.session.state.fits.items())[-MAX_FITS:]
        self.session.ledger.stage(fits=dict(recent) | {self.token: ended})

    def checkpoint(self) -> dict[str, Any]:
        """What a resumed fit needs: above all, the starting value of each tensor that has moved."""
        start, state = self.session.upkeep.start, self.session.state
        moved = start.changed_from(self.session.snapshot())
        return {
            "format": FORMAT,
            "token": self.token,
            "ended": self._at_end(),
            "start": {name: start.tensors[name] for name in moved},
            "updates": state.updates,
            "step_offset": self.step_offset,
            "joined": state.joined,
        }

    def _at_end(self) -> bool:
        """Checkpoints are written before `on_train_end`, so the last one must be told by the Trainer's progress."""
        trainer = self.trainer
        epochs = trainer.current_epoch + trainer.is_last_batch
        may_stop = epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        return bool(out_of_steps or 0 <= trainer.max_epochs <= epochs or (trainer.should_stop and may_stop))

    def look(self, to_loggers: bool) -> None:
        """An estimate during training, once for each step's weights."""
        if self.looked_at != self.trainer.global_step:
            self.looked_at = self.trainer.global_step
            with contained("The estimate during training"):
                report = self.session.estimate(self.session.snapshot(), perf_counter(), live=True)
                self.logs.live(report, self.step_offset + self.looked_at, to_loggers)

    def finish(self, announce: Callable[[Report], None]) -> Report:
        session, clock = self.session, perf_counter()
        weights = session.snapshot()
        with contained("The estimate") as trouble:
            session.check_shapes(weights)
            report = session.estimate(weights, clock)
        if trouble:
            report = replace(session.blank(weights), verdict="undecided" if session.gate else None, reason=trouble[0])
        report = replace(report, timings={"prepare": self.prepare_seconds, "estimate": perf_counter() - clock})
        with contained("Logging"):
            self.logs.estimate(report)
        with contained("on_estimate"):
            announce(report)

        self._mark(ended=True)
        session.ledger.stage(steps=self.step_offset + self.trainer.global_step)
        if session.state.updates < report.update:  # on_estimate may have verified it
            self._conclude(report, weights)
        return session.state.history[-1]

    def _conclude(self, report: Report, weights: Weights) -> None:
        """Record the update, and run the full pass if it is due. A rollback waits for an exact result that follows."""
        session, every = self.session, self.verify_every
        due = every > 0 and report.update // every > session.state.based_at // every
        exact = due and session.upkeep.start.same_as(session.upkeep.base.weights)
        with contained("Storing the update"):
            session.record(report, weights, roll_back=not exact)
        if exact or (due and report.verdict != "reject"):
            with contained("The full pass") as trouble:
                session.check_shapes(weights)
                session.verify(weights)
            if trouble and not session.state.history[-1].actual:
                with contained("Storing the update"):  # no exact result will come, so the estimate's verdict stands
                    session.record(replace(report, reason=trouble[0]), weights, roll_back=True)
