import math

import pytest

from cupresso.errors import CupressoError
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos import prototxt
from cupresso.protos.dialects import FIELD_SPELLINGS, IGNORED_SETTINGS
from cupresso.protos.place import SourceLocation
from cupresso.protos.prototxt import parse_net, parse_solver, read_net, read_solver

from support.corpus import corpus_entries
from support.peers import run_real_caffe

NET = """\
name: "tiny"  # A comment with a { and a "
layer { name: "data" type: "Input" top: "data" }
layer {
  name: "conv" type: "Convolution"
  bottom: "data"
  convolution_param {
    kernel_size: [3,
                  5]
  }
}
"""

ODD_SYNTAX = r"""
name: 'a' "b" 'c\?\x41\101\"#'
layer: < name: "größe"; top: ["x", 'y'], loss_weight: [1e-1f, - 2, .5, -inf] bottom: []
  phase: 1 propagate_down: [t, False, 1]
  convolution_param { num_output: 010 group: 0x10 axis: - # the sign stands alone
    1 } >
layer [{ name: "second" }, { name: "third" }];
"""


def refusal(function, *arguments):
    with pytest.raises(CupressoError) as caught:
        function(*arguments)
    return str(caught.value)


def test_all_of_the_text_syntax_is_understood():
    net = parse_net(ODD_SYNTAX).message
    assert net.name == 'abc?AA"#'
    assert [layer.name for layer in net.layer] == ["größe", "second", "third"]
    assert net.layer[0] == pb.LayerParameter(
        name="größe",
        top=["x", "y"],
        loss_weight=[0.1, -2, 0.5, -math.inf],
        phase=pb.TEST,
        propagate_down=[True, False, True],
        convolution_param=pb.ConvolutionParameter(num_output=8, group=16, axis=-1),
    )


@pytest.mark.caffe
def test_real_caffe_reads_the_odd_syntax_the_same_way(tmp_path):
    (tmp_path / "odd").write_text(ODD_SYNTAX, encoding="utf-8")
    run_real_caffe("upgrade_net_proto_text", "odd", "plain", cwd=tmp_path)
    assert read_net(tmp_path / "plain").message == read_net(tmp_path / "odd").message


@pytest.mark.parametrize(
    "content",
    [
        NET.encode("utf-8-sig"),
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.replace("A comment", "卷积層").encode("gbk"),
        NET.replace("A comment", "Größe\x85\x0c").encode("latin-1"),
    ],
    ids=["bom", "crlf", "cr", "gbk", "latin-1"],
)
def test_files_are_read_as_people_save_them(tmp_path, content):
    path = tmp_path / "réseau 1.prototxt"
    path.write_bytes(content)
    net = read_net(path)
    assert net.message == parse_net(NET).message
    assert str(net.place.child("layer", 1)) == f"{path}:3"


def test_places_follow_fields_and_stop_at_the_nearest_one_present():
    root = parse_net(NET, "n").place
    settings = root.child("layer", 1).child("convolution_param")
    assert str(root) == "n"
    assert str(root.child("layer")) == "n:2"
    assert str(settings.child("kernel_size", 1)) == "n:8"
    assert str(settings.child("weight_filler").child("kernel_size")) == "n:6"
    assert str(root.child("layer", 2)) == "n"
    assert str(SourceLocation.unknown("made").child("layer")) == "made"


def test_places_reach_into_a_net_inside_a_solver():
    place = parse_solver(f"base_lr: 1\nnet_param {{\n{NET}}}", "s").place
    assert str(place.child("net_param").child("layer", 1).child("bottom")) == "s:7"


