#!/bin/sh
# Trains cifar10_quick for 8 epochs, then for 2 at a tenth of the rate.
# Arguments go on to both runs of `caffe train`.
set -e
cd "$(dirname "$0")/../.."
tools/train --solver=examples/cifar10/cifar10_quick_solver.prototxt "$@"
tools/train --solver=examples/cifar10/cifar10_quick_solver_lr1.prototxt \
  --snapshot=examples/cifar10/cifar10_quick_iter_4000.solverstate.h5 "$@"
