"""Draws a whole net from a seed: its layers, its values, and the twin that Caffe gets."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from cupresso.protos import caffe_pb2 as pb

from support.random_nets.conditioning import exact, least_norm, rounded, rounded_gradient
from support.random_nets.draft import Draft
from support.random_nets.recipes import LEGACY_RANKS, RECIPES, UNFORCED, add_loss

_NEVER_IN_PLACE = {"Reshape", "Flatten", "Split", "Filter"}
_ATTEMPTS = 4


@dataclass(frozen=True)
class RandomNet:
    """Arrays go by the twin's names, in which each top has its own."""

    seed: int
    phase: str
    force_backward: bool
    layers: list
    twin_layers: list
    names: dict  # of the twin's blobs in `layers`
    shapes: dict
    inputs: dict
    parameters: dict  # a list for each layer
    top_gradients: dict
    without_gradient: set  # blobs whose diff nobody asks for, and Caffe may use as scratch space
    least_norms: dict  # see `conditioning.least_norm`
    redrawn: int  # how many ill-conditioned layers were replaced


def random_net(seed, folder):
    # Seeds take the recipes in turn for a start, so that a short run has them all.
    first = RECIPES[seed % len(RECIPES)]
    net = Draft(seed, folder, force_backward=seed // 3 % 2 == 0 and first not in UNFORCED)
    recipes = [each for each in RECIPES if not (net.force_backward and each in UNFORCED)]
    plan = [net.one_of(*recipes) for _ in range(net.between(2, 5))]
    plan.insert(net.between(0, len(plan)), first)
    redrawn = 0
    for recipe in plan:
        redrawn += next((n for n in range(_ATTEMPTS) if net.attempt(recipe)), _ATTEMPTS)
    _add_losses(net)

    blobs = [*net.inputs, *(top for step in net.steps for top in step.tops)]
    weights = _loss_weights(net)
    outputs = [x for x in blobs if not net.readers(x) and not weights[x]]
    # Without force_backward only losses start a gradient, as in training.
    dys = {x: net.uniform(x.shape) * (net.force_backward and x.is_open) for x in outputs}
    asked = {
        x
        for step in net.steps
        for x, is_on in zip(step.bottoms, step.spec.propagate_down, strict=False)
        if is_on and len(net.readers(x)) == 1
    }
    wanted = {x for x in blobs if net.force_backward or x.is_trainable or x in asked}
    layers, names = _in_place(net, weights)
    return RandomNet(
        seed,
        net.phase,
        net.force_backward,
        layers,
        [step.spec for step in net.steps],
        names={x.name: names.get(x.name, x.name) for x in blobs},
        shapes={x.name: x.shape for x in blobs},
        inputs={x.name: x.values for x in net.inputs},
        parameters={s.spec.name: s.probe.parameters for s in net.steps if s.probe.parameters},
        top_gradients={x.name: dy for x, dy in dys.items()},
        without_gradient={x.name for x in blobs if x not in wanted},
        least_norms=_least_norms(net, weights, dys),
        redrawn=redrawn,
    )


def _add_losses(net):
    for step in list(net.steps):
        for top in (top for top in step.tops if top.is_open):
            is_loose = not net.readers(top) and not net.force_backward
            # When Caffe moves a weight to a Split it drops those of the other tops, and a weight
            # that it keeps in a shared diff can be lost.
            if len(step.tops) == 1 and not top.shares_diff and net.chance(0.1 + 0.2 * is_loose):
                step.spec.loss_weight.append(net.one_of(1, 0.5, -2))
            elif is_loose and top.rank and net.chance(0.9):
                net.attempt(partial(_add_target, top=top))


def _add_target(net, top):
    if top.rank not in LEGACY_RANKS:
        (top,) = net.add("Reshape", [top], copies=True, reshape_param={"shape": {"dim": [0, -1]}})
    add_loss(net, "EuclideanLoss", [top, net.given(net.uniform(top.shape))])


def _loss_weights(net):
    weights = defaultdict(float)
    for step in net.steps:
        default = [1] if step.spec.type.endswith("Loss") else []
        weights.update(zip(step.tops, step.spec.loss_weight or default, strict=False))
    return weights


def _in_place(net, weights):
    """The layers, of which some now overwrite their first bottom, and the new names of tops."""
    layers, names = [], {}
    for step in net.steps:
        spec = pb.LayerParameter()
        spec.CopyFrom(step.spec)
        spec.bottom[:] = [names.get(name, name) for name in spec.bottom]
        if _may_overwrite(net, step, weights) and net.chance(0.7):
            spec.top[0] = names[step.tops[0].name] = spec.bottom[0]
        layers.append(spec)
    return layers, names


def _may_overwrite(net, step, weights):
    if not step.bottoms or len(step.tops) != 1 or step.spec.type in _NEVER_IN_PLACE:
        return False
    x, y = step.bottoms[0], step.tops[0]
    # The one diff that both then have must end up as the bottom's.
    passes_gradient = y.is_open and all(step.spec.propagate_down)
    return passes_gradient and x.shape == y.shape and len(net.readers(x)) == 1 and not weights[x]


def _least_norms(net, weights, dys):
    """Carries the noise back through the net. Keys are those of the arrays that are compared."""
    parts = defaultdict(list)  # of each blob's gradient, one for each reader
    for blob, dy in dys.items():
        parts[blob].append(rounded(exact(dy), net.random))
    found, shared, loss = {}, defaultdict(float), exact(0)

    def gradient(blob, writer, index):
        if weights[blob]:
            parts[blob].append(rounded(exact(np.full(blob.shape, weights[blob])), net.random))
        for branch, part in enumerate(reversed(parts[blob])):
            found[f"diff {blob.name}_{writer}_{index}_split_{branch}"] = part
        found[f"diff {blob.name}"] = sum(parts[blob])
        return found[f"diff {blob.name}"]

    for step in reversed(net.steps):
        spec = step.spec
        outcome = step.probe.run([gradient(y, spec.name, n) for n, y in enumerate(step.tops)])
        for index, dx in reversed(list(enumerate(outcome.gradients))):
            is_on = net.force_backward or not spec.propagate_down or spec.propagate_down[index]
            parts[step.bottoms[index]].append(rounded_gradient(dx * is_on, net.random))
        for index, dw in enumerate(outcome.parameter_gradients):
            # Users of a shared parameter come after its owner, so the owner sees the whole sum.
            key = spec.param[index].name if spec.param else (spec.name, index)
            shared[key] = shared[key] + dw.reshape(len(dw), -1)
            found[f"gradient {spec.name} {index}"] = shared[key]
            found[f"parameter {spec.name} {index}"] = outcome.parameters[index]
        for y in step.tops:
            loss = loss + weights[y] * rounded(y.versions, net.random).reshape(len(loss), -1).sum(1)
    for blob in net.inputs:
        gradient(blob, blob.name, 0)
    for spec in (step.spec for step in net.steps):
        for index, entry in enumerate(spec.param):
            found[f"gradient {spec.name} {index}"] = shared[entry.name]
    return {name: least_norm(versions) for name, versions in (found | {"loss": loss}).items()}
