"""Nets in other forms than Caffe's own."""
