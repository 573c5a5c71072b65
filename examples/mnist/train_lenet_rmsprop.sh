#!/bin/sh
# Trains LeNet with RMSProp. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/mnist/lenet_solver_rmsprop.prototxt "$@"
