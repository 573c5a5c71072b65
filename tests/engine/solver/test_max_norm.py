import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.nets import assert_close, layer
from support.training import (
    XAVIER,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    solver_text,
    weights_of,
    write_noise,
)

FILTERS = f"convolution_param {{ num_output: 6 group: 2 kernel_size: 3 {XAVIER} }}"
# For each layer: its type, its settings, and its weights as one row for each output.
LAYERS = {
    "rows": ("InnerProduct", f"inner_product_param {{ num_output: 6 {XAVIER} }}", lambda w: w),
    "transposed": (
        "InnerProduct",
        f"inner_product_param {{ num_output: 6 transpose: true {XAVIER} }}",
        np.transpose,
    ),
    "filters": ("Convolution", FILTERS, lambda w: w.reshape(6, -1)),
    "deconvolution": ("Deconvolution", FILTERS, lambda w: w.reshape(6, -1)),
}


@pytest.fixture(autouse=True)
def records(folder):
    write_noise("db")


def net_with(name, param):
    kind, settings, _ = LAYERS[name]
    first = layer(kind, f"param {{ {param} }} {settings}", "data", "first", "first")
    return data_layer() + first + dense("scores", "first") + loss_layer("scores")


def after_a_step(net, backend):
    solver = build_solver(net, backend)
    solver.step()
    return weights_of(solver.net), solver.session.backend.read(solver.optimiser.arena.history[0])


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("name", LAYERS)
def test_long_rows_shrink_to_the_limit_and_nothing_else_changes(name, backend):
    as_rows = LAYERS[name][-1]
    free, free_history = after_a_step(net_with(name, ""), backend)
    rows = as_rows(free.pop("first 0"))
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    limit = np.median(norms)
    limited, history = after_a_step(net_with(name, f"max_norm: {limit}"), backend)
    assert_close(as_rows(limited.pop("first 0")), rows * np.minimum(1, limit / norms))
    assert_close(limited, free)
    assert_close(history, free_history)


def test_a_deconvolutions_output_takes_weights_from_every_channel():
    net = net_with("deconvolution", "max_norm: 0.01").replace("group: 2", "")
    weights = after_a_step(net, "reference")[0]["first 0"]
    assert_close(np.sqrt((weights**2).sum((0, 2, 3))), np.full(6, 0.01))


def test_pycaffes_solver_applies_it_too(folder):
    (folder / "net.prototxt").write_text(net_with("rows", "max_norm: 0.1"))
    (folder / "solver.prototxt").write_text(solver_text())
    solver = caffe.get_solver("solver.prototxt")
    solver.step(1)
    assert_close(np.linalg.norm(solver.net.params["first"][0].data, axis=1), np.full(6, 0.1))


@pytest.mark.parametrize("limit", ["-1", "nan"])
def test_an_impossible_limit_is_refused(limit):
    with pytest.raises(CupressoError, match=f'layer "first": max_norm is {limit}'):
        build_solver(net_with("rows", f"max_norm: {limit}"))
