"""Moves parameters between a net and weight files, and between nets. Layers match by name."""

from collections.abc import Collection, Sequence

from ...errors import CupressoError
from ...formats.models.blobs import StoredBlob
from ...formats.models.weights import StoredLayer, read_weights
from ...layers.core.blob import Blob
from ...layers.core.layer import Layer
from ..log import get_logger
from .net import Net
from .parameters import check_blob, load_blob
from .streamed_blob import StreamedBlob

log = get_logger(__name__)


def load_weights(nets: Sequence[Net], paths: str) -> set[Blob]:
    """Load the comma-separated `paths`, as given on the command line or in a solver."""
    names = [path.strip() for path in paths.split(",")]
    if not all(names):
        raise CupressoError(f'The list of weights "{paths}" has an empty name. Check its commas.')
    return load_weight_files(nets, names)


def load_weight_files(nets: Sequence[Net], paths: Sequence[str]) -> set[Blob]:
    """Load the files in order, and return the loaded blobs. Each file must match some layer."""
    loaded: set[Blob] = set()
    for path in paths:
        loaded |= copy_layers(nets, read_weights(path, mapped=True), path)
    if untouched := layers_without_weights(nets[0], loaded):
        log.warning("No weights were given for these layers: %s", ", ".join(untouched))
    return loaded


def copy_layers(nets: Sequence[Net], stored: Sequence[StoredLayer], path: str) -> set[Blob]:
    """Copy stored layers into the nets, and return the loaded blobs. An error changes nothing."""
    matches: list[tuple[Layer, StoredLayer]] = []
    for net in nets:
        by_name = _by_name(net)
        for source in stored:
            if matching := by_name.get(source.name):
                matches.append((matching.pop(0) if len(matching) > 1 else matching[0], source))
            elif net is nets[0]:
                log.info("Ignoring source layer %s", source.name)
    if not any(source.blobs for _, source in matches) and any(net.parameters for net in nets):
        theirs = [source.name for source in stored if source.blobs]
        ours = [layer.name for layer in nets[0].layers if layer.blobs]
        raise CupressoError(
            f"{path}: these weights match no layer of {nets[0].place}. They are for "
            f"{_some(theirs)}, and the net has {_some(ours)}. Layers are matched by name."
        )
    for layer, source in matches:
        _check_layer(layer, source, path)
    for layer, source in matches:
        for index, blob in source.blobs.items():
            load_blob(layer, index, blob, path)
    return {layer.blobs[index].owner for layer, source in matches for index in source.blobs}


def layers_without_weights(net: Net, loaded: Collection[Blob]) -> list[str]:
    return [layer.name for layer in net.layers if any(b.owner not in loaded for b in layer.blobs)]


def stored_layers(net: Net, with_diffs: bool = False) -> list[StoredLayer]:
    """Return the net's layers for saving. Their blobs are live views, not copies."""
    seen, layers = set(), []
    for layer in net.layers:
        blobs, borrowed = dict[int, StoredBlob](), set()
        for index, blob in enumerate(layer.blobs):
            blobs[index] = StreamedBlob(net.backend, blob.data, blob.diff if with_diffs else None)
            if blob.owner in seen:
                borrowed.add(index)
            seen.add(blob.owner)
        layers.append(StoredLayer(layer.name, blobs, layer.spec, frozenset(borrowed)))
    return layers


def share_weights(net: Net, lender: Net) -> None:
    """Make the layers of `net` share the parameters of those with the same names in `lender`."""
    by_name, own = _by_name(lender), set(net.parameters)
    for layer in net.layers:
        if not (matching := by_name.get(layer.name)):
            continue
        source = matching.pop(0) if len(matching) > 1 else matching[0]
        shapes = [[blob.shape for blob in each.blobs] for each in (layer, source)]
        if shapes[0] != shapes[1]:
            raise layer.error(
                f"its parameters have shapes {shapes[0]}, but {shapes[1]} in the net that it "
                "shares them with. Both nets must give it inputs of one size."
            )
        for blob, lent in zip(layer.blobs, source.blobs, strict=True):
            # The owner is shared too, so layers that borrow from it but have no match follow.
            if blob.owner in own:
                blob.owner.share(lent)
            blob.share(lent)


def _by_name(net: Net) -> dict[str, list[Layer]]:
    """Group the layers by name. Caffe allows equal names, and they are matched in order."""
    layers: dict[str, list[Layer]] = {}
    for layer in net.layers:
        layers.setdefault(layer.name, []).append(layer)
    return layers


def _check_layer(layer: Layer, source: StoredLayer, path: str) -> None:
    # An HDF5 file holds a shared parameter under its owner alone.
    shared = {index for index, spec in enumerate(layer.spec.param) if spec.name}
    indices = set(range(len(layer.blobs)))
    if not indices - shared <= set(source.blobs) <= indices:
        raise layer.error(
            f"it has {len(layer.blobs)} parameters, but {path} gives it {len(source.blobs)}. "
            "To train this layer from scratch, rename it."
        )
    for index, blob in source.blobs.items():
        check_blob(layer, index, blob, path)


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 3 else names) or "no layer"
