"""The families of nets that a search draws from."""

from .cnn import CNN
from .deep_conv_lstm import DeepConvLSTM
from .family import Family
from .inception_time import InceptionTime
from .lite import LITE
from .resnet import ResNet
from .rocket import Rocket

FAMILIES: dict[str, type[Family]] = {
    family.model_name: family for family in (CNN, DeepConvLSTM, ResNet, InceptionTime, LITE, Rocket)
}

__all__ = ["CNN", "FAMILIES", "LITE", "DeepConvLSTM", "Family", "InceptionTime", "ResNet", "Rocket"]
