#!/bin/sh
# Trains the sigmoid net without BatchNorm. Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
exec tools/train --solver=examples/cifar10/cifar10_full_sigmoid_solver.prototxt "$@"
