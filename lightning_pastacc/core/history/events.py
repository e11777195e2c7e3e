"""The events so far, and what follows from them. Models are only ids here."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lightning_pastacc.core.results import Report

MAX_PENDING = 8  # how many of the latest updates a later full pass can still complete


@dataclass(frozen=True)
class Prepared:
    """`prepare` was called on a model."""

    model: str
    adopts: bool = False


@dataclass(frozen=True)
class Started:
    """A fit began from `start`. Its change counts from `before`: the same, or the model that it was rebuilt from."""

    start: str
    before: str
    adopts: bool = False  # the first fit under a gate adopts `before`


@dataclass(frozen=True)
class Updated:
    """The model `after` was measured and judged. A later full pass replaces the event with a `verified` one."""

    start: str
    before: str
    after: str
    report: Report
    verified: bool = False

    @property
    def rejected(self) -> bool:
        return self.report.verdict == "reject"


type Event = Prepared | Started | Updated


class Origin(NamedTuple):
    """Where the next update begins, as in `Started`."""

    start: str
    before: str


@dataclass(frozen=True)
class History:
    events: tuple[Event, ...] = ()

    def with_event(self, event: Event) -> History:
        """The history with one more event. An update that it has already is replaced where it stands."""
        place = self._place(event)
        return History((*self.events[:place], event, *self.events[place + 1 :]))

    def until(self, update: Updated) -> History:
        """The history as it was just before an update."""
        return History(self.events[: self._place(update)])

    def _place(self, event: Event) -> int:
        if isinstance(event, Updated):
            for place in reversed(range(len(self.events))):
                other = self.events[place]
                if isinstance(other, Updated) and other.report.update <= event.report.update:
                    return place if other.report.update == event.report.update else len(self.events)
        return len(self.events)

    @cached_property
    def updates(self) -> list[Updated]:
        return [event for event in self.events if isinstance(event, Updated)]

    @cached_property
    def adoptions(self) -> list[str]:
        """The models that have been adopted, in order. An adoption that the exact result overruled is not one."""
        models = []
        for event in self.events:
            match event:
                case Prepared(model, adopts=True) | Started(before=model, adopts=True):
                    models.append(model)
                case Updated(after=model, report=Report(verdict="adopt")):
                    models.append(model)
        return models

    @property
    def adopted(self) -> str | None:
        return next(reversed(self.adoptions), None)

    @cached_property
    def line(self) -> list[str]:
        """The models that were prepared, trained from, or made and not rejected, the newest first."""
        models = []
        for event in reversed(self.events):
            match event:
                case Prepared(model) | Started(before=model):
                    models.append(model)
                case Updated(after=model, rejected=False):
                    models.append(model)
        return models

    def deployed(self, gated: bool) -> str | None:
        """The model that is taken to be in use: under a gate the one last adopted, and otherwise the newest."""
        return (self.adopted if gated else None) or next(iter(self.line), None)

    @cached_property
    def origin(self) -> Origin | None:
        """That of the last `prepare`, start of a fit, or full pass that did not reject."""
        for event in reversed(self.events):
            match event:
                case Prepared(model) | Updated(after=model, verified=True, rejected=False):
                    return Origin(model, model)
                case Started(start, before):
                    return Origin(start, before)
        return None

    def guide(self, evaluated: Collection[str]) -> str | None:
        """The newest model that a full pass has `evaluated`. Its results can steer a draw under other models."""
        return next((model for model in self.line if model in evaluated), None)

    @cached_property
    def unverified(self) -> list[Updated]:
        """The updates since the last full pass that did not reject, which have had none themselves."""
        updates = []
        for update in reversed(self.updates):
            if update.verified and not update.rejected:
                break
            if not update.verified:
                updates.append(update)
        return updates[::-1]

    @property
    def pending(self) -> list[Updated]:
        """The updates that a full pass over their model would complete."""
        return self.unverified[-MAX_PENDING:]

    def due(self, update: int, every: int) -> bool:
        """Whether a full pass should follow an update: it is a k-th, or one such is still waiting."""
        numbers = [update, *(earlier.report.update for earlier in self.unverified)]
        return every > 0 and any(number % every == 0 for number in numbers)

    def replaced(self, update: Updated) -> bool:
        """Whether another model has been adopted since this update."""
        return bool(History(self.events[self._place(update) + 1 :]).adoptions)

    def lineage(self, update: Updated, since: str) -> tuple[int, ...]:
        """The numbers of the updates that lead from a model to this one; none if other changes came between."""
        chain = []
        wanted = update.after
        for earlier in reversed(self.until(update).with_event(update).updates):
            if wanted == since:
                break
            if earlier.after == wanted:
                chain.append(earlier.report.update)
                wanted = earlier.before
        return tuple(reversed(chain)) if wanted == since else ()

    def needs_weights(self, evaluated: Collection[str]) -> set[str]:
        """The models that may have to be run again, put back or published."""
        models = {*(self.origin or ()), self.adopted, self.guide(evaluated), *self.line[:1]}
        for update in self.pending[-1:]:
            models |= {update.start, update.before}
        for update in self.pending:
            if update.after == self.adopted:  # the exact result may overrule it
                models.add(self.until(update).adopted)
        return {model for model in models if model}

    def needs_results(self, evaluated: Collection[str]) -> set[str]:
        """The models that may have to be recognised or compared with."""
        models: set[str | None] = {update.after for update in self.updates[-1:]}
        for update in self.pending:
            earlier = self.until(update)
            models |= {update.start, update.before, update.after, earlier.adopted, earlier.guide(evaluated)}
        return {model for model in models if model} | self.needs_weights(evaluated)
