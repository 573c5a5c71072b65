import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format
from PIL import Image

import caffe
import caffe.draw
from caffe.proto import caffe_pb2
from cupresso.tools import draw_net

from support.commands import run_main
from support.old_nets import V1
from support.training import ROOT

pytestmark = pytest.mark.usefixtures("folder")

LENET = ROOT / "examples/mnist/lenet_train_test.prototxt"
AWKWARD = ['a"];x->y;"', "<b>c</b>", "d|{e}", "f\\N\\", "g&amp;", "node", "h:i", "größe"]


def net_of(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


def edges(graph):
    """As pairs of the first lines of labels."""
    names = {n.get_name(): n.get("label").strip('"').split("\\n")[0] for n in graph.get_nodes()}
    return [(names[e.get_source()], names[e.get_destination()]) for e in graph.get_edges()]


def test_an_old_net_is_drawn_with_its_layers_and_left_as_it_was():
    net = net_of(V1.replace('name: "conv"', 'name: "C"').replace('name: "fc"', 'name: "F"'))
    graph = caffe.draw.get_pydot_graph(net, "LR")
    assert edges(graph) == [("input", "x"), ("x", "C"), ("C", "conv"), ("conv", "F"), ("F", "fc")]
    assert [edge.get("label") for edge in graph.get_edges()][2::2] == ['"2"', '"3"']
    assert not net.layer


@pytest.mark.parametrize(
    ("phase", "drawn"), [(None, "abcd"), (caffe.TRAIN, "acd"), (caffe.TEST, "bcd")]
)
def test_a_phase_leaves_out_the_layers_that_it_never_has(phase, drawn):
    rules = ["include { phase: TRAIN }", "exclude { phase: TRAIN }", 'include { stage: "s" }']
    rules.append('exclude { phase: TEST stage: "s" }')
    pairs = zip("abcd", rules, strict=True)
    net = net_of("".join(f'layer {{ name: "{name}" top: "x" {rule} }}' for name, rule in pairs))
    assert "".join(a for a, _ in edges(caffe.draw.get_pydot_graph(net, "LR", phase=phase))) == drawn


def test_labels_give_windows_and_rates():
    conv, pool = net_of("""
        layer { name: "c" type: "Convolution" param { lr_mult: 0.01 }
                convolution_param { kernel_h: 1 kernel_w: 7 stride: 2 } }
        layer { name: "p" type: "Pooling" pooling_param { pool: AVE kernel_size: 3 pad: 1 } }
    """).layer
    assert caffe.draw.get_layer_label(conv, "TB", display_lrm=True) == (
        '"c (Convolution) kernel size: 1x7 stride: 2 pad: 0 lr mult: 0.01, 1.0"'
    )
    assert caffe.draw.get_layer_label(pool, "LR") == (
        r'"p\n(Pooling AVE)\nkernel size: 3\nstride: 1\npad: 1"'
    )
    assert caffe.draw.get_edge_label(pool) == '""'
    assert caffe.draw.get_pooling_types_dict()[2] == "STOCHASTIC"
    with pytest.raises(ValueError, match='layer "p"'):
        caffe.draw.get_layer_lr_mult(pool)


def test_a_raw_file_needs_no_graphviz_and_a_picture_says_that_it_does(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert run_main(draw_net.main, LENET, "net.raw", "--rankdir", "TB", "--phase=TRAIN") == 0
    source = Path("net.raw").read_text()
    assert "rankdir=TB" in source
    assert "(Convolution)" in source
    assert "(Accuracy)" not in source
    assert run_main(draw_net.main, LENET, "net.png") == 1
    assert "apt-get install graphviz" in capsys.readouterr().err
    assert not Path("net.png").exists()


def test_without_pydot_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydot", None)
    with pytest.raises(caffe.CupressoError, match='the extra "draw"'):
        caffe.draw.draw_net(net_of(V1), "LR")


@pytest.mark.slow
def test_graphviz_shows_awkward_names_as_they_are():
    layers = [{"name": name, "type": "ReLU", "top": [name]} for name in AWKWARD]
    net = caffe_pb2.NetParameter(name='"\\', layer=layers)
    picture = ElementTree.fromstring(caffe.draw.draw_net(net, "LR", "svg"))
    shown = [text.text for text in picture.findall(".//{*}text")]
    assert sorted(shown) == sorted(AWKWARD * 2 + ["(ReLU)"] * len(AWKWARD))


@pytest.mark.slow
def test_the_ending_chooses_the_format(capsys):
    caffe.draw.draw_net_to_file(net_of(V1), "net.png")
    with Image.open("net.png") as picture:
        assert picture.format == "PNG"
        assert picture.width > picture.height
    assert run_main(draw_net.main, LENET, "net.pgn") == 1
    assert '"pgn" not recognized' in capsys.readouterr().err
