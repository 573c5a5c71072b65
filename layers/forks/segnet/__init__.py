"""The layers of caffe-segnet, and of caffe-enet, which builds on it."""
