#!/bin/sh
# Trains LeNet with Adam. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/mnist/lenet_solver_adam.prototxt "$@"
