#!/bin/sh
# Usage: train_maxout.sh NET [STAGE...], as in `train_maxout.sh paper_mlp`. --help lists the rest.
set -e
PATH="$(cd "$(dirname "$0")/../.." && pwd)/.venv/bin:$PATH"
exec python3 -P "$(dirname "$0")/maxout/stages.py" "$@"
