import pytest

from support.nets import check_backends_agree, check_gradients
from support.new_layers import NEW_LAYER_CASES

pytestmark = pytest.mark.parametrize("case", NEW_LAYER_CASES, ids=lambda case: case.name)


def test_gradients_match_finite_differences(case):
    check_gradients(case.text, case.inputs, case.skip)


def test_back_ends_agree(case):
    check_backends_agree(case.text, case.inputs)
