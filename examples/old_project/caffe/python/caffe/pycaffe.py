from ._caffe import Net as Net
