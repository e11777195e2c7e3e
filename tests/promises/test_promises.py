"""The seven promises of docs/operating.md, under any sequence of moves. SEQUENCES=2000 tries that many new ones."""

import os
import warnings
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from hypothesis import Phase, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe, load_adopted
from lightning_pastacc.core.history import store
from tests.kit import same, trainer, weights
from tests.promises.reference import LIMIT, Seen, check_verdict
from tests.promises.world import Net, Samples, World

VERIFY_EVERY = st.sampled_from([1, 0, 2, 3])
PLACE = st.integers(0, 20)
EARLIER = st.none() | PLACE  # `None` is the model at hand
TROUBLE = st.sampled_from([None] * 4 + ["read", "write"])  # and after how many that succeed:
# With a backward pass; with enough results for `verify` to go on from; in a focus; by accuracies.
METHOD = st.sampled_from([Probe(240, draws=30), Probe(600), Probe(70), Probe(240, tolerance=0.002)])
WHEN = st.integers(0, 40)


class Operator(RuleBasedStateMachine):
    @initialize(method=METHOD, verify_every=VERIFY_EVERY, rollback=st.booleans(), prepared=st.booleans())
    def deploy(self, method, verify_every, rollback, prepared):
        self.scratch = TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.world = World()
        self.past = {"launch": Samples(self.world, 700, 3), "week": Samples(self.world, 300, 3)}
        self.model = Net()
        self.models = [deepcopy(self.model)]
        self.adoptions = [self.seen()]
        self.origins = []
        self.reopen(method, verify_every, rollback)
        self.monitor.prepare(self.model) if prepared else self.fit(0.01, False, None, None, 0)

    def teardown(self):
        with suppress(AttributeError):
            self.scratch.cleanup()

    # The operator's moves

    @rule(method=METHOD, verify_every=VERIFY_EVERY, rollback=st.booleans())
    def reopen(self, method, verify_every, rollback):
        gate = Gate(LIMIT, confidence=0.999, rollback=rollback)  # so that no estimate is wrong by chance
        settings = {"method": method, "gate": gate, "verify_every": verify_every}
        self.monitor = PastAccuracyMonitor(self.past, dirpath=self.folder, **settings)

    @rule(
        push=st.sampled_from([0.01, 1.5, -1.5, 9.0]), grows=st.booleans(), earlier=EARLIER, trouble=TROUBLE, when=WHEN
    )
    def fit(self, push, grows, earlier, trouble, when):
        start = self.take(earlier)
        self.origins.append(start)
        trained = []
        self.model.push = push
        self.model.grows = grows and push == 1.5
        self.monitor.on_estimate = lambda _: trained.append(self.seen())
        with self.late_verdicts(start), self.failing(trouble, when):
            trainer(self.monitor, barebones=True).fit(self.model, DataLoader([0]))
        if trained:
            self.judged(self.monitor.report, trained[0], start)

    @rule(earlier=EARLIER, adopt=st.sampled_from([False, False, True]), trouble=TROUBLE, when=WHEN)
    def prepare(self, earlier, adopt, trouble, when):
        model = self.take(earlier)
        with self.late_verdicts(model), self.failing(trouble, when):
            self.monitor.prepare(self.model, adopt=adopt)
            self.origins = [model]
            if adopt:
                self.adoptions.append(model)

    @rule(earlier=EARLIER, trouble=TROUBLE, when=WHEN)
    def estimate(self, earlier, trouble, when):
        model = self.take(earlier)
        with self.failing(trouble, when):
            report = self.monitor.estimate(self.model)
            event(f"estimate: {report.verdict}")
            check_verdict(report, model, self.adoptions, None, self.origins, self.past)
        assert same(weights(self.model), weights(model.model))

    @rule(earlier=EARLIER, trouble=TROUBLE, when=WHEN)
    def verify(self, earlier, trouble, when):
        model = self.take(earlier)
        records = self.monitor.history
        with self.failing(trouble, when):
            report = self.monitor.verify(self.model)
            if report not in records:
                self.judged(report, model)
            elif report.verdict == "adopt":  # asked again, it gives the update's record
                assert torch.equal(model.predictions(self.past), self.adoptions[-1].predictions(self.past)), "5"

    # What changes behind the monitor's back

    @rule(offset=st.sampled_from([0.0, 0.5, 4.0]))
    def edit_the_code(self, offset):
        self.model.offset = offset

    @rule(change=st.sampled_from([Net.grow_head, Net.add_layer]))
    def change_the_shape(self, change):
        change(self.model)

    @rule(shift=st.sampled_from([0.0, 0.5, 4.0]))
    def edit_the_preprocessing(self, shift):
        self.world.shift = shift

    @rule(place=PLACE, change=st.sampled_from(["edit", "append", "drop"]))
    def change_samples(self, place, change):
        data = self.past[self.name_at(place)]
        data.splice(
            *{"edit": (place, place + 20, 20), "append": (len(data), len(data), 100), "drop": (5, 9, 0)}[change]
        )

    @rule(classes=st.sampled_from([3, 4]))
    def add_data(self, classes):
        name = f"from sample {next(self.world.numbers)}"
        self.past[name] = Samples(self.world, 300, classes)
        self.monitor.add_past(self.past[name], name)

    @precondition(lambda self: len(self.past) > 1)
    @rule(place=PLACE)
    def remove_data(self, place):
        if (name := self.name_at(place)) != "launch":
            del self.past[name]
            self.monitor.remove_past(name)

    # The checks

    @invariant()
    def only_adopted_weights_are_published(self):
        published = weights(self.adoptions[-1].model)
        assert same(load_file(self.folder / "adopted.safetensors"), published), "4, 5"
        for seen in reversed(self.adoptions):
            if not same(weights(seen.model), published):
                kept = load_adopted(blank(seen.model), self.folder, previous=True)
                assert same(weights(kept), weights(seen.model)), "4: the weights adopted before are gone"
                break

    def judged(self, report, new, start=None):
        event(f"{'fit' if start else 'verify'}: {report.verdict}, {'exact' if report.final else 'estimated'}")
        adopted = self.adoptions[-1]
        is_latest = report.update >= len(self.monitor.history)
        if is_latest or report.verdict == "adopt":
            check_verdict(report, new, self.adoptions, start, self.origins, self.past)
        if report.rolled_back:
            now = self.seen().predictions(self.past)
            earlier = [adopted, *self.origins]
            assert any(torch.equal(now, old.predictions(self.past)) for old in earlier), "5: it was not rolled back"
        self.models.append(new.model)
        self.origins.append(new)
        if report.verdict == "adopt":
            self.adoptions.append(new)

    @contextmanager
    def late_verdicts(self, model):
        """The full pass that a model gets before a fit also judges its update, if that was left undecided."""
        waiting = {report.update for report in self.monitor.history if report.verdict != "adopt"}
        yield
        for report in self.monitor.history:
            if report.update in waiting and report.verdict == "adopt" and self.adoptions[-1] is not model:
                self.judged(report, model)

    # Helpers

    def seen(self):
        return Seen(self.model, self.world, self.past)

    def take(self, earlier):
        if earlier is not None:
            self.model = deepcopy(self.models[earlier % len(self.models)])
        return self.seen()

    def name_at(self, place):
        return list(self.past)[place % len(self.past)]

    @contextmanager
    def failing(self, trouble, when):
        """One read or one write fails. A verb then raises, and a fit that has begun to train warns."""
        write = store.write_atomically
        failures = iter([False] * (when % 8) + [trouble == "write"])

        def flaky_write(path, content, **options):
            if next(failures, False):
                raise OSError("a bad write")
            write(path, content, **options)

        self.world.reads_left = when if trouble == "read" else None
        with patch.object(store, "write_atomically", flaky_write), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            except OSError as error:
                assert str(error) == f"a bad {trouble}"
        self.world.reads_left = None
        ours = [str(warning.message) for warning in caught if "PastAccuracyMonitor" in str(warning.message)]
        assert all(f"a bad {trouble}" in message for message in ours), ours


def blank(model):
    model = deepcopy(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    return model


Operator.TestCase.settings = settings(
    max_examples=int(os.environ.get("SEQUENCES", 100)),
    derandomize="SEQUENCES" not in os.environ,
    stateful_step_count=20,
    phases=[Phase.generate],  # shrinking takes minutes
)
TestPromises = Operator.TestCase
