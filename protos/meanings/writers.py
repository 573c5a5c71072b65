"""Which layer of a net has written a blob."""

from .. import caffe_pb2 as pb

KEEP_POSITIONS_AND_CHANNELS = frozenset(
    {
        *("AbsVal", "BatchNorm", "Bias", "BN", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp"),
        *("Log", "LRN", "Mask", "MVN", "Power", "PReLU", "PSPNetBN", "ReLU", "ReLU6", "Scale"),
        *("SeLu", "SeLuDropout", "Sigmoid", "Softmax", "Split", "Swish", "TanH", "Threshold"),
    }
)
"""The types whose top has each element in the place that it has in the first bottom."""


def writer_of(net: pb.NetParameter, reader: int, blob: str) -> int | None:
    """The index of the last layer before `reader` that has `blob` as a top, in the same phase."""
    phases = _phases(net.layer[reader])
    for index in reversed(range(reader)):
        if blob in net.layer[index].top and phases & _phases(net.layer[index]):
            return index
    return None


def _phases(spec: pb.LayerParameter) -> set[int]:
    if spec.include and all(rule.HasField("phase") for rule in spec.include):
        return {rule.phase for rule in spec.include}
    return {pb.TRAIN, pb.TEST}
