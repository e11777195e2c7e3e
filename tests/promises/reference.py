"""What a gate promises, from copies of the models and plain passes over all the data."""

from copy import deepcopy

import torch
from pytest import approx

from tests.promises.world import preprocessed

LIMIT = 0.2


class Seen:
    """A model as it really behaved at one time: its code and weights, and the preprocessing and samples of then."""

    def __init__(self, model, world, past):
        self.model = deepcopy(model)
        self.classes = model.head.out_features
        self.shift = world.shift
        self.ids = torch.cat([data.ids for data in past.values()])

    @torch.no_grad()
    def predictions(self, past):
        return self.model(preprocessed(torch.cat([data.x for data in past.values()]), self.shift)).argmax(1)

    def right(self, past):
        return self.predictions(past) == torch.cat([data.y for data in past.values()])

    def guesses(self, past):
        return len(self.predictions(past).unique()) == 1


def loss_range(old, new, past, classes):
    """(the least, the most) that `new` has lost.

    Samples that `old` never met may be measured anew or left out, and so may data sets with more `classes`.
    """
    scorable = torch.cat([torch.full((len(d),), d.classes <= min(classes, old.classes)) for d in past.values()])
    lost = old.right(past).double() - new.right(past).double()
    met = scorable & torch.isin(torch.cat([data.ids for data in past.values()]), old.ids)
    least = lost[met].sum() + lost[~met].clamp(max=0).sum()
    most = lost[met].sum() + lost[~met].clamp(min=0).sum()
    return least / len(lost), most / met.sum().clamp(min=1)


def check_verdict(report, new, adoptions, start, origins, past):
    """`start` is that of a fit, or `None`. `origins` are the other models that the change may count from."""
    adopted = adoptions[-1]
    most_classes = max(seen.classes for seen in adoptions)
    if report.verdict == "adopt":
        for old in filter(None, [adopted, start]):
            assert loss_range(old, new, past, adopted.classes)[0] <= LIMIT + 1e-9, "1, 2: a loss was forgiven"
        assert not (adopted.guesses(past) and new.guesses(past)), "6: nonsense was taken for evidence"
    if report.verdict == "reject":
        losses = [loss_range(old, new, past, adopted.classes)[1] for old in [adopted, *origins]]
        assert max(losses) > LIMIT, "3: it was rejected for a loss that was nobody's"
    if report.actual and not report.left_out:
        assert report.actual.size == sum(map(len, past.values())), "5: exact did not rest on every sample"
        assert report.actual.after == approx(new.right(past).double().mean()), "5: the accuracy is wrong"
    if report.change:
        assert max(report.change.per_class) < adopted.classes, "7: a new class voted"
        assert all(past[name].classes <= most_classes for name in report.change.per_dataset), "7"
