"""convert_imageset and extract_features, and the other converters on LevelDB."""

from pathlib import Path

import lmdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cupresso.formats.databases.database import open_database
from cupresso.formats.databases.datum import decode_batch
from cupresso.formats.images import resize
from cupresso.formats.models.blobs import StoredBlob, read_mean, to_proto
from cupresso.protos import caffe_pb2 as pb
from cupresso.tools import (
    compute_image_mean,
    convert_cifar_data,
    convert_imageset,
    convert_mnist_data,
    extract_features,
)

from support.commands import run_main
from support.nets import assert_close, layer, normal
from support.peers import run_real_caffe
from support.pictures import noise, save_bgr, write_every_kind, write_list
from support.raw_data_sets import write_cifar, write_mnist

pytestmark = pytest.mark.usefixtures("folder")

RESIZE = ("--resize_height=4", "--resize_width=5")


def convert(*flags, target="db"):
    return run_main(convert_imageset.main, *flags, "./", "list.txt", target)


def values(path):
    database = open_database(path, None)
    return database.read(None, len(database))[0]


def records(path):
    with lmdb.open(path, readonly=True, lock=False) as database, database.begin() as reader:
        return {key: pb.Datum.FromString(value) for key, value in reader.cursor()}


def write_model():
    """Returns the images and the features that the net makes of them."""
    images, weights = write_list(5), normal(2, 144)
    Path("model").write_text(
        layer("ImageData", 'image_data_param { source: "list.txt" batch_size: 2 }', "", "x label")
        + layer("InnerProduct", "inner_product_param { num_output: 2 bias_term: false }", name="fc")
    )
    stored = pb.LayerParameter(name="fc", blobs=[to_proto(StoredBlob(weights))])
    Path("weights").write_bytes(pb.NetParameter(layer=[stored]).SerializeToString())
    return images, images.reshape(5, -1) @ weights.T


@pytest.mark.parametrize(
    "flags", [[], ["--backend=leveldb"], ["--encoded"], ["--encode_type=BMP", "--check_size"]]
)
def test_images_are_stored_resized_and_have_their_mean(flags):
    expected = np.array([resize(image, 4, 5) for image in write_list(70)])
    assert convert(*flags, *RESIZE) == 0
    images, labels = decode_batch(values("db"))
    assert_array_equal(images, expected)
    assert_array_equal(labels, range(70))
    assert run_main(compute_image_mean.main, "db", "mean") == 0
    assert_close(read_mean("mean"), expected.mean(axis=0))


def test_an_encoded_file_is_stored_as_it_is_unless_another_format_is_asked_for():
    write_list(1)
    assert convert("--encoded") == convert("--encode_type=jpg", target="jpg") == 0
    expected = pb.Datum(data=Path("0.png").read_bytes(), label=0, encoded=True)
    assert records("db") == {b"00000000_0.png": expected}
    assert records("jpg")[b"00000000_0.png"].data.startswith(b"\xff\xd8")


def test_shuffling_keeps_labels_with_their_images_and_follows_the_seed():
    expected = write_list(20)
    assert convert("--shuffle", "--seed=1") == convert("--shuffle", "--seed=1", target="two") == 0
    images, labels = decode_batch(values("db"))
    assert labels.tolist() != sorted(labels) == list(range(20))
    assert_array_equal(images, expected[labels.astype(int)])
    assert values("db") == values("two")


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("<html>")])
def test_an_unreadable_image_fails_the_run_unless_it_may_be_skipped(folder, capsys, spoil):
    write_list(3)
    spoil(Path("1.png"))
    assert convert() == 1
    assert "list.txt:2: " in capsys.readouterr().err
    assert not list(folder.glob("*db*"))
    assert convert("--skip_unreadable") == 0
    assert "Left out 1 of 3" in capsys.readouterr().err
    assert list(records("db")) == [b"00000000_0.png", b"00000002_2.png"]


