import sys

import pytest

import caffe
from caffe import runtime

from support.gpu import cuda_backend
from support.scripts import LAYERS


@pytest.fixture
def my_layers(folder, monkeypatch):
    """The module of Python layers, in the working directory and importable."""
    (folder / "my_layers.py").write_text(LAYERS)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("my_layers", None)


@pytest.fixture
def gpu(monkeypatch):
    """Makes `caffe.set_mode_gpu()` find the emulated GPU, or the real one under test."""
    backend = cuda_backend()
    cpu = runtime._backend(None)
    monkeypatch.setattr(runtime, "_backend", lambda gpu: cpu if gpu is None else backend)
    yield backend
    caffe.set_mode_cpu()


@pytest.fixture(params=["cpu", "gpu"])
def mode(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
        caffe.set_mode_gpu()


@pytest.fixture
def make_net(folder):
    def make(text, phase=caffe.TEST, **options):
        (folder / "net.prototxt").write_text(text)
        return caffe.Net("net.prototxt", phase, **options)

    return make
