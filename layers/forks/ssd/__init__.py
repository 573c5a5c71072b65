"""The training layers of the SSD fork (weiliu89/caffe, branch ssd)."""
