#!/bin/sh
# Makes the scenes, trains a small SSD on them, and scores it on the test scenes.
# Arguments, such as --snapshot=auto to resume, go on to `caffe train`.
set -e
cd "$(dirname "$0")/../.."
PATH="$PWD/.venv/bin:$PATH"
python examples/ssd/make_scenes.py examples/ssd
tools/train --solver=examples/ssd/solver.prototxt "$@"
tools/test --model=examples/ssd/digit_ssd.prototxt --stage=test --iterations=10 \
  --weights=examples/ssd/digit_ssd_iter_2000.caffemodel --ap_version=MaxIntegral
