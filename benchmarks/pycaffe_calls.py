"""What workers time through `import caffe`, which may be ours or real Caffe's.

Real Caffe's Python 3.6 imports this module too, so it uses no later syntax.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from image_sizes import images_of_new_sizes
from timer import clock

import caffe


class BatchesInMemory(caffe.Layer):
    """A Python data layer. Its `param_str` is the shape of a batch, such as "64 1 28 28"."""

    seconds = 0.0  # that all such layers have spent on their own work

    def setup(self, bottom: Any, top: Any) -> None:
        shape = [int(size) for size in self.param_str.split()]
        generator = np.random.RandomState(0)
        self.images = generator.rand(8, *shape).astype(np.float32)
        self.labels = generator.randint(0, 10, (8, shape[0])).astype(np.float32)
        self.order = itertools.cycle(range(8))
        top[0].reshape(*shape)
        top[1].reshape(shape[0])

    def reshape(self, bottom: Any, top: Any) -> None:
        """The shapes never change."""

    def forward(self, bottom: Any, top: Any) -> None:
        images, labels = top[0].data, top[1].data  # Handing these out is the framework's work.
        start, index = clock(), next(self.order)
        images[...], labels[...] = self.images[index], self.labels[index]
        BatchesInMemory.seconds += clock() - start


def steps(solver: str, count: int = 1) -> "Callable[[], None]":
    trainer = caffe.get_solver(solver)
    return lambda: trainer.step(count)


def loop_of_steps(solver: str, count: int) -> "Callable[[], None]":
    step = steps(solver)

    def loop() -> None:
        for _ in range(count):
            step()

    return loop


def step_less_python_layer(solver: str) -> "Callable[[], None]":
    step = steps(solver)
    step.excluded_seconds = lambda: BatchesInMemory.seconds
    return step


def step_at_sizes(
    solver: str, least: "Sequence[int]", most: "Sequence[int]"
) -> "Callable[[], None]":
    trainer, images = caffe.get_solver(solver), images_of_new_sizes(least, most)

    def step() -> None:
        image = next(images)
        trainer.net.blobs["data"].reshape(*image.shape)
        trainer.net.blobs["data"].data[...] = image
        trainer.step(1)

    for _ in range(8):  # The first sizes may compile kernels.
        step()
    return step


def forward(folder: str) -> "Callable[[], Any]":
    net = caffe.Net(folder + "/deploy.prototxt", folder + "/weights.caffemodel", caffe.TEST)
    image = np.load(folder + "/input.npy")
    net.blobs["data"].reshape(*image.shape)

    def predict() -> Any:
        net.blobs["data"].data[...] = image
        return net.forward()

    return predict


def in_threads(path: str, interface: str, count: int, calls: int) -> "Callable[[], None]":
    """Each of `count` Python threads makes so many `calls` to a net or a solver of its own."""
    from predictors import through_dnn

    make = {"dnn": partial(through_dnn, engine="cupresso"), "net": forward, "solver": steps}
    jobs = [make[interface](path) for _ in range(count)]
    pool = ThreadPoolExecutor(count)

    def repeat(job: "Callable[[], Any]") -> None:
        for _ in range(calls):
            job()

    def run_all() -> None:
        list(pool.map(repeat, jobs))

    return run_all
