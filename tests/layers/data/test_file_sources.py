"""Encoded Data, ImageData, HDF5Data, HDF5Output, MemoryData and WindowData."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import LEVELDB, LMDB, write_database
from cupresso.formats.datasets.hdf5_rows import Table
from cupresso.formats.images import encode_image, resize
from cupresso.formats.models.blobs import write_mean
from cupresso.layers.data import hdf5_data
from cupresso.protos import caffe_pb2 as pb

from support.batches import take, take_in_child
from support.nets import LayerHarness, assert_close, build_net, layer, normal
from support.pictures import noise, write_list
from support.real_caffe import Job, run_jobs

pytestmark = pytest.mark.usefixtures("folder")

MEMORY = layer(
    "MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 }", "", "a b"
)


def source(kind, path, settings, batch, transform):
    block = {"Data": "data"}.get(kind, kind.lower().replace("data", "_data"))
    text = f'{block}_param {{ source: "{path}" batch_size: {batch} {settings} }}'
    text += f" transform_param {{ {transform} }}" if transform else ""
    return layer(kind, text, "", "data label")


def database(settings="", batch=2, transform=""):
    return source("Data", "db", settings, batch, transform)


def listed(settings="", batch=3, transform=""):
    return source("ImageData", "list.txt", settings, batch, transform)


def tables(settings="", batch=3, transform=""):
    return source("HDF5Data", "tables.txt", settings, batch, transform)


def windows(settings="fg_fraction: 1", batch=1, transform="crop_size: 4"):
    return source("WindowData", "windows.txt", settings, batch, transform)


def output(name="out.h5"):
    return layer("HDF5Output", f'hdf5_output_param {{ file_name: "{name}" }}', "x y", "")


def write_encoded(images, backend=LMDB):
    datums = [
        pb.Datum(data=encode_image(image, "png"), label=n, encoded=True)
        for n, image in enumerate(images)
    ]
    write_database("db", [(b"%d" % d.label, d.SerializeToString()) for d in datums], backend)


def write_tables(*sizes, **options):
    """Row n has label n. Returns the data."""
    data, start = normal(sum(sizes), 2, 3), 0
    for number, size in enumerate(sizes):
        with h5py.File(f"{number}.h5", "w") as file:
            file.create_dataset("data", data=data[start : start + size].astype(">f8"), **options)
            file["label"] = np.arange(start, start + size, dtype=np.int16)
        start += size
    Path("tables.txt").write_text("".join(f"{n}.h5\n" for n in range(len(sizes))))
    return data


def write_windows(*rows, path="windows.txt"):
    Path(path).write_text(f"# 0\n0.png\n3\n6\n8\n{len(rows)}\n" + "\n".join(rows))


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_encoded_records_are_decoded_and_transformed(backend):
    images = noise(3, 3, 4, 5)
    write_encoded(images)
    data, labels = take(build_net(database(transform="mean_value: 7"), backend), 2)
    assert_array_equal(data, images[[0, 1, 2, 0]] - 7.0)
    assert labels.tolist() == [0, 1, 2, 0]


def test_grey_and_colour_records_mix_only_when_one_is_forced():
    gray, color = noise(1, 4, 5), noise(3, 4, 5)
    write_encoded([gray, color])
    for text in (database("force_encoded_color: true"), database(transform="force_color: true")):
        assert_array_equal(take(build_net(text), 1)[0], [gray.repeat(3, 0), color])
    data, _ = take(build_net(database(transform="force_gray: true")), 1)
    assert_array_equal(data[0], gray)
    with pytest.raises(CupressoError, match="set force_color or force_gray"):
        take(build_net(database()), 1)


def test_listed_images_come_in_order_resized_and_transformed():
    images = write_list(4)
    text = listed('root_folder: "./" new_height: 3 new_width: 5', transform="scale: 2")
    data, labels = take(build_net(text), 2)
    assert labels.tolist() == [0, 1, 2, 3, 0, 1]
    assert_array_equal(data, [resize(images[n % 4], 3, 5) * 2.0 for n in range(6)])
    assert take(build_net(listed("is_color: false")), 1)[0].shape == (3, 1, 6, 8)


def test_rand_skip_starts_anywhere_below_it():
    write_list(5)
    starts = {take(build_net(listed("rand_skip: 3"), seed=n), 1)[1][0] for n in range(20)}
    assert starts == {0, 1, 2}


@pytest.mark.parametrize("make", [listed, tables])
def test_each_epoch_has_its_own_order_which_follows_the_seed(make):
    rows = write_list(10) if make is listed else write_tables(4, 6)
    text = make("shuffle: true")
    (data, labels), again, other = (take(build_net(text, seed=n), 10) for n in (1, 1, 2))
    epochs = labels.reshape(3, 10)
    assert_array_equal(np.sort(epochs), [range(10)] * 3)
    assert len(np.unique(epochs, axis=0)) == 3
    assert_array_equal(data, rows[labels.astype(int)])
    assert labels.tolist() == again[1].tolist() != other[1].tolist()


@pytest.mark.parametrize(
    "text",
    [
        database(transform="crop_size: 3 mirror: true"),
        listed("shuffle: true rand_skip: 4", transform="crop_size: 3"),
        tables("shuffle: true"),
        windows("fg_fraction: 0.5", 4, "crop_size: 4 mirror: true"),
    ],
    ids=["LevelDB", "ImageData", "HDF5Data", "WindowData"],
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_resumed_net_and_a_forked_child_go_on_as_the_first_does(text):
    write_encoded(write_list(7), LEVELDB)
    write_tables(3, 4)
    write_windows("1 1 0 0 3 3", "2 1 1 1 5 5", "1 0 2 0 7 4")
    net, resumed = build_net(text), build_net(text)
    take(net, 3)
    resumed.seek(net.progress())
    from_child, expected = take_in_child(net, 4), take(net, 4)
    np.testing.assert_equal(from_child, expected)
    np.testing.assert_equal(take(resumed, 4), expected)


def test_a_changed_list_is_read_from_its_start():
    write_list(4)
    net = build_net(listed())
    take(net, 1)
    write_list(5)
    resumed = build_net(listed())
    resumed.seek(net.progress())
    assert take(resumed, 1)[1].tolist() == [0, 1, 2]


def test_hdf5_batches_span_files_and_wrap_around():
    rows = write_tables(2, 0, 5)
    data, labels = take(build_net(tables(batch=9)), 2)
    assert_array_equal(data, rows[np.arange(18) % 7], strict=True)
    assert_array_equal(labels, np.arange(18) % 7)


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 1, 3), "compression": "gzip"}])
@pytest.mark.parametrize("shuffle", ["false", "true"])
def test_a_large_file_is_read_in_parts_each_row_once_an_epoch(monkeypatch, shuffle, options):
    rows = write_tables(600, **options)
    for name, count in (("RUN_BYTES", 4), ("LOAD_BYTES", 50), ("SHUFFLED_LOAD_BYTES", 128)):
        monkeypatch.setattr(hdf5_data, name, count * 50)
    sizes, read = [], Table.read
    monkeypatch.setattr(
        Table, "read", lambda table, runs: sizes.append(sum(map(len, runs))) or read(table, runs)
    )
    data, labels = take(build_net(tables(f"shuffle: {shuffle}", 60)), 20)
    assert max(sizes) <= 128
    assert_array_equal(data, rows[labels.astype(int)])
    assert_array_equal(np.sort(labels.reshape(2, 600)), [range(600)] * 2)
    assert (np.ptp(labels[:60]) > 300) == (shuffle == "true")


def test_a_file_may_hold_far_more_than_memory():
    with h5py.File("0.h5", "w") as file:
        for name, row in (("data", (1000,)), ("label", ())):
            file.create_dataset(name, (10**8, *row), "f4", chunks=(1000, *row), fillvalue=3)
    Path("tables.txt").write_text("0.h5")
    assert_array_equal(take(build_net(tables()), 1)[0], np.full((3, 1000), 3))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (None, r'tables.txt:2: 1.h5: there is no dataset "label". It has: data'),
        (np.zeros(3), "equally many rows"),
        (np.zeros((2, 1)), "same shapes in every file"),
        (np.bytes_(["a", "b"]), "not an array of numbers"),
        (h5py.ExternalLink("0.h5", "label"), "refers to another file"),
    ],
)
def test_a_bad_hdf5_file_is_refused_before_the_first_pass(label, expected):
    write_tables(2, 2)
    with h5py.File("1.h5", "r+") as file:
        del file["label"]
        if label is not None:
            file["label"] = label
    with pytest.raises(CupressoError, match=expected):
        build_net(tables())


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_hdf5_output_replaces_its_file_at_the_first_pass_and_then_adds(backend):
    LayerHarness(output(), {"x": normal(5, 1), "y": normal(5)}).run()
    earlier, x, y = Path("out.h5").read_bytes(), normal(2, 3), normal(2)
    harness = LayerHarness(output(), {"x": x, "y": y}, backend)
    assert Path("out.h5").read_bytes() == earlier
    for passes in (1, 2):
        harness.run()
        with h5py.File("out.h5") as file:
            assert_array_equal(file["data"], np.tile(x, (passes, 1))[..., None, None], strict=True)
            assert_array_equal(file["label"], np.tile(y, passes)[:, None, None, None], strict=True)


@pytest.mark.parametrize("name", ["0.h5", "tables.txt"])
def test_hdf5_output_replaces_no_other_file(name):
    write_tables(2)
    content = Path(name).read_bytes()
    with pytest.raises(CupressoError, match="is not replaced"):
        LayerHarness(output(name), {"x": normal(2), "y": normal(2)}).run()
    assert Path(name).read_bytes() == content


def test_hdf5_output_checks_its_folder_and_its_bottoms():
    with pytest.raises(CupressoError, match="there is no folder"):
        LayerHarness(output("no/out.h5"), {"x": normal(2), "y": normal(2)})
    with pytest.raises(CupressoError, match="one batch size"):
        LayerHarness(output(), {"x": normal(2), "y": normal(3)})


def test_memory_data_reads_the_callers_arrays_as_they_are_now():
    net, data, labels = build_net(MEMORY), normal(4, 1, 2, 3), np.arange(4)
    net.layers[0].set_arrays(data, labels)
    take(net, 1)
    data *= 2
    labels += 10
    read, read_labels = take(net, 2)
    assert_array_equal(read, data[[2, 3, 0, 1]])
    assert_array_equal(read_labels, np.reshape([12, 13, 10, 11], (4, 1, 1, 1)))


@pytest.mark.parametrize(("shift", "first"), [(0, 2), (1, 1)])
def test_memory_data_resumes_if_it_is_given_the_same_arrays(shift, first):
    net, resumed, data = build_net(MEMORY), build_net(MEMORY), normal(4, 1, 2, 3)
    net.layers[0].set_arrays(data, np.arange(4))
    take(net, 1)
    resumed.seek(net.progress())
    resumed.layers[0].set_arrays(data, np.arange(4) + shift)
    assert take(resumed, 1)[1].flat[0] == first


def test_memory_data_refuses_arrays_that_do_not_fit():
    for data, labels, expected in [
        (normal(3, 1, 2, 3), normal(3), "whole batches of 2"),
        (normal(2, 1, 3, 2), normal(2), r"\(N, 1, 2, 3\)"),
        (normal(2, 1, 2, 3), normal(2, 2), "one label each"),
        (normal(2, 1, 2, 3), [0, 1], "NumPy array"),
    ]:
        with pytest.raises(CupressoError, match=expected):
            build_net(MEMORY).layers[0].set_arrays(data, labels)


def test_background_windows_come_first_and_those_between_the_thresholds_never():
    (image,) = write_list(1)
    write_windows("5 0.7 1 2 4 5", "6 0.1 4 0 7 3", "7 0.4 0 0 3 3")
    settings = "bg_threshold: 0.3 fg_fraction: 0.3 scale: 2 cache_images: true"
    data, labels = take(build_net(windows(settings, 4, "crop_size: 4 mean_value: 1")), 3)
    assert labels.tolist() == [0, 0, 0, 5] * 3
    assert_array_equal(data[:4] / 2 + 1, [image[:, :4, 4:]] * 3 + [image[:, 2:, 1:5]])


def test_context_beyond_the_image_is_zero_and_is_mirrored_too():
    (image,) = write_list(1)
    write_windows("1 1 0 0 3 3")
    text = windows("fg_fraction: 1 context_pad: 1", 12, "crop_size: 6 mirror: true mean_value: 9")
    expected = np.zeros((3, 6, 6), np.float32)
    expected[:, 1:, 1:] = resize(image[:, :6, :6], 5, 5) - 9.0
    crops = {crop.tobytes() for crop in take(build_net(text), 1)[0]}
    assert crops == {expected.tobytes(), expected[:, :, ::-1].tobytes()}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1 1 0 0 3"], "windows.txt:1: .*6 numbers, not 5"),
        (["1 1 0 0 3 x"], "'x'"),
        (["1 1 0 0 3 2.5"], "whole number"),
        (["1 1 3 0 0 3"], "ends before it starts"),
        (["0 1 0 0 3 3"], "class above 0"),
        (["1 0 0 0 3 3"], "no window has an overlap of at least"),
        (["1 1 20 0 30 3"], "outside its 8 by 6 image"),
    ],
)
def test_a_bad_window_is_refused(rows, expected):
    write_list(1)
    write_windows(*rows)
    with pytest.raises(CupressoError, match=expected):
        take(build_net(windows()), 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (database(transform="force_color: true force_gray: true"), "not both"),
        (listed("new_height: 3"), "both new_height and new_width"),
        (listed(batch=0), "set batch_size"),
        (listed(), "list.txt:2: 1.png: no such file"),
        (tables(transform="scale: 2"), "takes no transform_param"),
        (tables().replace("tables.txt", "0.h5"), "expected a list of HDF5 files"),
        (windows(transform=""), "set crop_size"),
        (windows("context_pad: 2"), "less than half"),
        (windows().replace("windows.txt", "list.txt"), 'list.txt:1: expected "# index"'),
        (MEMORY, "Call set_input_arrays"),
        (MEMORY.replace("width: 3", ""), "set width"),
    ],
)
def test_mistakes_name_the_layer_and_the_remedy(text, expected):
    write_list(2)
    write_tables(2)
    Path("1.png").unlink()
    with pytest.raises(CupressoError, match=f'net.prototxt:1: layer "layer": .*{expected}'):
        take(build_net(text), 1)


@pytest.mark.caffe
def test_batches_and_the_weights_drawn_after_them_are_those_of_caffe(folder):
    write_encoded(write_list(5), LEVELDB)
    write_tables(2, 5)
    write_mean("mean", normal(3, 12, 12))
    fixed = [
        database(),
        database(transform="force_gray: true"),
        listed("new_height: 12 new_width: 12", transform='mean_file: "mean" crop_size: 5'),
        listed("is_color: false"),
        tables(),
    ]
    for n, box in enumerate(["0 0 3 3", "2 1 7 5", "3 2 4 2", "0 0 7 5", "5 0 7 4"]):
        write_windows(f"3 1 {box}", "0 0 0 0 1 1", path=f"windows{n}.txt")
        for mode in ("", "context_pad: 2", 'crop_mode: "square" context_pad: 1'):
            text = windows(f"fg_fraction: 1 scale: 3 {mode}", 2, 'crop_size: 9 mean_file: "mean"')
            fixed.append(text.replace("windows.txt", f"windows{n}.txt"))
    random = [
        listed("shuffle: true rand_skip: 2", transform="mirror: true"),
        windows(transform="crop_size: 4 mirror: true").replace("windows.txt", "windows0.txt"),
    ]
    settings = 'inner_product_param { axis: 0 num_output: 2 weight_filler { type: "uniform" } }'
    above = layer("InnerProduct", settings, "label", name="above")
    script = """
        open("net.prototxt", "w").write(text)
        caffe.set_random_seed(0)
        net = caffe.Net("net.prototxt", caffe.TEST)
        results["weights"] = net.params["above"][0].data.copy()
        passes = [(net.forward()["data"].copy(), net.blobs["label"].data.copy()) for _ in range(3)]
        results["data"], results["label"] = map(np.concatenate, zip(*passes))
        del net
    """
    results = run_jobs([Job(script, {"text": text + above}) for text in fixed + random], folder)
    for text, theirs in zip(fixed + random, results, strict=True):
        if text in fixed:
            data, label = take(build_net(text, phase="TEST"), 3)
            assert_close(data, theirs["data"], 1e-6, text)
            assert_array_equal(label, theirs["label"], strict=True)
        net = build_net(text + above, phase="TEST")
        net.fill()
        assert_close(net.backend.read(net.parameters[0].data), theirs["weights"], 1e-6, text)
