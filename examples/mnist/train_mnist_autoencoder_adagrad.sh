#!/bin/sh
# Trains the autoencoder with AdaGrad. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/mnist/mnist_autoencoder_solver_adagrad.prototxt "$@"
