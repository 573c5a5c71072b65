"""Lint checks for legal but probably unintended prototxt. Layers check their own settings."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from ...layers.common.inner_product import InnerProduct
from ...layers.recurrent.base import Recurrent
from ...layers.vision.convolution import Convolution
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from .summary import LayerSummary

log = logging.getLogger(__name__)

# In Caffe, backward reads these layers' tops, or their bottoms, which an in-place layer overwrites.
_NEED_THEIR_TOP = {"ELU", "Exp", "LRN", "MVN", "Power", "Sigmoid", "Softmax", "Swish", "TanH"}
_SAFE_IN_PLACE = {"BatchNorm", "Bias", "Clip", "Dropout", "ELU", "Exp", "Flatten", "PReLU", "ReLU"}
_SAFE_IN_PLACE |= {"ReLU6", "Scale", "Sigmoid", "Softmax", "TanH", "Threshold"}
_SAFE_IN_PLACE |= {"BN", "Insanity", "PSPNetBN", "SeLuDropout"}


def warn_of_net(layers: Sequence[LayerSummary], iter_size: int = 1) -> None:
    writers: dict[str, pb.LayerParameter] = {}
    for each in layers:
        spec = each.declaration.spec
        below = writers.get(spec.bottom[0]) if spec.bottom else None
        for fact in _layer_warnings(each, below, iter_size):
            log.warning("%s", each.declaration.error(fact))
        writers |= dict.fromkeys(spec.top, spec)
    names = Counter(each.declaration.spec.name for each in layers if each.parameters)
    for each in {
        x.declaration.spec.name: x for x in layers if names[x.declaration.spec.name] > 1
    }.values():
        fact = "an earlier layer has this name. Weights load by name, and HDF5 cannot hold both."
        log.warning("%s", each.declaration.error(fact))


def warn_of_solver(solver: Parsed[pb.SolverParameter], layers: Sequence[LayerSummary]) -> None:
    for field, fact in _solver_warnings(solver.message, layers):
        log.warning("%s: %s", solver.place.child(field), fact)


def _layer_warnings(
    each: LayerSummary, below: pb.LayerParameter | None, iter_size: int
) -> Iterator[str]:
    spec, node = each.declaration.spec, each.node
    if spec.phase == pb.TEST and spec.transform_param.mirror:
        yield "mirror flips images at random in TEST too, so scores vary from run to run."
    if spec.type == "Data" and not spec.data_param.HasField("backend"):
        yield "with no backend, Caffe takes the source for a LevelDB. Cupresso looks at its files."
    if spec.hdf5_data_param.shuffle:
        yield "Caffe's shuffle ignores random_seed. Cupresso's follows it."
    if node is None or spec.phase == pb.TEST or not node.runs_backward:
        return
    if (
        isinstance(node.layer, Convolution | InnerProduct | Recurrent)
        and (blob := node.layer.blobs[0]).lr_mult
    ):
        filler = blob.owner.filler
        if filler and filler.is_constant and not filler.spec.value and not blob.owner.is_filled:
            yield "its weights start at 0 unless they are loaded. Give weight_filler a type."
    is_safe = spec.type in _SAFE_IN_PLACE and below and below.type not in _NEED_THEIR_TOP
    if below and spec.top[:1] == spec.bottom[:1] and not is_safe:
        yield "in place here, it gives wrong gradients in Caffe. Cupresso's are right."
    if spec.type == "Scale" and iter_size > 1 and node.bottoms[0].shape[:1] == (1,):
        yield "at a batch of 1, Caffe loses its gradient over iter_size. Cupresso does not."


def _solver_warnings(
    spec: pb.SolverParameter, layers: Sequence[LayerSummary]
) -> Iterator[tuple[str, str]]:
    if spec.type == "Adam" and not spec.HasField("momentum"):
        yield "type", "Adam's first decay is momentum, which is 0 by default. Set momentum: 0.9."
    if spec.train_state.level:
        yield "train_state", "Caffe's command line resets this level to 0. Cupresso keeps it."
    if not os.path.isdir(folder := os.path.dirname(spec.snapshot_prefix) or "."):
        yield (
            "snapshot_prefix",
            f'there is no folder "{folder}". Caffe fails there; Cupresso makes it.',
        )
    if not spec.snapshot:
        yield "max_iter", "snapshot is not set, so a crash loses the whole run."
    slashed = [
        x.declaration.spec.name for x in layers if x.parameters and "/" in x.declaration.spec.name
    ]
    if slashed and spec.snapshot_format == spec.HDF5:
        yield "snapshot_format", f'Caffe cannot keep a name such as "{slashed[0]}" in HDF5.'
    if not any(
        x.node is None
        or any(top.loss_weight for top in x.node.tops)
        or x.declaration.spec.loss_weight
        for x in layers
    ):
        yield "net", "the training net has no loss, so nothing is learnt."
