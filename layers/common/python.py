import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from types import ModuleType
from typing import Any, cast

from ...backends.cores import thread_pools
from ...protos import caffe_pb2 as pb
from ...protos.dialects import TYPE_SPELLINGS
from ...protos.foreign import fields_of, user_classes
from ..core.host import Blobs, HostLayer
from ..core.layer import at_least
from ..core.python_blob import LiveParameters
from ..core.registry import layer_types, register

_BLOCK = "python_param"


def import_if_found(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module was found, and lacks something itself
        return None


class Phase(IntEnum):
    """A number, as in Caffe. Its `str` is its name, which py-faster-rcnn's layers look up."""

    TRAIN = pb.TRAIN
    TEST = pb.TEST

    def __str__(self) -> str:
        return self.name


@register("Python")
class Python(HostLayer):
    """Runs the class `layer` of the module `module`, a subclass of `caffe.Layer`.

    The module is imported when the net is built, so a prototxt with this layer is code. The
    instance has `param_str` (also as py-faster-rcnn's `param_str_`), `phase` and `blobs`.
    """

    bottom_count = top_count = at_least(0)
    settings = (_BLOCK,)
    instance: Any

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        with self._blamed("__init__"):
            self.instance = self._construct(self._user_class())
        self.instance.param_str = self.instance.param_str_ = self.spec.python_param.param_str
        if not hasattr(self.instance, "fields"):  # Caffe leaves this name to the user.
            self.instance.fields = fields_of(self.spec)
        self.instance.phase = Phase(self.spec.phase)
        self._call("setup", list(bottoms), list(tops))

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._call("reshape", list(bottoms), list(tops))

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        self._call("forward", list(bottoms), list(tops))

    def propagate(self, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        self._call("backward", list(tops), list(wanted), list(bottoms))

    def _construct(self, factory: Any) -> Any:
        """Create the user's object. As in Caffe, `__init__` sees `blobs`, and a function works."""
        if not isinstance(factory, type):
            instance = factory(self.spec)
            instance.blobs = LiveParameters(self)
            return instance
        instance = cast(Any, factory).__new__(factory, self.spec)
        instance.blobs = LiveParameters(self)
        instance.__init__(self.spec)
        return instance

    def _user_class(self) -> Any:
        param = self.spec.python_param
        if not param.module or param.module.startswith(".") or not param.layer:
            raise self.error(f"set module and layer in {_BLOCK}.", _BLOCK)
        module = import_if_found(param.module)
        if module is None:
            message = f'there is no module "{param.module}". Add its folder to PYTHONPATH.'
            raise self.error(message, _BLOCK, "module")
        found = getattr(module, param.layer, None)
        if not callable(found):
            message = f'the module "{param.module}" has no class "{param.layer}".'
            raise self.error(message, _BLOCK, "layer")
        return found

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self.instance, name):
            raise self.error(f"{type(self.instance).__name__} needs a method {name}.", _BLOCK)
        # After a GEMM, the threads of NumPy's BLAS spin on the cores that the next layers need.
        with self._blamed(name), thread_pools().limit(limits=1, user_api="blas"):
            getattr(self.instance, name)(*arguments)

    @contextmanager
    def _blamed(self, method: str) -> Iterator[None]:
        """Add the layer's location to a user's exception, but keep its type for their handlers."""
        try:
            yield
        except Exception as error:
            error.add_note(self.about(f"raised in {method}."))
            raise


class Registered(Python):
    """A layer whose type is one of `user_classes`."""

    @property
    def is_loss(self) -> bool:  # type: ignore[override]
        """A class that replaces a built-in loss has its default loss weight."""
        kind = TYPE_SPELLINGS.get(self.spec.type, self.spec.type)
        return bool(self.spec.top) and layer_types().get(kind, Python).is_loss

    def _user_class(self) -> Any:
        return user_classes[self.spec.type]
