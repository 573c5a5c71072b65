#!/bin/sh
# Trains the autoencoder with SGD. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/mnist/mnist_autoencoder_solver.prototxt "$@"