def test_mistakes_in_converting_are_named(folder, capsys):
    write_list(2)
    save_bgr("1.png", noise(3, 8, 6))
    for flag, expected in [
        ("--check_size", "1.png has shape (3, 8, 6)"),
        ("--encode_type=doc", "takes one of jpg"),
        ("--backend=sql", "Unknown database backend"),
        ("extra", "Usage"),
    ]:
        assert convert(flag) == 1
        assert expected in capsys.readouterr().err
    assert not list(folder.glob("*db*"))


def test_the_data_set_converters_write_the_same_records_into_a_leveldb(folder):
    images, labels, *_ = write_mnist(folder)
    write_cifar(folder)
    for kind in ("lmdb", "leveldb"):
        assert run_main(convert_mnist_data.main, images, labels, kind, "-backend", kind) == 0
        assert run_main(convert_cifar_data.main, ".", ".", kind) == 0
    for prefix in ("", "cifar10_train_", "cifar10_test_"):
        assert Path(f"{prefix}leveldb/CURRENT").exists()
        assert values(f"{prefix}leveldb") == values(f"{prefix}lmdb")


@pytest.mark.parametrize("kind", ["lmdb", "leveldb"])
def test_each_blob_goes_to_its_database_a_sample_a_record(kind):
    images, features = write_model()
    assert run_main(extract_features.main, "weights", "model", "x,y", "a,b", 3, kind, "CPU") == 0
    order = [0, 1, 2, 3, 4, 0]
    assert_array_equal(decode_batch(values("a"))[0], images[order])
    assert_close(decode_batch(values("b"))[0], features[order, :, None, None])


def test_mistakes_in_extracting_leave_no_database(folder, capsys):
    write_model()
    Path("4.png").unlink()
    before = set(folder.iterdir())
    for arguments, expected in [
        ("x,y a,./a 1 lmdb", "a database of its own"),
        ("labels a 1 lmdb", 'Did you mean "label"'),
        ("x,y a,model 1 lmdb", "already exists"),
        ("y a 0 lmdb", "1 or more"),
        ("y a 1 lmdb TPU", "CPU or GPU"),
        ("y a 1 lmdb GPU first", "number of a GPU"),
        ("x,y a,b 3 leveldb", "4.png: no such file"),
    ]:
        assert run_main(extract_features.main, "weights", "model", *arguments.split()) == 1
        assert expected in capsys.readouterr().err
    assert set(folder.iterdir()) == before


@pytest.mark.caffe
@pytest.mark.parametrize("flags", [[], RESIZE, ["--gray", *RESIZE], ["--encoded", "--gray"]])
def test_records_equal_those_of_caffes_convert_imageset(folder, flags):
    names = [name for name in write_every_kind() if not name.endswith(".jpg")]
    if "--gray" in flags:
        # OpenCV 4.2, which this program links, swaps red and blue as it greys the other formats.
        names = [name for name in names if name.endswith(".png") or name.startswith("gray")]
    Path("list.txt").write_text("".join(f"{name} {n}\n" for n, name in enumerate(names)))
    run_real_caffe("convert_imageset", *flags, "./", "list.txt", "theirs", cwd=folder)
    assert convert(*flags) == 0
    assert records("db") == records("theirs")


@pytest.mark.caffe
def test_caffe_reads_our_leveldb_and_we_read_its(folder):
    write_list(150, (3, 128, 128))
    flag = "--backend=leveldb"
    run_real_caffe("convert_imageset", flag, "./", "list.txt", "theirs", cwd=folder)
    assert convert(flag) == 0
    assert values("db") == values("theirs")
    assert run_main(compute_image_mean.main, flag, "theirs", "our_mean") == 0
    for name in ("db", "theirs"):
        run_real_caffe("compute_image_mean", flag, name, "mean", cwd=folder)
        assert Path("mean").read_bytes() == Path("our_mean").read_bytes()


@pytest.mark.caffe
def test_features_equal_those_of_caffe(folder):
    write_model()
    run_real_caffe("extract_features", "weights", "model", "x,label", "a,b", 3, "lmdb", cwd=folder)
    assert run_main(extract_features.main, "weights", "model", "x,label", "c,d", 3, "lmdb") == 0
    assert (records("c"), records("d")) == (records("a"), records("b"))
