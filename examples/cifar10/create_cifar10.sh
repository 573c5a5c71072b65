#!/bin/sh
# Converts the files from data/cifar10/get_cifar10.sh to two LMDBs and a mean file in this folder.
set -e
cd "$(dirname "$0")/../.."
PATH="$PWD/.venv/bin:$PATH"
example=examples/cifar10

# The old files stay in place until all the new ones are whole.
new=$(mktemp -d $example/.new.XXXXXX)
trap 'rm -rf "$new"' EXIT
trap 'exit 130' HUP INT TERM
convert_cifar_data data/cifar10 "$new" lmdb
compute_image_mean "$new/cifar10_train_lmdb" "$new/mean.binaryproto"

trap '' HUP INT TERM
for name in cifar10_train_lmdb cifar10_test_lmdb mean.binaryproto; do
  if [ -e $example/$name ]; then mv $example/$name "$new/old_$name"; fi
  mv "$new/$name" $example/$name
  echo "Created $example/$name"
done
