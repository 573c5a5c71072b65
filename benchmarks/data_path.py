"""The data layers, the converters and `caffe.io`'s Datum functions, beside real Caffe's.

A data layer's net only sums each batch, so that every value is read once, as by any real net.
A converter is timed from its launch to its exit.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from data_sets import CROP, LARGE, SMALL, DataSets
from driver import OUR_PROGRAMS, Driver, caffe_programs
from processes import Command, ContenderError, Training
from results import Row, Rows, check, figure, table

from cupresso.formats.databases.database import LEVELDB, LMDB
from cupresso.protos import caffe_pb2 as pb

Times = dict[str, float]  # milliseconds, by contender

_SMALL_BATCH, _LARGE_BATCH = 100, 16
_AUGMENTED = {"crop_size": CROP, "mirror": True}
_MEAN_VALUES = {"mean_value": [104, 117, 123]}


def _contenders() -> dict[str, Path]:
    programs = caffe_programs()
    return {"cupresso": OUR_PROGRAMS} | ({"caffe": programs} if programs else {})


def _calls(driver: Driver, function: str, **arguments: Any) -> Times:
    start = partial(driver.start, f"data_calls:{function}", **arguments)
    workers = {"cupresso": start()}
    if programs := caffe_programs():
        workers["caffe"] = start(programs=programs)
    return driver.milliseconds(workers)


def _net(driver: Driver, kind: str, **settings: Any) -> Path:
    layer = pb.LayerParameter(name="data", type=kind, top=["data", "label"], **settings)
    total = {"name": "total", "type": "Reduction", "bottom": ["data"], "top": ["total"]}
    # Caffe computes this sum by one call to BLAS, with no second array.
    total["reduction_param"] = {"operation": "ASUM"}
    return driver.write(pb.NetParameter(layer=[layer, total]))


def _data_net(driver: Driver, records: str, backend: int = LMDB) -> Path:
    sets = DataSets(driver.folder)
    source = {"source": sets.database(records, backend), "backend": backend}
    if records in ("large", "jpg", "png"):
        batch, transform = _LARGE_BATCH, _AUGMENTED | {"mean_file": sets.mean(LARGE)}
    else:
        batch, transform = _SMALL_BATCH, {"scale": 1 / 256}
    return _net(
        driver, "Data", data_param=source | {"batch_size": batch}, transform_param=transform
    )


def _data(records: str, backend: int, driver: Driver) -> Times:
    return _calls(driver, "batches", net=_data_net(driver, records, backend))


def _image_data(size: int, driver: Driver) -> Times:
    source = {"source": DataSets(driver.folder).image_list(), "batch_size": _LARGE_BATCH}
    source |= {"new_height": size, "new_width": size}
    transform = _AUGMENTED | _MEAN_VALUES
    net = _net(driver, "ImageData", image_data_param=source, transform_param=transform)
    return _calls(driver, "batches", net=net)


def _window_data(driver: Driver) -> Times:
    source = {"source": DataSets(driver.folder).window_file(), "batch_size": _LARGE_BATCH}
    source |= {"context_pad": 16}
    transform = _AUGMENTED | _MEAN_VALUES
    net = _net(driver, "WindowData", window_data_param=source, transform_param=transform)
    return _calls(driver, "batches", net=net)


def _hdf5_data(shuffle: bool, driver: Driver) -> Times:
    source = {"source": DataSets(driver.folder).hdf5_list(), "batch_size": _SMALL_BATCH}
    net = _net(driver, "HDF5Data", hdf5_data_param=source | {"shuffle": shuffle})
    return _calls(driver, "batches", net=net)


def _memory_data(driver: Driver) -> Times:
    sizes = dict(zip(("channels", "height", "width"), SMALL, strict=True))
    net = _net(driver, "MemoryData", memory_data_param=sizes | {"batch_size": _SMALL_BATCH})
    return _calls(driver, "batches_from_memory", net=net, shape=(20 * _SMALL_BATCH, *SMALL))


def _tool(driver: Driver, name: str, *arguments: str | Path) -> Times:
    timers = {
        contender: partial(_seconds_to_exit, driver, [programs / name, *arguments])
        for contender, programs in _contenders().items()
    }
    timers["cupresso"]()  # This fills the caches of kernels and of bytecode.
    return driver.milliseconds(timers)


def _seconds_to_exit(driver: Driver, command: Command) -> float:
    """Run a command in a new folder, which takes its output."""
    folder = Path(tempfile.mkdtemp(dir=driver.folder))
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(driver.folder / "pyc")}
    with Training(command, driver.environment() | bytecode, folder) as run:
        log = run.child.stdout.read()
        # The clock of a process can be read until it is reaped.
        os.waitid(os.P_PID, run.child.pid, os.WEXITED | os.WNOWAIT)
        seconds = driver.now(run)
        if run.child.wait():
            raise ContenderError(f"{command[0]} failed:\n{log[-2000:]}")
    shutil.rmtree(folder)
    return seconds


def _convert_imageset(flags: list[str], driver: Driver) -> Times:
    images = DataSets(driver.folder).image_list()
    return _tool(driver, "convert_imageset", *flags, "/", images, "lmdb")


def _compute_image_mean(records: str, driver: Driver) -> Times:
    database = DataSets(driver.folder).database(records, LMDB)
    return _tool(driver, "compute_image_mean", database, "mean.binaryproto")


def _convert_mnist_data(driver: Driver) -> Times:
    return _tool(driver, "convert_mnist_data", *DataSets(driver.folder).mnist(), "lmdb")


def _convert_cifar_data(driver: Driver) -> Times:
    return _tool(driver, "convert_cifar_data", DataSets(driver.folder).cifar(), ".", "lmdb")


def _extract_features(driver: Driver) -> Times:
    weights, net = DataSets(driver.folder).weights(), _data_net(driver, "small")
    return _tool(driver, "extract_features", weights, net, "data", "lmdb", "100", "lmdb")


def _datum_call(function: str, dtype: str, driver: Driver) -> Times:
    return _calls(driver, function, shape=SMALL, dtype=dtype)


_RECORDS = {
    "small": "3x32x32 bytes",
    "large": "3x256x256 bytes",
    "jpg": "3x256x256 JPEG",
    "png": "3x256x256 PNG",
    "floats": "3x32x32 `float_data`",
    "packed": "3x32x32 packed `float_data`",
}
_RESIZE = ["--resize_height=256", "--resize_width=256"]
_CASES: dict[str, tuple[str, Callable[[Driver], Times]]] = {
    **{
        f"{kind.lower()}/{records}": (f"Data, {kind}, {title}", partial(_data, records, backend))
        for kind, backend in (("LMDB", LMDB), ("LevelDB", LEVELDB))
        for records, title in _RECORDS.items()
        # What follows the read is the same for both kinds, so the slow decoders run only once.
        if backend == LMDB or records in ("small", "large", "jpg", "floats")
    },
    "image_data/plain": ("ImageData", partial(_image_data, 0)),
    "image_data/resized": ("ImageData, resized to 256x256", partial(_image_data, 256)),
    "window_data": ("WindowData", _window_data),
    "hdf5_data/plain": ("HDF5Data", partial(_hdf5_data, False)),
    "hdf5_data/shuffled": ("HDF5Data, shuffled", partial(_hdf5_data, True)),
    "memory_data": ("MemoryData", _memory_data),
    **{
        f"convert_imageset/{name}": (f"`convert_imageset`, {name}", partial(_convert_imageset, how))
        for name, how in (("raw", []), ("resized", _RESIZE), ("encoded", ["--encoded"]))
    },
    **{
        f"compute_image_mean/{records}": (
            f"`compute_image_mean`, {_RECORDS[records]}",
            partial(_compute_image_mean, records),
        )
        for records in ("small", "large")
    },
    "convert_mnist_data": ("`convert_mnist_data`", _convert_mnist_data),
    "convert_cifar_data": ("`convert_cifar_data`", _convert_cifar_data),
    "extract_features": ("`extract_features`", _extract_features),
    **{
        f"{function}/{dtype}": (f"`{function}`, {dtype}", partial(_datum_call, function, dtype))
        for function in ("array_to_datum", "datum_to_array")
        for dtype in ("uint8", "float32")
    },
}
CASES = list(_CASES)


def measure(case: str, driver: Driver) -> Row:
    times = _CASES[case][1](driver)
    checks = []
    if "caffe" in times:
        checks = [check("Speed ratio to Caffe", times["caffe"] / times["cupresso"], at_least=1)]
    return {"milliseconds": times, "checks": checks}


def tables(rows: Rows) -> str:
    lines = []
    for case, row in rows.items():
        times = [figure(row["milliseconds"].get(name)) for name in ("cupresso", "caffe")]
        ratios = [f"**{entry['value']:.2f}**" for entry in row["checks"]]
        lines.append([_CASES[case][0], *times, *ratios])
    return table(["", "ms", "Caffe's", "Speed ratio"], lines)
