"""Layers for face recognition, from caffe-face, SphereFace and AMSoftmax."""
