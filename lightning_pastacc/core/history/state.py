"""Everything that lasts from one update to the next, as one immutable value."""

from dataclasses import dataclass, field, replace

from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.history.events import Event, History, Updated
from lightning_pastacc.core.methods.calibration import Calibration
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.models.placement import Placement
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.sampling.carried import Carried
from lightning_pastacc.core.sampling.totals import Totals


@dataclass(frozen=True, eq=False)
class Version:
    """What is known of one model. Two versions may have the same weights, and behave differently."""

    id: str
    fingerprint: str
    evaluation: Evaluation
    weights: Weights | None = None  # dropped once nothing needs them
    gradients: Gradients | None = None
    # For a model that has had no full pass, if its probe read enough:
    carried: Carried | None = None
    accuracy: Totals | None = None


@dataclass(frozen=True, eq=False)
class State:
    history: History = field(default_factory=History)
    versions: dict[str, Version] = field(default_factory=dict)
    joined: dict[str, float] = field(default_factory=dict)  # each data set's accuracy when an update first met it
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # by method
    fits: dict[str, bool] = field(default_factory=dict)  # for each fit that began, whether it ended
    updates: int = 0  # a checkpoint may know of more than the history does
    steps: int = 0  # optimiser steps, over all fits
    placement: Placement | None = None  # of the last fit

    @property
    def reports(self) -> list[Report]:
        return [update.report for update in self.history.updates]

    @property
    def evaluated(self) -> set[str]:
        return {id for id, version in self.versions.items() if version.evaluation.full}

    @property
    def datasets(self) -> list[str]:
        """The names that it holds anything about."""
        names = dict.fromkeys(self.joined)
        for version in self.versions.values():
            names |= dict.fromkeys(version.evaluation.layout.sizes)
        return list(names)

    @property
    def published(self) -> Weights | None:
        """What `adopted.safetensors` should hold."""
        adopted = self.history.adopted
        return self.versions[adopted].weights if adopted else None

    def deployed_weights(self, gated: bool) -> Weights | None:
        deployed = self.history.deployed(gated)
        return self.versions[deployed].weights if deployed else None

    def anchor(self, gated: bool) -> str | None:
        """The model whose accuracies `joined` is kept comparable with: the deployed one, or else its guide."""
        deployed = self.history.deployed(gated)
        return deployed if deployed in self.evaluated else self.history.guide(self.evaluated)

    def adopted_before(self, history: History) -> Version | None:
        """The model that the last one adopted in `history` took over from, if its weights were others."""
        kept = [self.versions[id] for id in reversed(history.adoptions) if id in self.versions]
        return next((v for v in kept if v.weights and v.fingerprint != kept[0].fingerprint), None)

    @property
    def signature(self) -> str:
        """A text that tells whether two processes hold the same state, without sending it."""
        versions = [(id, v.evaluation.layout, len(v.evaluation), bool(v.gradients)) for id, v in self.versions.items()]
        verified = [update.verified for update in self.history.updates]
        return repr((len(self.history.events), verified, versions, self.joined, self.fits))

    def new_id(self, fingerprint: str) -> str:
        """An id for the model that the next event brings."""
        return f"{len(self.history.events)}-{fingerprint[:8]}"

    def with_event(self, event: Event) -> State:
        """The state with one more event. The new data sets that voted in an update join the past with it."""
        state = replace(self, history=self.history.with_event(event))
        if not isinstance(event, Updated):
            return state
        scored = self.versions[event.before].evaluation.accuracies
        joining = {name: accuracy for name, accuracy in event.report.joined.items() if name in scored}
        return replace(state, joined=joining | self.joined, updates=max(self.updates, event.report.update))

    def without(self, dataset: str) -> State:
        """The state once a data set is retired. Its reports stay."""
        versions = {
            id: replace(version, evaluation=version.evaluation.without(dataset), accuracy=None)
            for id, version in self.versions.items()
        }
        joined = {name: accuracy for name, accuracy in self.joined.items() if name != dataset}
        return replace(self, versions=versions, joined=joined)

    def pruned(self) -> State:
        """The state without the weights, results and gradients that nothing can need any more."""
        history = self.history
        evaluated = self.evaluated
        with_gradients = {history.guide(evaluated), history.origin and history.origin.before, history.adopted}
        with_gradients |= {update.after for update in history.updates[-1:]}
        with_carried = {*(history.origin or ()), history.adopted, *history.line[:1]}
        with_results = history.needs_results(evaluated)
        with_weights = history.needs_weights(evaluated)
        # An adoption that is still open to the exact result must not push an earlier one out.
        outcomes = [history, *(history.until(u) for u in history.pending if u.before in evaluated)]
        with_weights |= {version.id for version in map(self.adopted_before, outcomes) if version}

        def trimmed(version: Version) -> Version:
            if not (version.evaluation.full or version.id in with_carried):
                version = replace(version, evaluation=version.evaluation.thinned(), carried=None, accuracy=None)
            needed = version.id in with_results or not len(version.evaluation)
            return replace(
                version,
                evaluation=version.evaluation if needed else Evaluation.empty(version.evaluation.kind),
                weights=version.weights if version.id in with_weights else None,
                gradients=version.gradients if version.id in with_gradients else None,
            )

        kept = with_results | with_weights
        return replace(self, versions={id: trimmed(version) for id, version in self.versions.items() if id in kept})
