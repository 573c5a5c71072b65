"""OpenCV 4's `cv2.dnn` for Caffe models: write `caffe.dnn` in its place."""

from .constants import *  # noqa: F403
from .custom import dnn_registerLayer as dnn_registerLayer
from .custom import dnn_unregisterLayer as dnn_unregisterLayer
from .images import NMSBoxes as NMSBoxes
from .images import blobFromImage as blobFromImage
from .images import blobFromImages as blobFromImages
from .net import Net as Net
from .net import readNet as readNet
from .net import readNetFromCaffe as readNetFromCaffe
