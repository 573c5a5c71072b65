#!/bin/sh
# Trains cifar10_fast from scratch, and then scores the test set once.
# Arguments go on to `caffe train`: --snapshot=auto resumes an interrupted run.
set -e
cd "$(dirname "$0")/../.."
example=examples/cifar10/cifar10_fast
last=$(sed -n 's/^max_iter: \([0-9]*\).*/\1/p' ${example}_solver.prototxt)
log=$(mktemp)
trap 'rm -f "$log"' EXIT

tools/train --solver=${example}_solver.prototxt "$@"
weights=${example}_iter_$last.caffemodel
# An earlier run's weights must not stand in for those of a run that was stopped.
if [ ! -e "$weights" ] || [ -n "$(find ${example}_iter_*.caffemodel -newer "$weights")" ]; then
  echo "The training did not finish. Resume it with --snapshot=auto." >&2
  exit 1
fi
tools/test --model=$example.prototxt --weights="$weights" --iterations=40 --minloglevel=0 2>"$log" ||
  { cat "$log" >&2; exit 1; }
sed -n 's/.*\] accuracy = /test accuracy = /p' "$log"
