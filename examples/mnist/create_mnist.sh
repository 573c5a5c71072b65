#!/bin/sh
# Converts the files from data/mnist/get_mnist.sh to a training and a test LMDB in this folder.
set -e
cd "$(dirname "$0")/../.."
PATH="$PWD/.venv/bin:$PATH"
data=data/mnist
example=examples/mnist

# The old databases stay in place until both new ones are whole.
new=$(mktemp -d $example/.new.XXXXXX)
trap 'rm -rf "$new"' EXIT
trap 'exit 130' HUP INT TERM
convert_mnist_data $data/train-images-idx3-ubyte $data/train-labels-idx1-ubyte "$new/mnist_train_lmdb"
convert_mnist_data $data/t10k-images-idx3-ubyte $data/t10k-labels-idx1-ubyte "$new/mnist_test_lmdb"

trap '' HUP INT TERM
for name in mnist_train_lmdb mnist_test_lmdb; do
  if [ -e $example/$name ]; then mv $example/$name "$new/old_$name"; fi
  mv "$new/$name" $example/$name
  echo "Created $example/$name"
done
