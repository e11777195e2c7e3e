"""One `Trainer.fit` as one update."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any
from uuid import uuid4

from lightning_pastacc.core.methods import Probe
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.session import Session
from lightning_pastacc.core.weights import Weights
from lightning_pastacc.plugin.logs import Logs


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
            ended = state.fits.get(saved["token"], saved["ended"])
            self.step_offset = max(self.step_offset, saved["step_offset"])
            joined = {name: at for name, at in saved["joined"].items() if name in session.past.sizes}
            session.stage(updates=max(state.updates, saved["updates"] + ended), joined=state.joined or joined)
            if not ended:
                start, self.token = Weights(start.tensors | saved["start"]), saved["token"]
        session.check_shapes(start)
        session.stage(fits=state.fits | {self.token: False})
        session.begin(start, keep_older=verify_every != 1 and isinstance(session.method, Probe))
        self.prepare_seconds = perf_counter() - clock

    def checkpoint(self) -> dict[str, Any]:
        """What a resumed fit needs: above all, the starting value of each tensor that has moved."""
        start, state = self.session.start, self.session.state
        moved = start.changed_from(self.session.snapshot())
        return {
            "format": 1,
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
                report = self.session.estimate(self.session.snapshot(), live=True)
                self.logs.live(report, self.step_offset + self.looked_at, to_loggers)

    def finish(self, announce: Callable[[Report], None]) -> Report:
        session, clock = self.session, perf_counter()
        weights = session.snapshot()
        with contained("The estimate") as trouble:
            report = session.estimate(weights)
        if trouble:
            report = replace(session.blank(weights), verdict="undecided" if session.gate else None, reason=trouble[0])
        report = replace(report, timings={"prepare": self.prepare_seconds, "estimate": perf_counter() - clock})
        with contained("Logging"):
            self.logs.estimate(report)
        with contained("on_estimate"):
            announce(report)

        every, state = self.verify_every, session.state
        due = every > 0 and report.update // every > state.based_at // every
        exact = due and session.start.same_as(session.base.weights)
        with contained("Storing the update"):
            session.stage(fits=state.fits | {self.token: True}, steps=self.step_offset + self.trainer.global_step)
            session.record(report, weights, decide=not exact)
        if exact or (due and report.verdict != "reject"):
            with contained("The full pass") as trouble:
                session.verify(weights)
            if trouble and exact and not session.state.history[-1].actual:
                with contained("Storing the update"):  # no exact result will come, so the estimate's verdict stands
                    session.record(replace(report, reason=trouble[0]), weights, decide=True)
        return session.state.history[-1]
