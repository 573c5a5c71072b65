"""The peer of `make bench` must do the same arithmetic, or its times mean nothing."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from cupresso.engine.solver.nets import build_train_net
from cupresso.engine.solver.solver import Solver
from cupresso.layers.core.context import Session
from cupresso.protos.prototxt import parse_solver

from support.backends import backend_named
from support.nets import assert_close

pytestmark = pytest.mark.slow  # for PyTorch, which `make test` does not install


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 4, 5)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_way_to_write_maxout_takes_adjacent_channels(module, torch, shape, channels_last):
    maxouts = module("torch_choices")
    x = torch.randn(shape)
    expected = x.numpy().reshape(shape[0], 4, 3, *shape[2:]).max(2)
    if channels_last and x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    for way in maxouts._WAYS:
        np.testing.assert_array_equal(maxouts.Maxout(3, way)(x), expected)


# The side of the images of the nets that are too large to train at theirs in a test.
SMALLER = {"vgg16": 32, "alexnet": 67, "googlenet": 64, "mobilenet": 64, "resnet50": 64}
NETS = ["lenet", "cifar10_quick", "paper_mlp", "paper_conv", "cifar10_full", "resnet20", "lstm"]
NETS += ["cifar10_fast", *SMALLER]


def test_every_published_net_is_checked(module):
    assert sorted(NETS) == sorted(module("workloads").RECIPES)


# Nets of other kinds, with small images
VARIED = {"deeplab": (3, 33, 33), "c3d": (48, 16, 16), "unet": (3, 16, 16), "densenet": (3, 8, 8)}
VARIED |= {"language": (1, 1, 5)}
VARIED |= {"long_kernels": (6, 1, 64), "generated/3": (3, 40, 40), "generated/4": (3, 40, 40)}


@pytest.mark.parametrize("name", [*NETS, *VARIED])
def test_a_step_moves_the_weights_as_ours_does(module, torch, name, folder, request):
    """Both use float64. In float32, rounding flips ReLUs, which moves deep nets' steps by 5%."""
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    workloads, batch = module("workloads"), 32 if name == "lstm" else 4
    if name in VARIED:
        recipe = replace(
            module("varied_nets").recipe_of(name, 0), image=VARIED[name], records=batch
        )
    else:
        recipe = replace(workloads.RECIPES[name], records=batch)
    if name in SMALLER:
        recipe = replace(recipe, image=(3, SMALLER[name], SMALLER[name]))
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
    ours = Solver(source, backend_named("float64"))
    theirs = module("torch_peer").TorchTrainer(source, "cpu", channels_last=True)
    blobs = [blob for x in ours.net.layers if x.spec.type != "BatchNorm" for blob in x.blobs]

    def weights():
        pairs = zip(blobs, theirs.model.parameters(), strict=True)
        return [(ours.session.backend.read(a.data), b.detach().numpy().copy()) for a, b in pairs]

    before = weights()
    ours.step()
    assert ours.executor.loss() == pytest.approx(float(theirs.step()), rel=1e-6)
    for (our_start, their_start), (our_end, their_end) in zip(before, weights(), strict=True):
        step, expected = our_end - our_start, (their_end - their_start).reshape(our_end.shape)
        if len(step) == {"lstm": 1024, "language": 800}.get(
            name
        ):  # PyTorch has the output gate last.
            step = np.concatenate([np.split(step, 4)[n] for n in (0, 1, 3, 2)])
        # A bias that leads linearly into a BatchNorm has only rounding errors for a gradient.
        if max(abs(step).max(), abs(expected).max()) > 1e-15:
            assert_close(step, expected, 1e-5)


@pytest.mark.parametrize("name", NETS)
def test_a_twin_has_our_nets_parameters_and_sizes(module, torch, name, folder):
    workloads = module("workloads")
    recipe = replace(workloads.RECIPES[name], records=1)
    spec = workloads.prepare(recipe, folder, noise=True)
    spec.net_param.layer[0].data_param.ClearField("num_records")
    source = parse_solver(str(spec), "solver")
    net = build_train_net(source, Session(backend_named("reference")))
    weighted = [node for node in net.nodes if node.layer.blobs]
    ours = [x.shape for n in weighted if n.layer.spec.type != "BatchNorm" for x in n.layer.blobs]
    kinds = "Convolution", "InnerProduct"
    our_tops = [node.tops[0].shape for node in weighted if node.layer.spec.type in kinds]

    tops = []
    with torch.device("meta"):  # Shapes alone are computed.
        twin = module("torch_twins").model_for(name)
        for layer in twin.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.register_forward_hook(lambda _, __, top: tops.append(tuple(top.shape)))
        twin(torch.empty(net.nodes[0].tops[0].shape))
    # PyTorch's LSTM has a second bias.
    sizes = [x.numel() for key, x in twin.named_parameters() if "bias_hh" not in key]
    assert sorted(sizes) == sorted(np.prod(shape) for shape in ours)
    assert sorted(tops) == sorted(our_tops)


def test_the_loader_holds_few_records_at_a_time(module, torch, folder):
    workloads = module("workloads")
    recipe = replace(workloads.RECIPES["cifar10_quick"], records=3000)
    spec = workloads.prepare(recipe, folder, noise=True).net_param.layer[0].data_param
    read_records = module("torch_peer")._read_records
    tracemalloc.start()  # It sees Python's and NumPy's memory, and not the tensors.
    images, labels = read_records(spec, torch.channels_last)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < images.numel() / 4
    generator = np.random.default_rng(0)
    expected = [generator.integers(0, 256, recipe.image, np.uint8) for _ in range(3000)]
    np.testing.assert_array_equal(images, expected)
    assert labels.tolist() == [n % 10 for n in range(3000)]
