"""Keeping a known model's GradSum up to date, over the parameters that the method can afford."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lightning_pastacc.core.evaluation.backward import NotDifferentiable
from lightning_pastacc.core.evaluation.features import Features, Head
from lightning_pastacc.core.methods.accumulating import Accumulation
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.methods.last_layer import MAX_VALUES, TOO_LARGE, LastLayerGradients
from lightning_pastacc.core.methods.scope import MIN_DRAWS, SAMPLES_A_DRAW
from lightning_pastacc.core.process import DRAWING
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.steering import Steering
from lightning_pastacc.core.versions import Versions


def gradients_of(versions: Versions, id: str, guide: Guide) -> Gradients | None:
    """A model's GradSum, if it is this method's and stands for the guide's samples."""
    gradients = versions[id].gradients
    serves = gradients and gradients.serves(versions.process.method.recipe, guide, ())
    return gradients if gradients and serves and gradients.datasets == guide.sizes else None


def take_gradients(steering: Steering, source: str, parameters: Collection[str]) -> None:
    """Take GradSum for the next update: under its start if that has run enough samples, else under the `source`."""
    versions = steering.versions
    has_run_enough = len(versions[steering.reference].evaluation) >= MIN_DRAWS * SAMPLES_A_DRAW
    if has_run_enough and versions[steering.reference].carried and not steering.focus:
        _take(versions, steering.reference, steering.whole, parameters)
    else:
        _take(versions, source, steering.measured, parameters)


def keep_features(versions: Versions, id: str, guide: Guide) -> None:
    """Take the last layer's GradSum while it costs nothing, for a model that is rejected but may be trained on."""
    if len(guide) and versions.run_of(id).features:
        _take(versions, id, guide, versions.evaluator.trainable)


def _take(versions: Versions, id: str, guide: Guide, parameters: Collection[str]) -> None:
    """Bring a model's GradSum up to date for the guide's samples and these parameters, if it can be taken."""
    version = versions[id]
    evaluator = versions.evaluator
    process = versions.process
    evaluator.use(evaluator.live)
    scope = versions.passes.scope(version.evaluation.kind, len(version.evaluation))
    if not scope.whole:
        parameters = set(parameters) & set(scope.head.names if scope.head else ())
    old = version.gradients
    if old and not old.serves(process.method.recipe, guide, parameters):
        old = None
    if old and old.datasets == guide.sizes:
        return
    same_layers = version.weights is not None and version.weights.shapes == evaluator.live.shapes
    if not (same_layers and evaluator.trainable and id not in process.no_gradients):
        return
    try:
        if not (scope.whole or scope.head):
            raise NotDifferentiable(TOO_LARGE)
        if versions.stands_in(id):
            same_kind = old if isinstance(old, LastLayerGradients) == bool(scope.head) else None
            gradients: Gradients
            if scope.head:
                gradients = _over_last_layer(versions, id, guide, scope.head, scope.draws, same_kind)
            else:
                gradients = _over_all(versions, id, guide, scope.draws, same_kind)
            versions.known[id] = replace(versions[id], gradients=gradients)
    except NotDifferentiable as error:
        process.no_gradients[id] = str(error)


def _over_all(versions: Versions, id: str, guide: Guide, draws: int, old: Gradients | None) -> Gradients:
    version = versions[id]
    assert version.weights
    method = versions.process.method
    accumulation = Accumulation(versions.evaluator, method, version.weights, version.evaluation.kind, guide)
    gradients, positions, scores = accumulation.extend(old, draws, versions.rng(DRAWING))
    versions.evaluator.require_same(guide.scores[positions], scores, guide.indices_at(positions))
    return gradients


def _over_last_layer(
    versions: Versions, id: str, guide: Guide, head: Head, draws: int, old: Gradients | None
) -> LastLayerGradients:
    """From the features that the model's passes have noted. If it has not just run, `draws` samples run for them."""
    method = versions.process.method
    total = versions.layout.total
    run = versions.run_of(id)
    if not isinstance(old, LastLayerGradients):
        tensors = {name: run.weights.tensors[name] for name in head.names}
        old = LastLayerGradients.empty(method.recipe, method.bandwidth(guide.scores), tensors, guide.slices.classes)
    among = guide.slices.datasets.indices(guide.sizes.keys() - old.datasets.keys())
    room = 1 + MAX_VALUES // head.layer.in_features * len(among) // len(guide)
    among = among[head.has_room_for(guide.indices_at(among), total)]
    noted = np.concatenate([np.empty(0, np.int32), *(part.indices for part in run.features)])
    are_noted = np.isin(guide.indices_at(among), noted).all()
    draw = method.draw(guide.scores, among, old.bandwidth, room if are_noted else draws, versions.rng(DRAWING))
    if not len(draw.positions):
        return replace(old, datasets=guide.sizes)

    indices = guide.indices_at(draw.positions)
    if not are_noted:
        run = replace(run, evaluation=None, features=[])
    scores = versions.passes.read(run, indices, "GradSum", head)
    versions.evaluator.require_same(guide.scores[draw.positions], scores, indices)
    multipliers = draw.multipliers / head.share(total)
    gradients = old.with_samples(run.weights, scores, Features.pick(run.features, indices), multipliers)
    return replace(gradients, datasets=guide.sizes)
