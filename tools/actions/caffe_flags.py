"""The flags of the `caffe` command. As in Caffe, every action accepts all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from ...backends.backend import Backend
from ...backends.cuda import GpuUnavailable, device_count
from ...backends.ir.precision import Precision
from ...engine.execution.devices import open_backend
from ...engine.net.net import Net
from ...errors import CupressoError
from ...layers.core.context import Session
from ...layers.core.registry import layer_types
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import read_net
from ..flags import flag
from ..reading_flags import ReadingFlags


@dataclass(frozen=True)
class CaffeFlags(ReadingFlags):
    solver: str = flag("", "The solver's prototxt (train).")
    model: str = flag("", "The net's prototxt (test, time).")
    weights: str = flag("", "Weights to start from; several are separated by commas.")
    snapshot: str = flag("", "A solver state to resume from, or 'auto' for the newest (train).")
    metrics: str = flag("", "A file for the displays and tests as JSON Lines (train).")
    tensorboard: str = flag("", "A folder for TensorBoard's curves of this run (train).")
    gpu: str = flag("", "A GPU's number. train also takes several, such as 0,1, or 'all'.")
    cpu: bool = flag(False, "Run on the CPU, whatever solver_mode says.")
    tf32: bool = flag(False, "On a GPU, multiply on the tensor cores, with 10 bits of mantissa.")
    precision: str = flag("", "bf16 computes in bfloat16 where the hardware can; or float32.")
    iterations: int = flag(50, "How many batches to run (test, time).")
    plan: bool = flag(False, "Print the program and its fused plan, and time nothing (time).")
    ap_version: str = flag("Integral", "How mAP is measured: also MaxIntegral or 11point (test).")
    phase: str = flag("", "TRAIN or TEST (time).")
    level: int | None = flag(None, "The net's level.")
    stage: str = flag("", "The net's stages, separated by commas.")
    sigint_effect: str = flag("stop", "What SIGINT does: stop, snapshot or none (train).")
    sighup_effect: str = flag("snapshot", "What SIGHUP does: stop, snapshot or none (train).")

    def changed(self) -> list[str]:
        """Return the flags that were given, apart from those that every action obeys."""
        own = [each for each in fields(self) if each not in fields(ReadingFlags)]
        return [each.name for each in own if getattr(self, each.name) != each.default]

    def require(self, name: str, purpose: str) -> str:
        if not (value := getattr(self, name)):
            raise CupressoError(f"Give --{name}: {purpose}.")
        return str(value)

    def apply_state(self, state: pb.NetState) -> pb.NetState:
        """Add --level and --stage to `state`, and return it."""
        state.MergeFrom(pb.NetState(level=self.level, stage=filter(None, self.stage.split(","))))
        return state

    def build_net(self, purpose: str, phase: "pb.Phase.ValueType") -> Net:
        source = read_net(self.require("model", purpose), layer_types())
        source.message.state.phase = phase
        precision = Precision.named(self.precision or "float32", "--precision")
        session = Session(self.backend(), precision=precision)
        return Net(source, self.apply_state(source.message.state), session)

    def batches(self) -> int:
        if self.iterations < 1:
            raise CupressoError(f"--iterations is {self.iterations}, but must be at least 1.")
        return self.iterations

    def gpus(self) -> list[int]:
        if self.gpu == "all":
            return list(range(device_count() or 1))  # With no GPU, opening GPU 0 explains why.
        numbers = [number.strip() for number in self.gpu.split(",") if self.gpu]
        if not all(number.isdecimal() for number in numbers):
            raise CupressoError(f'--gpu is "{self.gpu}", but takes numbers such as 0, or "all".')
        return list(map(int, numbers))

    def backend(self, turn: int = 0) -> Backend:
        """Return the CPU back end, or with --gpu that of the GPU at index `turn`, cyclically."""
        if not (gpus := self.gpus()):
            return open_backend()
        with self.asking_for_gpu():
            return open_backend(gpus[turn % len(gpus)], self.tf32)

    @contextmanager
    def asking_for_gpu(self) -> Iterator[None]:
        if self.cpu:
            raise CupressoError("Give either --cpu or --gpu, not both.")
        try:
            yield
        except GpuUnavailable as reason:
            raise CupressoError(
                f"--gpu={self.gpu}: {reason} For the CPU, use --cpu instead."
            ) from reason
