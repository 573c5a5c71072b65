#!/bin/sh
# Trains cifar10_full for 120 epochs, then twice for 10, each time at a tenth of the rate before.
# Arguments go on to all three runs of `caffe train`.
set -e
cd "$(dirname "$0")/../.."
tools/train --solver=examples/cifar10/cifar10_full_solver.prototxt "$@"
tools/train --solver=examples/cifar10/cifar10_full_solver_lr1.prototxt \
  --snapshot=examples/cifar10/cifar10_full_iter_60000.solverstate.h5 "$@"
tools/train --solver=examples/cifar10/cifar10_full_solver_lr2.prototxt \
  --snapshot=examples/cifar10/cifar10_full_iter_65000.solverstate.h5 "$@"
