"""A layer's `param` entries: rates, decay and sharing by name."""

from dataclasses import dataclass

from ...formats.models.blobs import StoredBlob
from ...layers.core.blob import Blob
from ...layers.core.layer import Layer
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ..log import get_logger

log = get_logger(__name__)


@dataclass
class _Owner:
    layer: Layer
    blob: Blob
    given: dict[str, float]  # the multipliers that some user of the name has spelt out


class SharedParameters:
    """The first layer to use a name owns the parameter, and its filler wins."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}

    def configure(self, layer: Layer) -> None:
        if len(layer.spec.param) > len(layer.blobs):
            message = (
                f"it has {len(layer.blobs)} parameters, but {len(layer.spec.param)} param entries."
            )
            raise layer.error(message, "param")
        for spec, blob in zip(layer.spec.param, layer.blobs, strict=False):
            given = _multipliers(spec)
            blob.lr_mult = given.get("lr_mult", blob.lr_mult)
            blob.decay_mult = given.get("decay_mult", blob.decay_mult)
            if spec.name in self._owners:
                _borrow(layer, blob, spec, self._owners[spec.name])
            elif spec.name:
                self._owners[spec.name] = _Owner(layer, blob, given)


def _multipliers(spec: pb.ParamSpec) -> dict[str, float]:
    return {name: value for name, value in given_fields(spec).items() if name.endswith("_mult")}


def _borrow(layer: Layer, blob: Blob, spec: pb.ParamSpec, owner: _Owner) -> None:
    shared = f'parameter "{spec.name}" is shared with layer "{owner.layer.name}"'
    by_count = spec.share_mode == spec.PERMISSIVE
    if blob.shape != owner.blob.shape and not (by_count and blob.size == owner.blob.size):
        message = f"{shared}, where its shape is {owner.blob.shape} and not {blob.shape}."
        raise layer.error(message, "param")
    for name, value in _multipliers(spec).items():
        if owner.given.setdefault(name, value) != value:
            raise layer.error(f"{shared}, which gives it another {name}.", "param")
        setattr(owner.blob, name, value)
    log.info("Sharing parameters '%s' owned by layer '%s'", spec.name, owner.layer.name)
    blob.share(owner.blob)


def load_blob(layer: Layer, index: int, stored: StoredBlob, origin: str) -> None:
    check_blob(layer, index, stored, origin)
    blob = layer.blobs[index]
    layer.backend.write(blob.data, stored.data.reshape(blob.shape))
    blob.owner.is_filled = True


def check_blob(layer: Layer, index: int, stored: StoredBlob, origin: str) -> None:
    if not layer.can_load(index, stored):
        raise layer.error(
            f"parameter {index} has shape {layer.blobs[index].shape}, but {origin} gives it "
            f"{stored.data.shape}. To train this layer from scratch, rename it."
        )
