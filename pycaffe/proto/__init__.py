"""Caffe's schema, where scripts look for it."""

from . import caffe_pb2 as caffe_pb2
