#!/bin/sh
set -e
DATA=../../data/mnist
rm -rf digits_lmdb
./caffe/build/examples/mnist/convert_mnist_data.bin \
  $DATA/sample-images-idx3-ubyte.gz $DATA/sample-labels-idx1-ubyte.gz digits_lmdb
./caffe/build/tools/caffe train --solver=solver.prototxt
