import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.protos import dialects
from cupresso.protos.prototxt import parse_net, parse_solver


@pytest.fixture(autouse=True)
def made_up_fork(monkeypatch):
    def settle(layer):
        if not layer.dialects:
            raise layer.needs_dialect("Squash has two meanings.", "made-up", "caffe")
        layer.spec.type = "TanH" if "made-up" in layer.dialects else "Sigmoid"

    monkeypatch.setitem(dialects.DIALECTS, "made-up", {"src/*.cpp": "Squash"})
    monkeypatch.setitem(dialects.MEANINGS, "Squash", settle)
    monkeypatch.setitem(dialects.TYPE_SPELLINGS, "Dense", "InnerProduct")
    monkeypatch.setitem(dialects.FIELD_SPELLINGS, "layer.dense_param", "inner_product_param")
    monkeypatch.setitem(dialects.FIELD_SPELLINGS, "inner_product_param.units", "num_output")
    monkeypatch.setitem(dialects.FIELD_SPELLINGS, "layer.input", "bottom")
    yield
    caffe.set_dialect()


SQUASH = 'layer { name: "s" type: "Squash" }'


def test_other_spellings_read_as_ours_and_keep_their_lines():
    theirs = 'layer { type: "Dense" input: ["a", "b"]\n dense_param {\n units: 3 } }'
    ours = 'layer { type: "InnerProduct" bottom: ["a", "b"] inner_product_param { num_output: 3 } }'
    net = parse_net(theirs, known_types={"InnerProduct"})
    assert net.message == parse_net(ours).message
    assert net.place.child("layer").child("inner_product_param").child("num_output").line == 3


def test_settings_that_choose_a_kernel_draw_one_warning(caplog):
    layer = "layer { convolution_param { %s num_output: 2 } }\n"
    text = 'name: "n"\nengine: "MKL"\n' + layer % "engine: MKL2017 cudnn_math_override: 1" * 2
    assert parse_net(text, "n").message == parse_net('name: "n"' + layer % "" * 2).message
    (warning,) = caplog.messages
    assert warning.startswith("n:2: ignoring engine, cudnn_math_override,")


def test_the_nets_own_dialect_comes_before_the_chosen_one():
    caffe.set_dialect("made-up")
    assert parse_net(SQUASH).message.layer[0].type == "TanH"
    assert parse_net('dialect: "Caffe"' + SQUASH).message.layer[0].type == "Sigmoid"
    assert parse_solver(f"net_param {{ {SQUASH} }}").message.net_param.layer[0].type == "TanH"


def test_an_ambiguous_layer_says_how_to_choose():
    with pytest.raises(CupressoError, match=r'n:1: layer "s": Squash has two.*--dialect=made-up'):
        parse_net(SQUASH, "n")


def test_a_misspelt_dialect_is_an_error():
    with pytest.raises(CupressoError, match=r'n:1: unknown dialect "madeup". Did you mean "made-'):
        parse_net('dialect: "madeup"', "n")
