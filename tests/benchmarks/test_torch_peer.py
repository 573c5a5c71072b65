"""The peer of `make bench` must do the same arithmetic, or its times mean nothing."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from cupresso.engine.solver import Solver
from cupresso.protos.prototxt import parse_solver

from support.backends import backend_named
from support.nets import assert_close
from support.training import ROOT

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


NETS = ["lenet", "cifar10_quick", "paper_mlp", "paper_conv", "cifar10_full", "resnet20", "lstm"]


@pytest.mark.parametrize("name", [*NETS, "googlenet", "mobilenet"])
def test_a_step_moves_the_weights_as_ours_does(module, name, folder):
    workloads, batch = module("workloads"), 32 if name == "lstm" else 8
    recipe = replace(workloads.RECIPES[name], records=batch)
    recipe = recipe if name in NETS else replace(recipe, image=(3, 96, 96))
    spec = workloads.without_tests(workloads.prepare(recipe, folder, noise=True))
    spec.base_lr = 0.01
    for layer in spec.net_param.layer:
        if layer.type == "Data":
            layer.data_param.batch_size = layer.data_param.num_records = batch
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
        if layer.param and layer.param[0].max_norm:
            layer.param[0].max_norm = 0.05  # so that it binds
    source = parse_solver(str(spec), "solver")
    ours = Solver(source, backend_named("cpu"))
    theirs = module("torch_peer").TorchTrainer(source, "cpu", channels_last=True)
    blobs = [blob for x in ours.net.layers if x.spec.type != "BatchNorm" for blob in x.blobs]

    def weights():
        pairs = zip(blobs, theirs.model.parameters(), strict=True)
        return [(ours.run.backend.read(a.data), b.detach().numpy().copy()) for a, b in pairs]

    before = weights()
    assert ours.step().loss() == pytest.approx(float(theirs.step()), rel=1e-4)
    for (our_start, their_start), (our_end, their_end) in zip(before, weights(), strict=True):
        step, expected = our_end - our_start, (their_end - their_start).reshape(our_end.shape)
        if name == "lstm" and len(step) == 1024:  # PyTorch has the output gate last.
            step = np.concatenate([np.split(step, 4)[n] for n in (0, 1, 3, 2)])
        assert_close(step, expected, 1e-1 if name in ("resnet20", "mobilenet") else 1e-2)
