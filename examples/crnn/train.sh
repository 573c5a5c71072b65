#!/bin/sh
# Makes the strips, trains the CRNN and scores it on the test strips.
# Arguments go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
PATH="$PWD/.venv/bin:$PATH"
[ -f examples/crnn/strips/test.txt ] || python examples/crnn/make_strips.py
caffe train --solver=examples/crnn/solver.prototxt "$@"
caffe test --model=examples/crnn/crnn.prototxt --stage=final --iterations=20 \
  --weights=examples/crnn/crnn_iter_2000.caffemodel
