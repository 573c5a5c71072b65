import csv
import pickle
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from cupresso.protos import caffe_pb2 as pb
from cupresso.protos import generate

from support.peers import external_data, run_real_pycaffe
from support.platforms import posix_only

Field = descriptor_pb2.FieldDescriptorProto
OURS = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)


def rows(schema):
    """(message, field, number, label, type, default, options) for every field and enum value."""
    enums = [(enum.name, enum) for enum in schema.enum_type]
    for message in schema.message_type:
        enums += [(f"{message.name}.{enum.name}", enum) for enum in message.enum_type]
        for field in message.field:
            label = Field.Label.Name(field.label).removeprefix("LABEL_").lower()
            scalar = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.type_name.removeprefix(".caffe.") or scalar
            default = field.default_value
            if kind == "float" and default:  # protobuf versions print floats differently.
                default = f"{float(default):g}"
            packed = "packed" if field.options.packed else ""
            yield message.name, field.name, field.number, label, kind, default, packed
    for name, enum in enums:
        for value in enum.value:
            yield name, value.name, value.number, "enum value", "", "", ""


@posix_only("`make proto`")
def test_generated_modules_are_current(tmp_path):
    generate.generate(tmp_path)
    committed = Path(generate.__file__).parent.glob("*_pb2.py*")
    assert {path.name: path.read_text() for path in committed} == {
        path.name: path.read_text() for path in tmp_path.iterdir()
    }, "Run `make proto`."


def test_schema_leaves_the_default_pool_to_other_copies_of_caffe_proto():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


def test_messages_survive_pickling():
    layer = pb.LayerParameter(name="m", maxout_param=pb.MaxoutParameter(pieces=4))
    assert pickle.loads(pickle.dumps(layer)) == layer


@pytest.mark.external
def test_fields_below_10000_are_exactly_those_of_caffe_master():
    with open(external_data() / "notes/caffe-schema.tsv") as file:
        _, *table = csv.reader(file, delimiter="\t")
    master = {(message, field, int(number), *rest) for message, field, number, *rest in table}
    # A message that only a fork has may keep the fork's numbers.
    messages = {row[0].partition(".")[0] for row in master}
    ours = {row for row in rows(OURS) if row[0].partition(".")[0] in messages}
    # NVCaffe's and OpenCV's weight files hold these, so they keep their numbers too.
    raw = {row for row in ours if row[0] == "BlobProto.Type" or row[1].startswith("raw_d")}
    assert {row for row in ours - raw if row[2] < 10000} == master


@pytest.mark.caffe
def test_every_field_of_real_caffe_is_the_same_here(tmp_path):
    script = """
        from caffe.proto import caffe_pb2
        open("schema", "wb").write(caffe_pb2.DESCRIPTOR.serialized_pb)
    """
    run_real_pycaffe(script, tmp_path)
    real = descriptor_pb2.FileDescriptorProto.FromString((tmp_path / "schema").read_bytes())
    theirs = set(rows(real))
    assert len(theirs) > 500
    assert theirs - set(rows(OURS)) == set()
