#!/bin/sh
# Usage: get_cifar10.sh [FOLDER_OR_URL]
# Puts CIFAR-10 beside this script, from the official address or a mirror unless a source is given.
here=$(dirname "$0")
PATH="$here/../../.venv/bin:$PATH"
exec python3 -P -m cupresso.tools.download cifar10 "$here" "$@"
