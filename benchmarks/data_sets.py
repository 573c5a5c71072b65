"""Made-up inputs for the part `data_path`, in every format that a data layer or converter reads."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import h5py
import numpy as np

from cupresso.formats.databases.database import LMDB, write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.images import Pixels, encode_image, resize, saturate
from cupresso.formats.models.blobs import write_mean
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos import partial_messages_pb2 as partial_pb

SMALL, LARGE, PHOTOGRAPH = (3, 32, 32), (3, 256, 256), (3, 375, 500)
CROP = 227

_DISTINCT_IMAGES = 16
_LISTED_IMAGES = 250
_RECORD_COUNTS = {"small": 50_000, "large": 1000, "jpg": 200, "png": 200}
_FLOAT_ROWS = 2000


@dataclass(frozen=True)
class DataSets:
    """Each method returns the path of an input in `folder`, which it writes if that is missing."""

    folder: Path

    def database(self, records: str, backend: int) -> str:
        path = self.folder / f"{records}_{'lmdb' if backend == LMDB else 'leveldb'}"
        if not path.exists():
            values = islice(cycle(_records(records)), _RECORD_COUNTS.get(records, _FLOAT_ROWS))
            write_database(path, ((b"%08d" % n, x) for n, x in enumerate(values)), backend)
        return str(path)

    def mean(self, shape: tuple[int, int, int]) -> str:
        path = self.folder / "data_mean.binaryproto"
        write_mean(path, next(_pictures(shape)).astype(np.float32))
        return str(path)

    def image_list(self) -> str:
        lines = (f"{path} {n % 10}" for n, path in enumerate(self._photographs()))
        return self._text("images.txt", lines)

    def window_file(self) -> str:
        """Each image has one window on an object and one on the background."""
        windows = ["2", "1 0.9 60 40 360 300", "0 0.1 300 200 480 370"]
        blocks = (
            "\n".join([f"# {n}", str(path), *map(str, PHOTOGRAPH), *windows])
            for n, path in enumerate(self._photographs())
        )
        return self._text("windows.txt", blocks)

    def hdf5_list(self) -> str:
        """There are two files, since Caffe would read a lone one only once."""
        paths = [self.folder / f"rows_{number}.h5" for number in range(2)]
        for path in paths:
            with h5py.File(path, "w") as file:
                file["data"] = _noise(_FLOAT_ROWS, *SMALL).astype(np.float32)
                file["label"] = _noise(_FLOAT_ROWS).astype(np.float32)
        return self._text("hdf5.txt", map(str, paths))

    def mnist(self) -> list[Path]:
        paths = [self.folder / "images-idx3-ubyte", self.folder / "labels-idx1-ubyte"]
        for path, array in zip(paths, (_noise(60_000, 28, 28), _noise(60_000) % 10), strict=True):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            path.write_bytes(header + array.tobytes())
        return paths

    def cifar(self) -> Path:
        records = _noise(10_000, 1 + 3 * 32 * 32)
        records[:, 0] %= 10
        for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
            records.tofile(self.folder / f"{name}.bin")
        return self.folder

    def weights(self) -> Path:
        """The weights of a net that has only a data layer."""
        path = self.folder / "data.caffemodel"
        net = pb.NetParameter(layer=[{"name": "data", "type": "Data"}])
        path.write_bytes(net.SerializeToString())
        return path

    def _photographs(self) -> list[Path]:
        paths = [self.folder / f"photograph_{number}.jpg" for number in range(_LISTED_IMAGES)]
        if not paths[-1].exists():
            files = (encode_image(pixels, "jpg") for pixels in _pictures(PHOTOGRAPH))
            for path, content in zip(paths, cycle(files)):
                path.write_bytes(content)
        return paths

    def _text(self, name: str, lines: Iterable[str]) -> str:
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return str(self.folder / name)


def _records(kind: str) -> Iterator[bytes]:
    for label, pixels in enumerate(_pictures(LARGE if kind in ("large", "jpg", "png") else SMALL)):
        if kind in ("jpg", "png"):
            datum = pb.Datum(data=encode_image(pixels, kind), label=label, encoded=True)
            yield datum.SerializeToString()
        elif kind == "packed":
            shape = dict(zip(("channels", "height", "width"), SMALL, strict=True))
            parts = pb.Datum(label=label, **shape), partial_pb.DatumFloats(float_data=pixels.flat)
            yield b"".join(part.SerializeToString() for part in parts)
        else:
            yield encode_datum(pixels / 3 if kind == "floats" else pixels, label)


def _pictures(shape: tuple[int, int, int]) -> Iterator[Pixels]:
    """Yield noise with detail at several scales, which compresses about as a photograph does."""
    generator = np.random.default_rng(0)
    channels, height, width = shape
    for _ in range(_DISTINCT_IMAGES):
        total = generator.normal(128, 4, shape).astype(np.float32)
        for cells, contrast in ((4, 50), (16, 25), (64, 15)):
            coarse = generator.normal(0, contrast, (channels, cells, cells)).astype(np.float32)
            total += resize(coarse, height, width)
        yield saturate(total)


def _noise(*shape: int) -> Pixels:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)
