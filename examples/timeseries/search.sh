#!/bin/sh
# Learns who has picked up a remote control. Arguments, such as --budget=30, go on to `caffe search`.
set -e
cd "$(dirname "$0")/../.."
make -s .venv/installed-search
data=data/timeseries/PickupGestureWiimoteZ
.venv/bin/caffe search --train=${data}_TRAIN.ts --test=${data}_TEST.ts \
  --output=examples/timeseries/output "$@"
echo "Open examples/timeseries/output/report.html. These are the first five predictions:"
.venv/bin/caffe predict --model=examples/timeseries/output ${data}_TEST.ts | sed -n 1,5p