def test_unknown_field_names_line_layer_and_likely_spelling():
    assert refusal(parse_net, NET.replace("kernel", "kernal"), "n") == (
        'n:7: layer "conv": unknown field "kernal_size" in convolution_param. '
        'Did you mean "kernel_size"?'
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('layer {\n botom: "a"\n name: "late" }', 'n:2: layer "late": unknown field "botom"'),
        ("layer { pool_param {} }", 'Did you mean "pooling_param"?'),
        ("layer { spatial_transformer_param {} }", "may come from a fork"),
        ("layer { dropout_ratio: 0.5 }", "It belongs in dropout_param"),
        ('layer { name: "a"\nlayer { name: "b" }', 'n:2: layer "a": unknown field "layer" in'),
        ("layer {\nlayer { }", 'is a "}" missing above?'),
        ('layer { }\n top: "a" }', 'is there a "}" too many'),
        ('\nlayer {\n name: "a"\n\n', 'n:2: layer "a": "layer" is never closed'),
        ("layer { relu_param { }", '"layer" is never closed'),
        ("layer {", '"layer" is never closed'),
        ("layer { }\n}", 'n:2: expected a field name, got "}". Remove it'),
        ('name: "a"\n// note', 'n:2: expected a field name, got "/". Comments start with "#".'),
        ('name: "a"\nname: "b"', 'n:2: "name" is given twice'),
        ("state { }\nstate { }", 'n:2: "state" is given twice'),
        ('name = "a"', 'expected ":" after "name"'),
        ('name: "a\nlayer {}', 'n:1: the string of "name" has no closing quote'),
        ("name: “a”", '"name" takes a string in straight quotes, got “'),
        ("name:", "got nothing"),
        ('name: ["a"]', '"name" takes one value, not a list'),
        ("input_dim: [1 2]", 'expected "," or "]"'),
        ("input_dim: 1.5", '"input_dim" takes a 32-bit integer, got 1.5.'),
        ("input_dim: 4294967296", "takes a 32-bit integer, got 4294967296."),
        ("input_dim { }", "got a block"),
        ("state: 3", '"state" takes a block in { }, got 3.'),
        ("state { phase: train }", 'takes one of TRAIN, TEST, got train. Did you mean "TRAIN"?'),
        ('state { phase: "TEST" }', "Remove the quotes."),
        ("layer {}\nlayer {\n clip_param { min: 0 } }", 'n:3: clip_param needs a value for "max"'),
        (r'layer { data_param { source: "D:\Users\x\db" } }', "forward slashes"),
        (r'layer { data_param { source: "data\train" } }', "forward slashes"),
        ('layer { data_param { source: "data\\"\n} }', "forward slashes"),
        (r'name: "\377"', "do not spell UTF-8"),
        ('net: "a" base_lr: 1', "n: expected a net, but this is a solver"),
        ("layer {" * 10_000, "nested deeper than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_explained(text, expected):
    assert expected in refusal(parse_net, text, "n")


def test_doubled_backslashes_are_one_backslash():
    assert parse_solver(r'net: "D:\\nets\\数据"').message.net == "D:\\nets\\数据"


def test_a_net_is_not_taken_for_a_solver():
    assert "expected a solver, but this is a net" in refusal(parse_solver, NET)


def test_files_that_are_no_prototxt_are_named(tmp_path, monkeypatch):
    path = tmp_path / "file"
    assert refusal(read_net, path) == f"{path}: no such file."
    assert "this is a folder" in refusal(read_net, tmp_path)
    assert "working directory" in refusal(read_net, "absent.prototxt")
    path.touch()
    assert "the file is empty" in refusal(read_net, path)
    path.write_bytes(NET.encode("utf-16"))
    assert "save the text as UTF-8" in refusal(read_net, path)
    path.write_bytes(pb.NetParameter(layer=[{"blobs": [{"data": [0.3]}]}]).SerializeToString())
    assert "binary" in refusal(read_solver, path)
    path.write_bytes('name: "größe"'.encode("latin-1"))
    assert refusal(read_net, path) == f"{path}:1: a string is not UTF-8. Save the file as UTF-8."
    monkeypatch.setattr(prototxt, "MAX_BYTES", 4)
    assert "larger than the limit" in refusal(read_net, path)


def test_every_cut_or_gap_in_a_net_parses_or_is_refused_with_a_line():
    for index in range(len(ODD_SYNTAX)):
        for text in (ODD_SYNTAX[:index], ODD_SYNTAX[:index] + ODD_SYNTAX[index + 1 :]):
            try:
                parse_net(text, "n")
            except CupressoError as error:
                assert 1 <= int(str(error).split(":")[1]) <= text.count("\n") + 1


@pytest.mark.external
def test_corpus_parses_wherever_caffe_does_and_fails_on_the_same_line():
    entries, kinds = corpus_entries(), pb.DESCRIPTOR.message_types_by_name.values()
    fields = {name for kind in kinds for name in kind.fields_by_name}
    fields |= {path.rpartition(".")[2] for path in (*IGNORED_SETTINGS, *FIELD_SPELLINGS)}
    assert len(entries) > 200
    for entry in entries:
        read = read_solver if entry["kind"] == "solver" else read_net
        path, verdict = entry["path"], entry["caffe_parses"]
        if verdict == "yes" or "non ascii codepoint 239" in verdict:  # Caffe trips over a BOM.
            assert read(path).message.ByteSize() > 0
        elif 'Unknown enumeration value of "CROP"' in verdict:  # We read that type, but not this.
            assert "values: type: MULTI_STAGE_MEANFIELD (line 132)," in refusal(read, path)
        elif "has no field named" not in verdict:  # which may be one of a fork that we have
            line = int(refusal(read, path).removeprefix(f"{path}:").split(":")[0])
            # Caffe reports the token after the faulty one, which may be on a later line.
            assert 0 <= int(verdict.split(":")[1]) - line <= 2, path
        elif (field := verdict.split('"')[-2]) not in fields:
            assert f'unknown field "{field}"' in refusal(read, path)


@pytest.mark.parametrize(
    ("block", "field", "age"),
    [
        ("layers", 'type: "Input"', "new"),
        ("layers", "param { lr_mult: 1 }", "new"),
        ("layers", "batch_norm_param { }", "new"),
        ("layer", "type: INNER_PRODUCT", "old"),
        ("layer", "blobs_lr: 1", "old"),
        ("layer", 'param: "shared"', "old"),
    ],
)
def test_old_and_new_syntax_in_one_layer_is_called_that(block, field, age):
    message = f'^net:2: layer "a": this mixes old and new syntax: .* is {age}.* "{block}" block'
    for known_types in (None, ["ReLU"]):
        with pytest.raises(CupressoError, match=message):
            parse_net(f'{block} {{ name: "a"\n{field} }}', "net", known_types)
