"""Scripts import these from Caffe's compiled module by name."""

from cupresso.layers.live_blob import LiveBlob as Blob
from cupresso.layers.live_blob import LiveParameters as BlobVec

from .layer import Layer
from .net import Net
from .solver import SGDSolver, Solver

__all__ = ["Blob", "BlobVec", "Layer", "Net", "SGDSolver", "Solver"]
