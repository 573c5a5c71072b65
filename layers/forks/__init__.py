"""The layers of forks of Caffe, in a folder for each fork. See docs/forks.md."""
