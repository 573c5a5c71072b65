from pathlib import Path

import pytest
from google.protobuf import text_format

from cupresso.protos import caffe_pb2 as pb
from cupresso.tools import (
    upgrade_net_proto_binary,
    upgrade_net_proto_text,
    upgrade_solver_proto_text,
)

from support.commands import run_main
from support.corpus import corpus_entries
from support.old_nets import EVERY_V0, EVERY_V1_OF_CAFFE, TODAY, V0, V1, old_weights
from support.peers import external_data, run_real_caffe

pytestmark = pytest.mark.usefixtures("folder")


def upgraded(tool, content):
    Path("new").unlink(missing_ok=True)
    Path("old").write_bytes(content)
    assert run_main(tool.main, "old", "new") == 0
    return Path("new").read_bytes()


def assert_same_as_caffe(tool, content, label=None):
    ours = upgraded(tool, content)
    run_real_caffe(tool.__name__.rpartition(".")[2], "old", "theirs", cwd=".")
    assert ours == Path("theirs").read_bytes(), label


def test_a_net_is_written_in_todays_form_and_then_stays_as_it_is():
    new = upgraded(upgrade_net_proto_text, V0.encode())
    assert text_format.Parse(new, pb.NetParameter()) == text_format.Parse(TODAY, pb.NetParameter())
    assert upgraded(upgrade_net_proto_text, new) == new


def test_a_solver_is_written_in_todays_form():
    new = upgraded(upgrade_solver_proto_text, b"solver_type: ADAM base_lr: 0.01")
    assert new == b'base_lr: 0.01\ntype: "Adam"\n'


@pytest.mark.parametrize("version", [0, 1])
def test_weights_keep_their_values(version):
    content, arrays = old_weights(version)
    net = pb.NetParameter.FromString(upgraded(upgrade_net_proto_binary, content))
    assert [layer.type for layer in net.layer] == ["Convolution", "InnerProduct"]
    assert list(net.layer[1].blobs[0].data) == pytest.approx(arrays["fc"][0].ravel())


@pytest.mark.parametrize(
    ("tool", "content", "arguments", "words"),
    [
        (upgrade_net_proto_text, V1.encode(), ["old"], "Expected 2 arguments"),
        (upgrade_net_proto_text, old_weights(1)[0], ["old", "old"], "binary"),
        (upgrade_net_proto_text, V1.encode(), ["old", "no/new"], "there is no folder"),
        (upgrade_solver_proto_text, V1.encode(), ["old", "old"], "this is a net"),
        (upgrade_net_proto_binary, V1.encode(), ["old", "old"], "it is a text file"),
        (upgrade_net_proto_binary, old_weights(1)[0][:-9], ["old", "old"], "truncated"),
    ],
    ids=range(6),
)
def test_a_mistake_exits_1_and_writes_nothing(tool, content, arguments, words, capsys):
    Path("old").write_bytes(content)
    assert run_main(tool.main, *arguments) == 1
    assert words in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"old": content}


@pytest.mark.caffe
def test_every_old_field_is_upgraded_to_the_bytes_that_caffe_writes():
    for text in (V0, V1, EVERY_V0, EVERY_V1_OF_CAFFE):
        assert_same_as_caffe(upgrade_net_proto_text, text.encode())
    for version in (0, 1):
        assert_same_as_caffe(upgrade_net_proto_binary, old_weights(version)[0])


@pytest.mark.caffe
@pytest.mark.external
def test_every_old_public_file_is_upgraded_to_the_bytes_that_caffe_writes():
    count = 0
    for entry in corpus_entries():
        content = entry["path"].read_bytes()
        is_old = entry["syntax"] != "current" or b"input:" in content or b"BatchNorm" in content
        if is_old and entry["caffe_parses"] == "yes":
            is_solver = entry["kind"] == "solver"
            tool = upgrade_solver_proto_text if is_solver else upgrade_net_proto_text
            assert_same_as_caffe(tool, content, entry["file"])
            count += 1
    assert count > 40
    weights = external_data() / "models/cifar10_quick_v1_binary/weights.caffemodel"
    assert_same_as_caffe(upgrade_net_proto_binary, weights.read_bytes())
