"""Caffe's schema, and reading prototxt."""
