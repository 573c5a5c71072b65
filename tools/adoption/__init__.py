"""Makes an unbuilt checkout of Caffe work as if it had been built: `caffe adopt`."""
