"""OpenCV 4's `cv2.dnn` for Caffe models. Call `install()`, or write `caffe.dnn` in its place."""

from typing import Any as _Any

from .constants import *  # noqa: F403
from .custom import dnn_registerLayer as dnn_registerLayer
from .custom import dnn_unregisterLayer as dnn_unregisterLayer
from .images import NMSBoxes as NMSBoxes
from .images import blobFromImage as blobFromImage
from .images import blobFromImages as blobFromImages
from .installation import install as install
from .layer import Layer as Layer
from .models import ClassificationModel as ClassificationModel
from .models import DetectionModel as DetectionModel
from .models import KeypointsModel as KeypointsModel
from .models import Model as Model
from .models import SegmentationModel as SegmentationModel
from .net import Net as Net
from .net import getAvailableTargets as getAvailableTargets
from .opencv import borrowed as _borrowed
from .reading import readNet as readNet
from .reading import readNetFromCaffe as readNetFromCaffe
from .shrinking import shrinkCaffeModel as shrinkCaffeModel


def __getattr__(name: str) -> _Any:
    return _borrowed(name)
