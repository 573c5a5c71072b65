import re

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Shape
from ....formats.datasets.videos import ListedVideo
from ....formats.images import Channels, Pixels, resize
from ...core.layer import exactly
from ...core.registry import register
from ...data.image_stream import FORK_TRANSFORMS, Labelled
from ...data.stream import Position
from ...data.transform import transform_mean
from .video_stream import VideoStream

_SCALE_RATIOS = (1, 0.875, 0.75, 0.66)
# Where a crop may start, down and across, in quarters of the room that it leaves.
_PLACES = ((0, 0), (0, 4), (4, 0), (4, 4), (2, 2))
_MORE_PLACES = ((0, 2), (4, 2), (2, 0), (2, 4), (1, 1), (1, 3), (3, 1), (3, 3))
_NUMBER = r"[^%]*%0?[0-9]?d[^%]*"


@register("TSNVideoData")
class TSNVideoData(VideoStream):
    """TSN's VideoData: new_length frames from each of num_segments equal parts of a video.

    Tops: the frames as channels (N, num_segments * new_length * C, H, W), and labels (N, 1, 1, 1).
    A line of the list gives a folder, its count of frames and a label. Within each part, the frames
    start at random in TRAIN and lie in the middle in TEST. With modality FLOW, a frame is two grey
    images, for x and y. The mean values repeat over the channels.
    """

    top_count = exactly(2)
    extra_transforms = FORK_TRANSFORMS["TSNVideoData"]

    def open(self) -> None:
        super().open()
        self.inputs[1].reshape((self.batch_size, 1, 1, 1))

    def check_settings(self) -> None:
        transform, self._is_flow = self.spec.transform_param, self.param.modality == self.param.FLOW
        default = "flow_%c_%04d.jpg" if self._is_flow else "image_%04d.jpg"
        self._pattern = self.param.name_pattern or default
        if not re.fullmatch(("[^%]*%c" if self._is_flow else "") + _NUMBER, self._pattern):
            message = f'for this modality, name_pattern must be like "{default}".'
            raise self.error(message, self.block, "name_pattern")
        if not all(0 < ratio <= 1 for ratio in transform.scale_ratios) or transform.max_distort < 0:
            message = "scale_ratios must be above 0 and at most 1, and max_distort at least 0."
            raise self.error(message, "transform_param")
        is_augmented = transform.multi_scale or transform.fix_crop
        self._crops = is_augmented and self.is_training and transform.crop_size > 0
        if self._crops and transform.HasField("mean_file"):
            message = "with multi_scale or fix_crop, give mean_value and not mean_file."
            raise self.error(message, "transform_param", "mean_file")

    def sample(self, video: ListedVideo, generator: np.random.Generator) -> Pixels:
        numbers = self._frame_numbers(video.number, generator)
        if self._is_flow:
            names = [self._pattern % (axis, number) for number in numbers for axis in "xy"]
        else:
            names = [self._pattern % number for number in numbers]
        is_gray = self._is_flow or self.param.grayscale or not self.param.is_color
        frames = self.frames.read(video, names, Channels.GRAY if is_gray else Channels.COLOR)
        planes = frames.reshape(-1, *frames.shape[2:])
        return self._crop(planes, generator) if self._crops else planes

    def read(self, position: Position) -> tuple[Labelled, None]:
        (cut, labels), _ = super().read(position)
        if self.spec.transform_param.is_flow and self.spec.transform_param.mirror:
            cut.pixels[cut.are_mirrored, ::2] ^= 0xFF  # 255 - x, for the flow along x
        return (cut, labels), None

    def mean_for(self, shape: Shape) -> NDArray[np.float32] | None:
        mean = transform_mean(self)
        if mean is None or self.spec.transform_param.HasField("mean_file") or shape[0] % len(mean):
            return mean
        return np.tile(mean, (shape[0] // len(mean), 1, 1))

    def _frame_numbers(self, count: int, generator: np.random.Generator) -> list[int]:
        """Frames count from 1. If the parts are too short, each takes the video's first frames."""
        segments, length = self.param.num_segments, self.param.new_length
        part = count // segments
        choices = part - length + 1
        starts = np.zeros(segments, int)
        if choices > 0:
            within = (
                generator.integers(choices, size=segments) if self.is_training else choices // 2
            )
            starts = np.arange(segments) * part + within
        return [int(start) + n for start in starts for n in range(1, length + 1)]

    def _crop(self, planes: Pixels, generator: np.random.Generator) -> Pixels:
        """Cut a part of random size and place, and resize it to crop_size."""
        param, size = self.spec.transform_param, np.array(planes.shape[1:])
        side = param.crop_size
        if size.min() < side:
            return planes  # The transform then says that it is too small.
        sides = np.array([side, side])
        if param.multi_scale:
            ratios = np.array(param.scale_ratios or _SCALE_RATIOS, np.float32)
            lengths = (ratios * int(size.min())).astype(int).clip(1)
            lengths[abs(lengths - side) < 3] = side
            ranks = np.arange(len(lengths))
            pairs = np.argwhere(abs(ranks[:, None] - ranks) <= param.max_distort)
            sides = lengths[generator.choice(pairs)]
        if param.fix_crop:
            place = generator.choice(_PLACES + _MORE_PLACES if param.more_fix_crop else _PLACES)
            top, left = (size - sides) // 4 * place
        else:
            top, left = generator.integers(size - sides + 1)
        return resize(planes[:, top : top + sides[0], left : left + sides[1]], side, side)
