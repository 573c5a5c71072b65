"""The layers of C3D, video-caffe and TSN."""

import itertools
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models import wire
from cupresso.formats.models.blobs import decode_blob, read_mean, write_mean
from cupresso.protos.prototxt import parse_net, parse_solver
from cupresso.tools import compute_volume_mean_from_list

from support.batches import take
from support.commands import run_main
from support.nets import (
    EVERY_BACKEND,
    assert_close,
    build_net,
    check_gradients,
    layer,
    normal,
    run_layers,
)
from support.pictures import noise, with_opencv

pytestmark = pytest.mark.usefixtures("folder")

X = normal(2, 3, 5, 6, 7)
C3D = "num_output: 4 kernel_size: 3 kernel_depth: 2 stride: 2 pad: 1 filter_group: 2"
ND = "kernel_shape { dim: [2, 3, 3] } stride_shape { dim: [1, 2, 2] }"


def old_layer(kind, settings):
    return f'layers {{ name: "layer" type: {kind} bottom: "x" top: "y" {settings} }}'


def todays(text):
    return "".join(f"layer {{ {spec} }}" for spec in parse_net(text).message.layer)


@pytest.mark.parametrize(
    "text",
    [
        layer("Convolution3D", f"convolution3d_param {{ {C3D} }}"),
        old_layer("CONVOLUTION3D", f"convolution_param {{ {C3D} }}"),
        layer(
            "NdConvolution",
            f"convolution_param {{ num_output: 4 {ND} pad_shape {{ dim: [0, 1, 1] }} }}",
        ),
    ],
)
def test_each_spelling_of_a_3d_convolution_gives_its_formula(text):
    result = check_gradients(todays(text), {"x": X})
    weights, bias = result.parameters["layer"]
    padded = np.pad(X, [(0, 0)] * 3 + [(1, 1)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3, 3), (2, 3, 4))
    expected = np.einsum("ncthwijk,ocijk->nothw", windows[:, :, :, ::2, ::2], weights)
    assert_close(result.tops["y"], expected + bias.reshape(4, 1, 1, 1))


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Pooling3D", "pooling3d_param { kernel_size: 3 kernel_depth: 2 stride: 2 }"),
        ("NdPooling", f"pooling_param {{ {ND} }}"),
        ("Pooling", "pooling_param { kernel_size: [2, 3, 3] stride: [1, 2, 2] pad: [0, 0, 0] }"),
        ("Pooling", "pooling_param { stride: 1 stride: 2 kernel_size: [2, 3, 3] stride: 2 }"),
    ],
)
def test_each_spelling_of_3d_pooling_gives_its_formula(kind, settings, backend):
    expected = np.empty((2, 3, 4, 3, 3))
    for t, h, w in itertools.product(range(4), range(3), range(3)):
        window = X[:, :, t : t + 2, 2 * h : 2 * h + 3, 2 * w : 2 * w + 3]
        expected[:, :, t, h, w] = window.max(axis=(2, 3, 4))
    assert_close(run_layers(layer(kind, settings), {"x": X}, backend).tops["y"], expected)


def test_two_sizes_for_pooling_stay_an_error_on_their_own_line():
    lists = "pooling_param { kernel_size: [2,\n3,\n3]\nstride: 1 stride: 2 }"
    with pytest.raises(CupressoError, match=r':4: .*"stride" is given twice'):
        parse_net(layer("Pooling", lists))


def test_deconvolution3d_has_its_own_stride_along_time():
    text = layer("Deconvolution3D", f"convolution3d_param {{ {C3D} temporal_stride: 3 }}")
    assert run_layers(text, {"x": X}).tops["y"].shape == (2, 4, 14, 11, 13)


def test_a_setting_along_time_needs_a_time_axis():
    with pytest.raises(CupressoError, match="needs 3 spatial axes, not 2"):
        run_layers(layer("Convolution3D", f"convolution3d_param {{ {C3D} }}"), {"x": X[0]})


def test_gather_passes_its_bottoms_on():
    result = check_gradients(layer("Gather", "", "x z", "y w"), {"x": X, "z": normal(2)})
    assert_close(result.tops, {"y": X, "w": normal(2)})


