"""A pass that repeats the latest one takes a short cut, which must notice every change."""

import numpy as np
import pytest

from cupresso.engine.execution.inference import Inference
from cupresso.errors import CupressoError

from support.backends import backend_named
from support.nets import assert_close, build_net

NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3] } } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 4 bias_term: false weight_filler { type: "gaussian" } } }
layer { name: "z" type: "TanH" bottom: "y" top: "z" }
"""


def test_repeated_passes_follow_inputs_shapes_outputs_weights_and_devices():
    net, generator = build_net(NET, backend="cpu"), np.random.default_rng(0)
    net.fill()
    inference, weights = Inference(net), net.layers[1].blobs[0].data
    x, y, z = (node.tops[0] for node in net.nodes)

    def check_twice(rows, wanted):
        for _ in range(2):
            given = generator.normal(size=(rows, 3)).astype(np.float32)
            product = given @ net.backend.read(weights).T
            (found,) = inference.run({x: given}, (wanted,))
            assert_close(found, product if wanted is y else np.tanh(product), 1e-5)

    for rows, wanted in [(2, z), (5, z), (2, z), (2, y), (2, z)]:
        check_twice(rows, wanted)
    net.backend.write(weights, generator.normal(size=weights.shape))
    check_twice(2, z)
    with pytest.raises(CupressoError):
        inference.run({x: np.zeros((50, 7), np.float32)}, (z,))
    check_twice(2, z)
    net.context.session.move_to(backend_named("reference"))
    check_twice(2, z)
