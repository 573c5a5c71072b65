import gzip

import lmdb
import numpy as np
import pytest

from cupresso.formats.databases.database import open_database, write_database
from cupresso.formats.databases.datum import decode_batch, encode_datum
from cupresso.formats.models.blobs import read_mean
from cupresso.protos import caffe_pb2 as pb
from cupresso.tools import (
    compute_image_mean,
    convert_cifar_data,
    convert_mnist_data,
    convert_mnist_siamese_data,
)

from support.commands import run_main
from support.peers import run_real_caffe, run_real_pycaffe
from support.raw_data_sets import write_cifar, write_mnist


def records(path):
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as reader:
        return dict(reader.cursor())


def datum(shape, pixels, label):
    channels, height, width = shape
    message = pb.Datum(channels=channels, height=height, width=width, label=label)
    message.data = pixels.tobytes()
    return message.SerializeToString()


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_mnist_records_have_eight_digit_keys(tmp_path, pack):
    *paths, images, labels = write_mnist(tmp_path)
    for path in paths:
        path.write_bytes(pack(path.read_bytes()))
    assert run_main(convert_mnist_data.main, *paths, tmp_path / "db", "--backend=lmdb") == 0
    assert records(tmp_path / "db") == {
        b"%08d" % index: datum((1, 28, 28), images[index], labels[index]) for index in range(12)
    }


def test_a_siamese_record_is_a_pair_labelled_by_whether_its_digits_agree(tmp_path):
    *paths, images, labels = write_mnist(tmp_path, count=60)
    assert run_main(convert_mnist_siamese_data.main, *paths, tmp_path / "db", "-backend=lmdb") == 0
    label_of = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    pairs = [pb.Datum.FromString(value) for value in records(tmp_path / "db").values()]
    assert len(pairs) == 60
    assert {pair.label for pair in pairs} == {0, 1}
    for pair in pairs:
        assert (pair.channels, pair.height, pair.width) == (2, 28, 28)
        assert pair.label == (label_of[pair.data[:784]] == label_of[pair.data[784:]])


def test_mistakes_with_mnist_are_named_and_write_nothing(tmp_path, capsys):
    images, labels, *_ = write_mnist(tmp_path)
    _, fewer_labels, *_ = write_mnist(tmp_path, "t10k", 5)
    (tmp_path / "cut").write_bytes(images.read_bytes()[:-1])
    (tmp_path / "cut.gz").write_bytes(gzip.compress(images.read_bytes())[:-1])
    before = set(tmp_path.iterdir())
    for arguments, expected in [
        ([labels, images], "Images come first"),
        ([images, fewer_labels], "holds 12 images, but"),
        ([tmp_path / "cut", labels], "truncated"),
        ([tmp_path / "cut.gz", labels], "truncated"),
        ([images, labels, "-backend", "rocksdb"], 'Use "lmdb" or "leveldb"'),
        ([images], "Usage"),
    ]:
        assert run_main(convert_mnist_data.main, *arguments, tmp_path / "db") == 1
        assert expected in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == before


def test_cifar_records_have_five_digit_keys_that_run_across_batches(tmp_path):
    batches = write_cifar(tmp_path)
    assert run_main(convert_cifar_data.main, tmp_path, tmp_path, "lmdb") == 0
    for name, rows in (("train", batches[:5].reshape(-1, 3073)), ("test", batches[5])):
        assert records(tmp_path / f"cifar10_{name}_lmdb") == {
            b"%05d" % index: datum((3, 32, 32), row[1:], row[0]) for index, row in enumerate(rows)
        }


def test_a_bad_test_batch_leaves_no_training_database(tmp_path, capsys):
    write_cifar(tmp_path)
    (tmp_path / "test_batch.bin").write_bytes(bytes(100))
    assert run_main(convert_cifar_data.main, tmp_path, tmp_path, "lmdb") == 1
    assert "not whole records" in capsys.readouterr().err
    assert not list(tmp_path.glob("*lmdb*"))


def test_mean_counts_each_record_once(tmp_path, capsys):
    *paths, images, _ = write_mnist(tmp_path, count=70)
    run_main(convert_mnist_data.main, *paths, tmp_path / "db")
    assert run_main(compute_image_mean.main, tmp_path / "db", tmp_path / "mean") == 0
    np.testing.assert_array_equal(read_mean(tmp_path / "mean")[0], np.float32(images.mean(0)))
    assert f"mean_value channel [0]: {images.mean():g}" in capsys.readouterr().err


def test_mean_of_many_bright_images_and_a_float_one_does_not_overflow(tmp_path):
    images = [np.full((1, 2, 2), 255, np.uint8)] * 600 + [np.full((1, 2, 2), 0.5)]
    raws = [encode_datum(image, n) for n, image in enumerate(images)]
    write_database(tmp_path / "db", [(b"%03d" % n, raw) for n, raw in enumerate(raws)])
    assert run_main(compute_image_mean.main, tmp_path / "db", tmp_path / "mean") == 0
    np.testing.assert_array_equal(read_mean(tmp_path / "mean"), np.float32(np.mean(images, 0)))


def test_mean_of_unlike_images_is_refused(tmp_path, capsys):
    sizes = {b"a": (1, 2, 2), b"b": (1, 1, 2)}
    write_database(tmp_path / "db", [(k, encode_datum(np.ones(s), 0)) for k, s in sizes.items()])
    assert run_main(compute_image_mean.main, tmp_path / "db") == 1
    assert "record 1 has shape (1, 1, 2)" in capsys.readouterr().err


@pytest.mark.caffe
def test_mnist_databases_and_means_pass_both_ways_with_real_caffe(tmp_path):
    *paths, images, labels = write_mnist(tmp_path, count=70)
    run_real_caffe("convert_mnist_data", *paths, "real", cwd=tmp_path)
    run_main(convert_mnist_data.main, *paths, tmp_path / "ours")
    assert records(tmp_path / "ours") == records(tmp_path / "real")
    read, _ = open_database(str(tmp_path / "real"), None).read(None, 70)
    np.testing.assert_array_equal(decode_batch(read)[0][:, 0], images)

    run_real_caffe("compute_image_mean", "ours", "real_mean", cwd=tmp_path)
    run_main(compute_image_mean.main, tmp_path / "real", tmp_path / "our_mean")
    assert (tmp_path / "our_mean").read_bytes() == (tmp_path / "real_mean").read_bytes()

    (tmp_path / "net").write_text("""layer { name: "d" type: "Data" top: "data" top: "label"
        data_param { source: "ours" backend: LMDB batch_size: 70 }
        transform_param { mean_file: "our_mean" } }""")
    script = """
        import caffe, numpy
        net = caffe.Net("net", caffe.TEST)
        numpy.savez("out", **net.forward())
    """
    run_real_pycaffe(script, tmp_path)
    with np.load(tmp_path / "out.npz") as out:
        np.testing.assert_array_equal(out["data"][:, 0], images - read_mean(tmp_path / "real_mean"))
        np.testing.assert_array_equal(out["label"], labels)


@pytest.mark.caffe
def test_cifar_databases_equal_real_caffes(tmp_path):
    write_cifar(tmp_path, count=10_000)  # Caffe's converter takes no other size.
    (tmp_path / "real").mkdir()
    run_real_caffe("convert_cifar_data", ".", "real", "lmdb", cwd=tmp_path)
    run_main(convert_cifar_data.main, tmp_path, tmp_path, "lmdb")
    for name in ("cifar10_train_lmdb", "cifar10_test_lmdb"):
        same = records(tmp_path / name) == records(tmp_path / "real" / name)
        assert same, name  # Kept apart, or a failure would print 150 MB.
