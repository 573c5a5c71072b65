// Stands in for the source of the program `caffe`.
