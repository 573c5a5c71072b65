"""The actions of the `caffe` command, a module for each."""
