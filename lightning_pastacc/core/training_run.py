"""One fit as one update, for any training framework."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any
from uuid import uuid4

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.session import Session

FORMAT = 2  # of what we add to checkpoints; format 1 has no "added"
MAX_FITS = 1000  # how many fits are remembered as ended or not
REFINING = 0.2  # over the root of `verify_every`, the share of the past that each update reads in all


@contextmanager
def contained(what: str) -> Iterator[list[str]]:
    """Turn an error into a warning, since no trouble of ours may end training. The list gets the message."""
    trouble: list[str] = []
    try:
        yield trouble
    except Exception as error:
        trouble.append(f"{what} failed with {type(error).__name__}: {error}")
        warnings.warn(f"PastAccuracyMonitor: {trouble[0]} The trained weights are intact.", stacklevel=3)


class TrainingRun:
    """Make it when training starts, and call `finish` when it ends.

    `step` is always the framework's count of optimiser steps. `saved` is what `checkpoint` gave for the checkpoint
    that this fit starts from. `start` is the weights that evaluation runs, if they are not the model's own.
    """

    def __init__(
        self,
        session: Session,
        verify_every: int,
        step: int,
        saved: Mapping[str, Any] | None,
        start: Weights | None = None,
    ) -> None:
        clock = perf_counter()
        self.session = session
        self.verify_every = verify_every
        self._paired = verify_every != 1 and session.process.method.probes
        self.token = session.model.ranks.broadcast(uuid4().hex)
        self.step_offset = session.state.steps - step  # from the framework's count to ours, over all fits
        own = session.snapshot()
        self.start = start or own
        self._saw_start = start is not None or saved is not None
        self._deployed = session.state.deployed_weights(bool(session.gate))
        interrupted = saved is not None and self._resume(saved)
        self._mark(ended=False)
        if not (interrupted and self._origin_stands()):
            session.begin(self.start, self._paired)
        self.start = session.state.versions[session.origin.start].weights or self.start  # held once, not twice
        self.prepare_seconds = perf_counter() - clock

    def _resume(self, saved: Mapping[str, Any]) -> bool:
        """Carry on from a checkpoint. Returns whether its update was interrupted, so that this fit continues it."""
        if saved["format"] > FORMAT:
            raise ValueError("This checkpoint is from a newer release of lightning_pastacc. Upgrade it.")
        state = self.session.state
        ended = state.fits.get(saved["token"], saved["ended"])
        joined = {name: at for name, at in saved["joined"].items() if name in self.session.past.sizes}
        self.session.amend(updates=max(state.updates, saved["updates"] + ended), joined=state.joined or joined)
        self.step_offset = max(self.step_offset, saved["step_offset"])
        if not ended:
            kept = {name: tensor for name, tensor in self.start.tensors.items() if name not in saved.get("added", ())}
            self.start = Weights(kept | saved["start"])
            self.token = saved["token"]
        return not ended

    def _origin_stands(self) -> bool:
        """Whether the interrupted fit has changed its layers, so that only stored results can stand for its start."""
        session = self.session
        if session.model.fits(self.start):
            return False
        origin = session.state.history.origin
        if origin is None or session.state.versions[origin.start].fingerprint != self.start.fingerprint:
            raise ValueError(
                "The model's layers changed during the fit that this checkpoint is from, and no results are stored "
                "for its start. Call prepare on the model that the fit started from, and then resume."
            )
        return True

    def _mark(self, ended: bool) -> None:
        recent = list(self.session.state.fits.items())[-MAX_FITS:]
        self.session.amend(fits=dict(recent) | {self.token: ended})

    def checkpoint(self, ended: bool) -> dict[str, Any]:
        """What a resumed fit needs: above all, the starting value of each tensor that has moved."""
        now = self.session.snapshot()
        state = self.session.state
        return {
            "format": FORMAT,
            "token": self.token,
            "ended": ended,
            "start": {name: self.start.tensors[name] for name in self.start.changed_from(now)},
            "added": [name for name in now.tensors if name not in self.start.tensors],
            "updates": state.updates,
            "step_offset": self.step_offset,
            "joined": self.session.unmeasured(now, "").joined,
        }

    def look(self) -> Report:
        """Estimate the change so far, during training."""
        clock = perf_counter()
        return self.session.estimate(Candidate(self.session.snapshot()), clock, during_training=True)

    def finish(
        self,
        step: int,
        listeners: Mapping[str, Callable[[Report], Any]],
        evaluated: Callable[[], Weights | None] = lambda: None,
    ) -> Report:
        """Estimate the update and tell the `listeners`, which have names for their errors. Then conclude it.

        `evaluated` gives the weights that evaluation runs, if they are not the model's own.
        """
        clock = perf_counter()
        session = self.session
        candidate = Candidate(session.snapshot())
        measurable = False
        with contained("The estimate") as trouble:
            if swapped_in := evaluated():
                candidate = Candidate(swapped_in)
                self._count_from_swapped_weights()
            measurable = True
            report = session.estimate(candidate, clock)
        if trouble:
            report = session.unmeasured(candidate.weights, trouble[0])
        report = replace(report, timings={"prepare": self.prepare_seconds, "estimate": perf_counter() - clock})
        for name, listener in listeners.items():
            with contained(name):
                listener(report)

        self._mark(ended=True)
        session.amend(steps=self.step_offset + step)
        if session.state.updates < report.update:  # a listener may have verified it
            session.snapshot()  # or have changed the model
            if not trouble:
                report = self._refined(report, candidate)
            self._conclude(report, candidate, measurable)
        return session.state.reports[-1]

    def _refined(self, report: Report, candidate: Candidate) -> Report:
        """The report from a larger draw, where full passes come only now and then.

        They cost 1 / `verify_every` of a pass an update, and the budget alone is less precise than any subset of
        that size would be.
        """
        session = self.session
        if self.verify_every < 2 or report.final:
            return report
        budget = int(REFINING / math.sqrt(self.verify_every) * len(session.past))
        if budget > 2 * report.samples:
            with contained("Refining the estimate"):
                refined = session.estimate(candidate, perf_counter(), budget=budget)
                timings = {**report.timings, "refine": refined.timings["estimate"]}
                return replace(refined, samples=report.samples + refined.samples, timings=timings)
        return report

    def _count_from_swapped_weights(self) -> None:
        """The model's own weights are never tested. Unless the start's others were seen, count from the deployed."""
        session = self.session
        session.swaps_weights = True
        deployed = self._deployed
        if deployed and not (self._saw_start or deployed.same_as(self.start)) and session.model.fits(deployed):
            session.begin(deployed, self._paired)

    def _conclude(self, report: Report, candidate: Candidate, measurable: bool) -> None:
        """Record the update, and run the full pass if it is due. A rollback waits for an exact result that follows."""
        session = self.session
        state = session.state
        before = state.versions[session.origin.before]
        # A model with new layers is likely to get others again, and then only a full pass can stand for it.
        new_layers = before.weights is not None and candidate.weights.shapes != before.weights.shapes
        due = state.history.due(report.update, self.verify_every) or (self.verify_every > 0 and new_layers)
        due &= measurable
        exact_follows = due and before.evaluation.full
        pass_follows = exact_follows or (due and report.verdict != "reject")
        if pass_follows:
            candidate.carry = None
        elif candidate.evaluation is not None:
            with contained("Sampling the new model"):
                session.sample(candidate)
        with contained("Storing the update"):
            session.record(report, candidate, roll_back=not exact_follows)
        if not pass_follows:
            return
        update = session.state.history.updates[-1]
        with contained("The full pass") as trouble:
            session.verify(candidate, update)
        if trouble and session.state.history.updates[-1] is update:
            with contained("Storing the update"):  # no exact result will come, so the estimate's verdict stands
                session.settle(replace(update, report=update.report.noting(trouble[0])), roll_back=True)
