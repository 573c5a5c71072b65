"""A pytest plugin that notes which cases the layers of each passing test exercise.

It writes them to the JSON file that RECORDED_CASES names, by the tests' identifiers.
"""

import json
import os
from pathlib import Path

import pytest

from cupresso.layers.core.layer import Layer
from cupresso.protos import caffe_pb2 as pb

from support.random_nets.coverage import cases_of_layer

_recorded = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    cases, construct = set(), Layer.__init__

    def construct_and_note(layer, spec, *arguments):
        construct(layer, spec, *arguments)
        cases.update(cases_of_layer(spec))
        cases.add(f"{spec.type} with {len(spec.top)} tops")
        cases.add(f"{spec.type} in {pb.Phase.Name(layer.spec.phase)}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layer, "__init__", construct_and_note)
        result = yield  # This raises if the test fails or skips.
    _recorded[item.nodeid] = sorted(cases)
    return result


def pytest_sessionfinish():
    Path(os.environ["RECORDED_CASES"]).write_text(json.dumps(_recorded))
