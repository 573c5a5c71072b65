"""Stands in for pycaffe, which cannot be imported until Caffe has been built."""

from .pycaffe import Net as Net
