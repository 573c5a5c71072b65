"""The data layers of C3D, video-caffe and TSN. Their 3-D layers are read as Caffe's own."""
