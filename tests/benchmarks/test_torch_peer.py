"""The peer of `make bench` must do the same arithmetic, or its times mean nothing."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from cupresso.engine.solver import Solver
from cupresso.protos.prototxt import parse_solver

from support.backends import backend_named
from support.nets import assert_close
from support.training import ROOT, weights_of

pytestmark = pytest.mark.slow  # for PyTorch, which `make test` does not install


@pytest.fixture
def module(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 4, 5)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_way_to_write_maxout_takes_adjacent_channels(module, shape, channels_last):
    torch, maxouts = module("torch"), module("torch_choices")
    x = torch.randn(shape)
    expected = x.numpy().reshape(shape[0], 4, 3, *shape[2:]).max(2)
    if channels_last and x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    for way in maxouts._WAYS:
        np.testing.assert_array_equal(maxouts.Maxout(3, way)(x), expected)


@pytest.mark.parametrize("name", ["lenet", "cifar10_quick", "paper_mlp", "paper_conv"])
def test_a_step_moves_the_weights_as_ours_does(module, name, folder):
    workloads = module("workloads")
    recipe = replace(workloads.RECIPES[name], records=8)
    spec = workloads.without_tests(workloads.prepare(recipe, folder, noise=True))
    for layer in spec.net_param.layer:
        if layer.type == "Data":
            layer.data_param.batch_size, layer.data_param.num_records = 8, 8
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
        if layer.param and layer.param[0].max_norm:
            layer.param[0].max_norm = 0.05  # so that it binds
    source = parse_solver(str(spec), "solver")
    ours = Solver(source, backend_named("cpu"))
    theirs = module("torch_peer").TorchTrainer(source, "cpu", channels_last=True)
    before = weights_of(ours.net)
    ours.step()
    theirs.step()
    pairs = zip(weights_of(ours.net).items(), theirs.model.parameters(), strict=True)
    for (key, after), parameter in pairs:
        expected = parameter.detach().numpy().reshape(after.shape)
        assert_close(after - before[key], expected - before[key], 1e-2)
