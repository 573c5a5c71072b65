import importlib.util
import pickle

import caffe
from caffe.proto import caffe_pb2
from cupresso.protos import caffe_pb2 as engines


def test_every_way_of_importing_gives_the_engines_classes():
    # Some scripts put caffe/proto on the path, and import caffe_pb2 as a module of its own.
    spec = importlib.util.spec_from_file_location("caffe_pb2", caffe_pb2.__file__)
    alone = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(alone)
    by_name = importlib.import_module("caffe.proto.caffe_pb2")
    for module in (alone, by_name, caffe.proto.caffe_pb2, caffe.io.caffe_pb2):
        assert module.NetParameter is engines.NetParameter
        assert module.DESCRIPTOR.package == "caffe"
        assert module.Phase.Name(module.TEST) == "TEST"


def test_messages_survive_pickling_under_either_name():
    datum = caffe_pb2.Datum(label=3, data=b"\xff")
    pickled = pickle.dumps(datum, protocol=0)
    as_caffe_names_it = pickled.replace(b"cupresso.protos.", b"caffe.proto.")
    assert as_caffe_names_it != pickled
    assert pickle.loads(pickled) == pickle.loads(as_caffe_names_it) == datum
