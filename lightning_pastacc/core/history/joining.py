"""Keeping each data set's accuracy on joining comparable when its samples change. That change is no update's loss."""

from lightning_pastacc.core.evaluation.evaluation import Evaluation


def on_other_samples(joined: dict[str, float], old: Evaluation, new: Evaluation) -> dict[str, float]:
    """Shift the accuracies by what one model gained or lost when its results were brought up to date."""
    if new is old:
        return joined
    both = old.accuracies.keys() & new.accuracies.keys()
    return {
        name: at + new.accuracies[name] - old.accuracies[name] if name in both else at for name, at in joined.items()
    }


def on_another_model(joined: dict[str, float], old: Evaluation, new: Evaluation) -> dict[str, float]:
    """Shift the accuracies for the samples that the old model could not score, by how the new one does on them."""
    shifted = dict(joined)
    for name in joined.keys() & new.accuracies.keys():
        if name not in old.accuracies:
            del shifted[name]  # none of the samples that joined is left, so it joins again
            continue
        complete = old.parts.sizes[name] == old.layout.sizes[name] and old.highest_labels[name] < old.kind.classes
        if not complete and old.layout.sizes[name] == new.parts.sizes[name]:
            scored = old.rows(name)[old.scores[old.parts.spans[name]].scorable(old.kind.classes)]
            shifted[name] += new.accuracies[name] - float(new.scores.right[new.parts.spans[name]][scored].mean())
    return shifted
