"""The stage that times the same training step in PyTorch."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpu_stage import Note
from gpu_times import Stopwatch, summarise

from cupresso.protos.prototxt import read_solver

if TYPE_CHECKING:
    from torch_peer import TorchTrainer


def measure(note: Note, path: str, steps: int, rounds: int, tf32: bool | None, device: str) -> None:
    """With `tf32` None, PyTorch keeps its defaults: TF32 for convolutions and not for matmul."""
    if find_spec("torch") is None:
        note(status="skipped", summary="PyTorch is not installed")
        return
    import torch
    from torch_peer import TorchTrainer

    is_gpu = device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        note(status="skipped", summary=f"PyTorch {torch.__version__} sees no GPU")
        return
    if tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    note(convolves_in_tf32=torch.backends.cudnn.allow_tf32)
    note(device=device, cuda=torch.version.cuda, cudnn=torch.backends.cudnn.version())

    stopwatch = Stopwatch(torch.get_device_module(device).synchronize, steps, rounds)
    times = {}
    # The eager runs come first, so that a failed graph capture cannot lose them.
    for mode in ("eager", "graphed") if is_gpu else ("eager",):
        for layout in ("contiguous", "channels_last"):
            trainer = TorchTrainer(read_solver(path), device, layout == "channels_last")
            note(first_loss=float(trainer.step()))
            step = trainer.step if mode == "eager" else _graphed(trainer)
            times[f"{mode}, {layout}"] = stopwatch.milliseconds(step)
            note(milliseconds=times, summary=summarise(times))


def _graphed(trainer: "TorchTrainer") -> Callable[[], None]:
    """Capture forward, backward and update as one CUDA graph with a fixed input buffer."""
    import torch

    images, labels = (tensor.clone() for tensor in trainer.next_batch())
    # PyTorch wants the steps before a capture to run on a stream other than the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            trainer.train_on(images, labels)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trainer.train_on(images, labels)

    def step() -> None:
        for place, batch in zip((images, labels), trainer.next_batch(), strict=True):
            place.copy_(batch)
        graph.replay()

    return step
