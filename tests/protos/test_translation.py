import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.protos import dialects
from cupresso.protos.foreign import fields_of
from cupresso.protos.prototxt import parse_net, parse_solver
from cupresso.tools import upgrade_net_proto_text
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import input_layers, layer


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
    conv = "layer { convolution_param { %s num_output: 2 } }\n"
    text = 'name: "n"\nengine: "MKL"\n' + conv % "engine: MKL2017 cudnn_math_override: 1" * 2
    assert parse_net(text, "n").message == parse_net('name: "n"' + conv % "" * 2).message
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


def test_a_solver_that_reads_one_net_twice_warns_once(tmp_path, capsys):
    net, solver = tmp_path / "net", tmp_path / "solver"
    net.write_text(
        "default_forward_type: FLOAT16 "
        + input_layers({"x": (1,)})
        + layer("ReLU", "forward_math: FLOAT cudnn_math_override: 0")
    )
    solver.write_text(
        f'net: "{net.as_posix()}" base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 1'
    )
    assert run_main(main, "train", "--cpu", "--solver", solver) == 0
    assert capsys.readouterr().err.count("ignoring") == 1


def test_a_class_of_the_users_gets_its_layer_as_it_was_written():
    text = 'layer { type: "Squash" dense_param { units: 2 } }'
    (spec,) = parse_net(text, own_types={"Squash"}).message.layer
    assert (spec.type, fields_of(spec)) == ("Squash", {"dense_param": {"units": 2}})


def test_upgrading_a_net_keeps_its_forks_names(tmp_path):
    (tmp_path / "old").write_text(SQUASH)
    assert run_main(upgrade_net_proto_text.main, tmp_path / "old", tmp_path / "new") == 0
    assert 'type: "Squash"' in (tmp_path / "new").read_text()


def test_a_misspelt_dialect_is_an_error():
    with pytest.raises(CupressoError, match=r'n:1: unknown dialect "madeup". Did you mean "made-'):
        parse_net('dialect: "madeup"', "n")