@pytest.mark.parametrize("count", [3, 3000])
def test_a_blob_of_c3d_1_0_is_read_and_fits_a_shape_of_fewer_axes(count):
    values = normal(2, count)
    sizes = bytes([8, 1, 16, 1, 24, 1, 32, 2, 40]) + {3: b"\x03", 3000: b"\xb8\x17"}[count]
    data = wire.field(6, wire.Encoded(8 * count, [struct.pack(f"<{2 * count}f", *values.flat)]))
    blob = decode_blob(memoryview(sizes + b"".join(data.pieces)))
    np.testing.assert_array_equal(blob.data, values.reshape(1, 1, 1, 2, count))
    assert blob.fits((2, count)) and not blob.fits((count, 2))


@pytest.mark.parametrize(("devices", "kept"), [("[1, 2]", 0), ("[1]", 0), ("1", 1)])
def test_tsns_list_of_devices_is_ignored(devices, kept):
    solver = parse_solver(f"device_id: {devices}\nrichness: 200 max_iter: 3").message
    assert (solver.device_id, solver.max_iter) == (kept, 3)


def write_frames(pattern, count=8, shape=(3, 10, 12), folder="a b"):
    """Return (count, C, H, W). The files are PNG under any name, so that no pixel changes."""
    Path(folder).mkdir(exist_ok=True)
    frames = noise(count, *shape, seed=sum(pattern.encode()))
    for number, frame in enumerate(frames, start=1):
        Path(folder, pattern % number).write_bytes(
            cv2.imencode(".png", np.moveaxis(frame, 0, 2))[1]
        )
    return frames


def video_data(lines, settings, transform="", batch=1):
    Path("list.txt").write_text(lines)
    text = f'video_data_param {{ source: "list.txt" batch_size: {batch} {settings} }}'
    return layer("VideoData", f"{text} transform_param {{ {transform} }}", "", "data label")


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_video_caffe_gives_resized_clips_less_the_mean(backend):
    frames = np.array([with_opencv(cv2.resize, x, (5, 4)) for x in write_frames("image_%04d.jpg")])
    settings = "new_length: 2 new_height: 4 new_width: 5"
    text = video_data("a b 2 7\na b/ 5 9\n", settings, "mean_value: [1, 2, 3]", batch=2)
    data, labels = take(build_net(text, backend), 1)
    expected = np.array([frames[1:3], frames[4:6]]) - np.reshape([1, 2, 3], (3, 1, 1))
    np.testing.assert_array_equal(data, expected.swapaxes(1, 2))
    assert labels.tolist() == [7, 9]


def test_c3d_1_0_subtracts_the_mean_clip_that_its_tool_computes():
    frames = write_frames("%06d.jpg").astype(float)
    Path("list.txt").write_text("a b 1 0\na b 2 1\n")
    assert run_main(compute_volume_mean_from_list.main, "list.txt", 3, 10, 12, 2, "mean") == 0
    first, second = frames[0:6:2].swapaxes(0, 1), frames[1:7:2].swapaxes(0, 1)
    np.testing.assert_array_equal(read_mean("mean", may_be_clip=True), (first + second) / 2)
    text = """layers { name: "data" type: VIDEO_DATA top: "data" image_data_param {
        source: "list.txt" use_image: true batch_size: 1 new_length: 3 sampling_rate: 2
        crop_size: 6 mean_file: "mean" scale: 2 } }"""
    (data,) = take(build_net(text, phase="TEST"), 1)
    np.testing.assert_array_equal(data[0], (first - second)[..., 2:8, 3:9])


def test_a_mean_image_is_subtracted_from_every_frame():
    frames = write_frames("image_%04d.jpg").astype(float)
    write_mean("mean", frames[0])
    data, _ = take(build_net(video_data("a b 1 0", "new_length: 2", 'mean_file: "mean"')), 1)
    np.testing.assert_array_equal(data[0].swapaxes(0, 1), frames[:2] - frames[0])


def frame_numbers(planes, frames):
    """Return the numbers of the frames that `planes` stacks."""
    known = [frame.tobytes() for frame in frames]
    stack = planes.astype(np.uint8).reshape(-1, *frames.shape[1:])
    return tuple(known.index(frame.tobytes()) + 1 for frame in stack)


