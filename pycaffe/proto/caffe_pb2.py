"""Caffe's messages and enums. They are the classes that the engine itself uses."""

from cupresso.protos.caffe_pb2 import *  # noqa: F403
