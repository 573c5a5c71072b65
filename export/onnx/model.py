"""Serialises a graph as an ONNX model, and opens it in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import __version__
from ...errors import CupressoError
from ...extras import import_optional
from .graph import FLOAT, Graph

OPSET = 17
Ports = Mapping[str, Sequence[int | str | None]]  # sizes, or names for the dynamic axes


def import_onnx() -> tuple[Any, Any]:
    onnx = import_optional("onnx", "onnx", "Export")
    return onnx, import_optional("onnxruntime", "onnx", "Export")


def serialised(graph: Graph, name: str, inputs: Ports, outputs: Ports) -> bytes:
    onnx, _ = import_onnx()
    if sum(array.nbytes for array in graph.constants.values()) > 0.99 * 2**31:
        raise CupressoError("The weights do not fit into an ONNX file, which holds 2 GiB.")
    model = onnx.helper.make_model_gen_version(
        _proto(graph, name or "net", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="cupresso",
        producer_version=__version__,
    )
    return bytes(model.SerializeToString())


def session_for(content: bytes) -> Any:
    _, runtime = import_onnx()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors come as exceptions too.
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _proto(graph: Graph, name: str, inputs: Ports, outputs: Ports) -> Any:
    onnx, _ = import_onnx()
    nodes = []
    for operation in graph.operations:
        attributes = {key: _attribute(value) for key, value in operation.attributes.items()}
        ports = operation.inputs, operation.outputs
        nodes.append(
            onnx.helper.make_node(operation.kind, *ports, operation.outputs[0], **attributes)
        )
    declared = (
        [onnx.helper.make_tensor_value_info(port, FLOAT, shape) for port, shape in each.items()]
        for each in (inputs, outputs)
    )
    constants = [onnx.numpy_helper.from_array(x, key) for key, x in graph.constants.items()]
    return onnx.helper.make_graph(nodes, name, *declared, constants)


def _attribute(value: Any) -> Any:
    if isinstance(value, Graph):  # the body of a Scan, whose values are all (streams, features)
        inputs, outputs = (dict.fromkeys(x, (None, None)) for x in (value.inputs, value.outputs))
        return _proto(value, value.name(), inputs, outputs)
    return np.asarray(value).tolist() if isinstance(value, tuple | list) else value