def test_temporal_jitter_draws_every_start_and_leaves_short_videos_out():
    frames = write_frames("%06d.jpg")
    settings = "use_image: true use_temporal_jitter: true new_length: 2 sampling_rate: 3"
    text = video_data("a b 8 1\nshort 5 2\n", settings, batch=30)
    data, labels = take(build_net(text), 1)
    assert {frame_numbers(x.swapaxes(0, 1), frames) for x in data} == {(1, 4), (2, 5), (3, 6)}
    assert set(labels) == {1}
    with pytest.raises(CupressoError, match=r"list\.txt:2: a clip needs 6 frames"):
        build_net(text, phase="TEST")


def test_tsn_takes_frames_from_each_segment():
    frames = write_frames("img_%05d.jpg")
    settings = 'modality: RGB num_segments: 2 new_length: 2 name_pattern: "img_%05d.jpg"'
    text = video_data("a b 8 3", settings, "mean_value: [1, 2, 3]", batch=60)
    mean = np.tile([1, 2, 3], 4).reshape(12, 1, 1)
    for phase, starts in ("TRAIN", itertools.product((1, 2, 3), (5, 6, 7))), ("TEST", [(2, 6)]):
        data, labels = take(build_net(text, phase=phase), 1)
        assert {frame_numbers(x + mean, frames) for x in data} == {
            (a, a + 1, b, b + 1) for a, b in starts
        }
        assert labels.shape == (60, 1, 1, 1)


def test_a_mirror_reverses_the_flow_along_x():
    x, y = (write_frames(f"flow_{axis}_%04d.jpg", 1, (1, 4, 5))[0, 0] for axis in "xy")
    data, _ = take(build_net(video_data("a b 1 0", "", "mirror: true is_flow: true", 12)), 1)
    expected = np.float32([[x, y], [255 - x[:, ::-1], y[:, ::-1]]])
    assert {each.astype(np.float32).tobytes() for each in data} == {e.tobytes() for e in expected}


def test_multi_scale_crops_have_the_listed_sides_and_the_fixed_places():
    (frame,) = write_frames("image_%04d.jpg", 1, (3, 32, 40))
    transform = "crop_size: 14 multi_scale: true fix_crop: true scale_ratios: [1, 0.75, 0.5]"
    data, _ = take(build_net(video_data("a b 1 0", "modality: RGB", transform, 300)), 1)
    expected = set()
    for h, w in [(32, 32), (32, 24), (24, 32), (24, 24), (24, 14), (14, 24), (14, 14)]:
        for down, across in [(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)]:
            crop = frame[:, (32 - h) // 4 * down :, (40 - w) // 4 * across :][:, :h, :w]
            expected.add(with_opencv(cv2.resize, crop, (14, 14)).tobytes())
    assert {each.astype(np.uint8).tobytes() for each in data} == expected


@pytest.mark.parametrize("settings", ["use_temporal_jitter: true", "modality: RGB num_segments: 2"])
def test_a_resumed_net_goes_on_as_the_first_does(settings):
    write_frames("image_%04d.jpg")
    lines = "a b 8 0\na b 6 1\na b 7 2\n"
    text = video_data(lines, f"{settings} shuffle: true", "crop_size: 4 mirror: true", batch=2)
    net, resumed = build_net(text), build_net(text)
    take(net, 2)
    resumed.seek(net.progress())
    np.testing.assert_equal(take(resumed, 3), take(net, 3))


@pytest.mark.parametrize(
    ("lines", "settings", "fact"),
    [
        ("a b 1 0\na b 8 0", "new_length: 2", r"list.txt:2: a b/image_0009.jpg: no such file"),
        ("a b 1 0\nlist.txt 1 0", "", "list.txt:2: list.txt is a file. Video files are not"),
        ("a b 1 0", "use_image: false", "Video files are not decoded"),
        ("a b 1 0\na,1,0", "", "list.txt:2: expected a folder"),
        ("a b 1 0", "new_length: 0", "new_length must be at least 1"),
        ("a b 1 0", 'name_pattern: "%s.jpg"', "name_pattern must be like"),
    ],
)
def test_errors_name_the_line_or_the_setting(lines, settings, fact):
    write_frames("image_%04d.jpg")
    with pytest.raises(CupressoError, match=fact):
        take(build_net(video_data(lines, settings, batch=2)), 1)
