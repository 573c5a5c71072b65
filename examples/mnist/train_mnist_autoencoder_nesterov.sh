#!/bin/sh
# Trains the autoencoder with Nesterov. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/mnist/mnist_autoencoder_solver_nesterov.prototxt "$@"
