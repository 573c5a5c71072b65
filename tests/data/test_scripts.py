"""The shell scripts, run in a scratch copy of the checkout."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from cupresso.formats.databases.database import open_database
from cupresso.formats.models.blobs import read_mean
from cupresso.protos.prototxt import read_net, read_solver

from support.peers import external_data
from support.platforms import posix_only
from support.raw_data_sets import write_cifar, write_mnist

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "my checkout"
    launchers = [ROOT / "tools" / name for name in ("train", "test", "time")]
    for script in [*ROOT.glob("data/*/*.sh"), *ROOT.glob("examples/*/*.sh"), *launchers]:
        target = copy / script.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(script, target)
    return copy


def run(script, *arguments):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path}
    return subprocess.run([script, *arguments], env=environment, capture_output=True, text=True)


def count(database):
    return len(open_database(str(database), None))


@posix_only("a shell")
def test_create_mnist_replaces_databases_only_with_whole_ones(checkout):
    data, example = checkout / "data/mnist", checkout / "examples/mnist"
    write_mnist(data, "t10k", 3)
    for size in (4, 5):
        write_mnist(data, "train", size)
        assert run(example / "create_mnist.sh").returncode == 0
        assert count(example / "mnist_train_lmdb") == size

    before = set(example.iterdir())
    write_mnist(data, "train", 6)
    (data / "t10k-labels-idx1-ubyte").unlink()
    assert run(example / "create_mnist.sh").returncode == 1
    assert count(example / "mnist_train_lmdb") == 5
    assert set(example.iterdir()) == before


@posix_only("a shell")
def test_create_cifar10_makes_what_the_net_reads(checkout):
    write_cifar(checkout / "data/cifar10")
    assert run(checkout / "examples/cifar10/create_cifar10.sh").returncode == 0
    net = read_net(ROOT / "examples/cifar10/cifar10_quick_train_test.prototxt").message
    assert [count(checkout / layer.data_param.source) for layer in net.layer[:2]] == [15, 3]
    assert read_mean(checkout / net.layer[0].transform_param.mean_file).shape == (3, 32, 32)


@posix_only("a shell")
def test_launchers_and_train_scripts_pass_their_arguments_on(checkout):
    caffe = checkout / ".venv/bin/caffe"
    caffe.parent.mkdir(parents=True)
    caffe.write_text('#!/bin/sh\nIFS="|"; echo "$*"\n')
    caffe.chmod(0o755)
    for action in ("train", "test", "time"):
        assert run(checkout / "tools" / action, "a b").stdout == f"{action}|a b\n"
    assert run(checkout / "examples/mnist/train_lenet.sh", "a b").stdout == (
        "train|--solver=examples/mnist/lenet_solver.prototxt|a b\n"
    )
    first, second = run(checkout / "examples/cifar10/train_quick.sh", "--cpu").stdout.splitlines()
    solver = read_solver(ROOT / first.split("|")[1].removeprefix("--solver=")).message
    state = f"{solver.snapshot_prefix}_iter_{solver.max_iter}.solverstate.h5"
    assert first.endswith("|--cpu") and second.endswith(f"_lr1.prototxt|--snapshot={state}|--cpu")


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
@posix_only("a shell")
def test_get_scripts_fail_on_a_folder_without_the_data(checkout, tmp_path, name):
    result = run(checkout / f"data/{name}/get_{name}.sh", tmp_path)
    assert result.returncode == 1 and "no good copy" in result.stderr


@pytest.mark.external
def test_get_mnist_puts_the_files_where_create_mnist_looks(checkout):
    assert run(checkout / "data/mnist/get_mnist.sh", external_data() / "data/mnist").returncode == 0
    assert run(checkout / "examples/mnist/create_mnist.sh").returncode == 0
    assert count(checkout / "examples/mnist/mnist_train_lmdb") == 60_000


@pytest.mark.external
def test_lenet_is_caffes_lenet():
    real = read_net(external_data() / "corpus/BVLC__caffe/examples__mnist__lenet.prototxt")
    assert read_net(ROOT / "examples/mnist/lenet.prototxt").message == real.message
    training = read_net(ROOT / "examples/mnist/lenet_train_test.prototxt").message
    assert training.layer[2:-2] == real.message.layer[1:-1]
