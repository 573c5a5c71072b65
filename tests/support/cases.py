"""One layer with its inputs and its formula, and the checks that every such case gets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import LayerHarness, check_backends_agree, check_gradients, layer, run_layers
from support.real_caffe import pass_job, run_jobs


@dataclass(frozen=True)
class Case:
    """`formula` takes the inputs and then the parameters, and gives the top or a list of them."""

    kind: str
    settings: str
    inputs: list
    formula: Callable
    tops: int = 1
    constant: tuple = ()  # the numbers of the inputs that get no gradient
    parameters: list | None = field(default=None, kw_only=True)  # given ones get no gradient

    def __str__(self):
        return f"{self.kind} {self.settings} {[np.shape(x) for x in self.inputs[:3]]}"

    def named_inputs(self, name):
        return {f"{name}_x{number}": x for number, x in enumerate(self.inputs)}

    def text(self, name, bottoms=None):
        tops = " ".join(f"{name}_y{number}" for number in range(self.tops))
        return layer(
            self.kind, self.settings, " ".join(bottoms or self.named_inputs(name)), tops, name
        )

    @property
    def is_differentiable(self):
        return len(self.constant) < len(self.inputs) or self.kind in ("Embed", "Parameter")


class CaseChecks:
    """A test class derives from this, and lists its `cases` and those `for_caffe`.

    The emulator is slow, so only the cases `on_gpu` run there unless slow tests are wanted.
    """

    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self.cases, ids=str)

    def test_tops_follow_the_formula_and_gradients_the_slope(self, case):
        _check_formula_and_gradients(case)

    @pytest.mark.parametrize("channels_last", [False, True])
    def test_the_cpu_agrees_with_the_reference(self, channels_last):
        _check_agreement(self.cases, ["reference", "cpu"], channels_last)

    @pytest.mark.parametrize("chosen", ["on_gpu", pytest.param("cases", marks=pytest.mark.slow)])
    def test_the_gpu_agrees_with_the_reference(self, chosen):
        _check_agreement(getattr(self, chosen), ["cuda"], channels_last=True)

    @pytest.mark.caffe
    def test_real_caffe_agrees(self, tmp_path):
        _check_against_caffe(self.for_caffe, tmp_path)


def _check_formula_and_gradients(case):
    text, inputs, given = case.text("it"), case.named_inputs("it"), {"it": case.parameters}
    if case.is_differentiable:
        skip = [f"it_x{number}" for number in case.constant]
        skip += [("it", index) for index in range(len(case.parameters or []))]
        result = check_gradients(text, inputs, skip, parameters=given)
    else:
        result = run_layers(text, inputs, "float64")
    assert not any(f"it_x{number}" in result.gradients for number in case.constant)
    arrays = [np.asarray(x, float) for x in case.inputs]
    expected = case.formula(*arrays, *result.parameters.get("it", []))
    for number, top in enumerate(expected if isinstance(expected, list) else [expected]):
        assert result.tops[f"it_y{number}"].shape == np.shape(top)
        np.testing.assert_allclose(result.tops[f"it_y{number}"], top, 1e-6, 1e-7)


def _check_agreement(cases, backends, channels_last):
    """All in one net. With `channels_last`, images come from a pooling that changes nothing."""
    text, inputs, parameters = "", {}, {}
    for number, case in enumerate(cases):
        name, bottoms = f"case{number}", []
        for bottom, x in case.named_inputs(name).items():
            inputs[bottom] = x
            if channels_last and np.ndim(x) == 4:
                settings = "pooling_param { pool: AVE kernel_size: 1 }"
                text += layer("Pooling", settings, bottom, f"{bottom}_pool", f"{bottom}_pool")
                bottom += "_pool"
            bottoms.append(bottom)
        text += case.text(name, bottoms)
        parameters[name] = case.parameters
    result = check_backends_agree(text, inputs, backends, parameters=parameters)
    if channels_last:
        plain = "".join(case.text(f"case{number}") for number, case in enumerate(cases))
        _compare(
            run_layers(plain, inputs, "float64", parameters=parameters).arrays(), result.arrays()
        )


def _check_against_caffe(cases, folder):
    """Caffe aborts if it is asked for the gradient of an index, so nothing forces those."""
    rigs = [
        LayerHarness(
            case.text("it"),
            case.named_inputs("it"),
            "cpu",
            parameters={"it": case.parameters},
            force=not case.constant or case.kind == "Crop",
        )
        for case in cases
    ]
    results = run_jobs([pass_job(harness) for harness in rigs], folder)
    for case, harness, theirs in zip(cases, rigs, results, strict=True):
        _compare(harness.run().arrays(), theirs, str(case))


def check_error(kind, settings, shapes, message, tops="y"):
    inputs = {f"x{number}": np.zeros(shape) for number, shape in enumerate(shapes)}
    with pytest.raises(CupressoError) as caught:
        run_layers(layer(kind, settings, " ".join(inputs), tops), inputs)
    assert str(caught.value).startswith('net.prototxt:1: layer "layer": ')
    assert message in str(caught.value)


def _compare(actual, expected, label=""):
    for name, array in actual.items():
        assert array.shape == expected[name].shape, f"{label}: {name}"
        np.testing.assert_allclose(array, expected[name], 1e-4, 1e-5, err_msg=f"{label}: {name}")
