"""Data with several labels to an image, and errors that name the record with the bad ones."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.formats.databases.database import write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.datasets.lists import read_image_list
from cupresso.formats.images import encode_image
from cupresso.tools.convert_imageset import main as convert_imageset

from support.commands import run_main
from support.nets import layer
from support.training import build_solver

pytestmark = pytest.mark.usefixtures("folder")

IMAGE = np.arange(20, dtype=np.uint8).reshape(1, 4, 5)
LABELS = [[1 + n % 4, n % 3, 0] for n in range(11)]
SOURCES = {
    "Data": ('data_param { source: "db" batch_size: 2 }', 'db, key "00000007_a 7.png"'),
    "ImageData": (
        'image_data_param { source: "list.txt" batch_size: 2 is_color: false }',
        "list.txt:8: a 7.png",
    ),
    "HDF5Data": ('hdf5_data_param { source: "files.txt" batch_size: 2 }', "rows.h5, row 7"),
}


def write_sources(labels):
    lines = [f"a {n}.png {' '.join(map(str, row))}\n" for n, row in enumerate(labels)]
    Path("list.txt").write_text("".join(lines))
    for n in range(len(labels)):
        Path(f"a {n}.png").write_bytes(encode_image(IMAGE, "png"))
    assert run_main(convert_imageset, "--gray", "./", "list.txt", "db") == 0
    with h5py.File("rows.h5", "w") as file:
        file["data"], file["label"] = np.float32([IMAGE] * len(labels)), np.float32(labels)
    Path("files.txt").write_text("rows.h5\n")


def data_net(kind, settings):
    Path("data.prototxt").write_text(layer(kind, settings, "", "data label"))
    return caffe.Net("data.prototxt", caffe.TEST)


@pytest.mark.parametrize("kind", ["Data", "ImageData"])
def test_each_image_gets_a_row_of_labels(kind):
    write_sources(LABELS)
    net = data_net(kind, SOURCES[kind][0])
    for start in (0, 2):
        tops = net.forward()
        assert tops["label"].shape == (2, 3, 1, 1)
        assert tops["label"][:, :, 0, 0].tolist() == LABELS[start : start + 2]
        assert (tops["data"] == IMAGE).all()


@pytest.mark.parametrize("shuffle", ["false", "true"])
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    ("bad", "fact"),
    [([1, 5, 0], "label 5 is out of range"), ([2, 2, 2], "the labels are too long")],
)
def test_training_names_the_record_though_it_looks_some_batches_later(kind, shuffle, bad, fact):
    write_sources([*LABELS[:7], bad, *LABELS[8:]])
    settings, record = SOURCES[kind]
    net = layer(kind, settings.replace("}", f"shuffle: {shuffle} }}"), "", "data label", "data")
    net += layer("Transpose", "transpose_param { dim: [2, 0, 3, 1] }", "data", "steps", "steps")
    net += layer("Bias", "", "steps", "scores", "scores")
    solver = build_solver(net + layer("WarpCTCLoss", "", "scores label"), max_iter=20, display=10)
    with pytest.raises(CupressoError) as caught:
        solver.solve()
    assert f'layer "layer": {record}: {fact}' in str(caught.value)


@pytest.mark.parametrize("counts", [(3, 2), (1, 2), (2, 1)])
def test_a_record_with_another_number_of_labels_is_named(counts):
    # Field 5, the label, is the byte 0x28 before each value.
    records = [encode_datum(IMAGE, None) + b"\x28\x01" * count for count in counts]
    write_database("db", zip([b"first", b"second"], records, strict=True))
    with pytest.raises(CupressoError, match=f'key "second": a record has {counts[1]} label'):
        data_net("Data", SOURCES["Data"][0]).forward()


def test_a_line_with_another_number_of_labels_is_named():
    Path("list.txt").write_text("a.png 1 2\nb.png 3\n")
    with pytest.raises(CupressoError, match=r"list.txt:2: expected 2 label\(s\), as on line 1"):
        read_image_list("list.txt")


def test_a_number_within_a_name_is_no_label():
    Path("list.txt").write_text("scan 1 2\nv1.5 3 4\nscan 7.png 5\n")
    found = [(image.name, image.label) for image in read_image_list("list.txt")]
    assert found == [("scan 1", 2), ("v1.5 3", 4), ("scan 7.png", 5)]
